"""The ops that a model is made of, their backends, and the tools that check and time those."""

# Importing a backend registers it. None of them imports its library until it is used.
from llmlab.kernels import eager, int8, liger, sdpa  # noqa: F401
from llmlab.kernels.conformance.checking import check
from llmlab.kernels.conformance.report import Report
from llmlab.kernels.cupy import backend as _cupy  # noqa: F401
from llmlab.kernels.numba import backend as _numba  # noqa: F401
from llmlab.kernels.registry import backends, get, register
from llmlab.kernels.timing.benching import bench
from llmlab.kernels.timing.result import Benchmark
from llmlab.kernels.triton import backend as _triton  # noqa: F401

__all__ = ["Benchmark", "Report", "backends", "bench", "check", "eager", "get", "register"]
