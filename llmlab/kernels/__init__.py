"""The ops that a model is made of, and the backends that implement them."""

from llmlab.kernels import eager, sdpa
from llmlab.kernels.registry import backends, get, register

__all__ = ["backends", "eager", "get", "register", "sdpa"]
