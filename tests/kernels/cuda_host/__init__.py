"""Stands in for `driver.launch`, and runs the same .cu source on the CPU."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from llmlab.kernels.cupy import sources

ORDERS = ["forward", "backward", "shuffled"]


@cache
def _library(source, names):
    cases = "".join(
        f"case {index}: return host::launch({name}, blocks, threads, args, types, order);\n"
        for index, name in enumerate(names)
    )
    entry = f"""
        extern "C" const char* launch(int variant, unsigned blocks, unsigned threads, void** args,
                                      const char* types, int order) {{
          switch (variant) {{ {cases} }}
          return "no such variant";
        }}"""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cpp").write_text(source + entry)
        flags = ["-std=c++17", "-O1", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing"]
        header = ["-include", Path(__file__).with_name("host.h")]
        # Linked without the sanitizer's library: host.h has the handler.
        compile_ = ["g++", *flags, *header, "-fsanitize=alignment", "-c", "k.cpp"]
        for command in (compile_, ["g++", "-shared", "-Wl,-Bsymbolic", "k.o", "-o", "k.so"]):
            subprocess.run(command, cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/k.so")
    library.launch.restype = ctypes.c_char_p
    return library


class HostLauncher:
    def __init__(self):
        self.order = "forward"
        self.edit = lambda source: source  # for planting a fault
        self.launched = []

    def __call__(self, file, name, device, blocks, threads, args):
        self.launched.append(name)
        source, names = _source_and_names(file)
        values = [np.array(arg) for arg in args]
        pointers = (ctypes.c_void_p * len(args))(*(value.ctypes.data for value in values))
        types = "".join(arg.dtype.char for arg in args).encode()
        failure = _library(self.edit(source), names).launch(
            names.index(name), blocks, threads, pointers, types, ORDERS.index(self.order)
        )
        if failure:
            raise RuntimeError(f"{name}: {failure.decode()}")


@cache
def _source_and_names(file):
    return sources.source(file), tuple(sources.variants(file))
