"""The file formats that hold weights, apart from GGUF, which has a folder of its own."""
