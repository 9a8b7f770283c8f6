"""One reader for each format of weights file.

To add a format, subclass `TensorFile` in a module here, and list its suffix in `READERS`. Subclass
`MappedFile` if the values lie uncompressed in the file, so that `"disk"` can map them. Shards, the
hub and the matching of names then work for it. A format that also holds the config and the
tokenizer gets a folder beside this one, as `gguf/` has, and a branch in `opening.py`.
"""

from llmlab.models.checkpoint.formats.safetensors_file import SafetensorsFile
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.models.checkpoint.formats.torch_file import TorchFile

READERS: dict[str, type[TensorFile]] = {
    ".safetensors": SafetensorsFile,
    ".bin": TorchFile,
    ".pt": TorchFile,
    ".pth": TorchFile,
}
