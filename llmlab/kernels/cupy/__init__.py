"""Our CUDA C++ kernels, which CuPy compiles and launches."""
