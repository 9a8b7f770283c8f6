"""llama.cpp, run through llama-cpp-python in a child process."""
