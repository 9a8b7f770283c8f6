# llama-cpp-python forces on the helper library of llama.cpp's programs, and never loads it. A plain
# variable hides that setting, and shortens the build.
set(LLAMA_BUILD_COMMON OFF)
