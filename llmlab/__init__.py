"""Find out why a language model goes wrong: which op, block, token and device."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llmlab import widgets as widgets
    from llmlab.public import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    """Names load at first use, so that `llmlab doctor` starts even where PyTorch does not."""
    if name.isidentifier() and name[0] != "_" and find_spec(f"llmlab.{name}"):
        return import_module(f"llmlab.{name}")
    public = import_module("llmlab.public")
    if name != "__all__" and name not in public.__all__:
        raise AttributeError(f"module 'llmlab' has no attribute {name!r}")
    globals()[name] = getattr(public, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*import_module("llmlab.public").__all__, "widgets"]
