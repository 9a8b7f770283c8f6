"""Find out why a language model goes wrong: which op, block, token and device."""

from typing import TYPE_CHECKING

from llmlab import kernels
from llmlab.errors import (
    CheckpointError,
    KernelError,
    LlmlabError,
    NonFiniteError,
    OutOfMemoryError,
    UnsupportedError,
)
from llmlab.inspect.onset import Onset
from llmlab.inspect.trace import Trace
from llmlab.inspect.tracing import trace
from llmlab.models.conversions import from_device_map, to_device_map, to_llama_cpp
from llmlab.models.generation import Generation
from llmlab.models.load import load
from llmlab.models.model import Model
from llmlab.models.planning import plan
from llmlab.models.settings import Settings
from llmlab.models.tiny import tiny
from llmlab.placement.placement import Placement
from llmlab.placement.plan import Plan
from llmlab.placement.simulated import SimulatedDevice

if TYPE_CHECKING:
    from llmlab.widgets.lab import Lab

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "Generation",
    "KernelError",
    "Lab",
    "LlmlabError",
    "Model",
    "NonFiniteError",
    "Onset",
    "OutOfMemoryError",
    "Placement",
    "Plan",
    "Settings",
    "SimulatedDevice",
    "Trace",
    "UnsupportedError",
    "from_device_map",
    "kernels",
    "load",
    "plan",
    "tiny",
    "to_device_map",
    "to_llama_cpp",
    "trace",
]


def __getattr__(name: str) -> object:
    if name == "Lab":  # ipywidgets is slow to import, and scripts do not need it
        from llmlab.widgets.lab import Lab

        return Lab
    raise AttributeError(f"module 'llmlab' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
