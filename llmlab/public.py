"""The names that `llmlab` offers. The package hands them on when one is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

from llmlab import kernels
from llmlab.errors import (
    CheckpointError,
    KernelError,
    LlmlabError,
    NodeError,
    NonFiniteError,
    OutOfMemoryError,
    UnsupportedError,
)
from llmlab.inspect.auditing.audit import audit
from llmlab.inspect.auditing.result import Audit
from llmlab.inspect.comparing.compare import compare
from llmlab.inspect.comparing.comparison import Comparison, set_live_view
from llmlab.inspect.diffing.diff import diff
from llmlab.inspect.diffing.result import Diff
from llmlab.inspect.engines.capture import capture
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.engines.llamacpp.engine import LlamaCpp
from llmlab.inspect.headroom.headroom import headroom
from llmlab.inspect.judging.fault import Explanation, Fault
from llmlab.inspect.judging.saved_calls import Replayed, replay
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.records.repair import Repair
from llmlab.inspect.repairing.repair import repair
from llmlab.inspect.scanning.result import Scan
from llmlab.inspect.scanning.scan import scan
from llmlab.inspect.shrinking.result import Shrunk
from llmlab.inspect.shrinking.shrink import shrink
from llmlab.inspect.surveying.result import Survey
from llmlab.inspect.surveying.survey import survey
from llmlab.inspect.tracing.report import Report
from llmlab.inspect.tracing.trace import Trace, load_trace
from llmlab.inspect.tracing.tracing import trace
from llmlab.inspect.verifying.verify import verify
from llmlab.inspect.watching.result import Watch
from llmlab.inspect.watching.watch import watch
from llmlab.inspect.zooming.result import Zoom
from llmlab.inspect.zooming.zoom import zoom
from llmlab.models.conversions import from_device_map, to_device_map, to_llama_cpp
from llmlab.models.generation.run import Generation
from llmlab.models.load import load
from llmlab.models.model import Model
from llmlab.models.planning.plan import plan
from llmlab.models.program.settings import Settings
from llmlab.models.tiny import tiny
from llmlab.placement.placement import Placement
from llmlab.placement.plan import Plan
from llmlab.placement.remote import ray_devices
from llmlab.placement.simulated import SimulatedDevice

if TYPE_CHECKING:
    from llmlab.widgets.lab import Lab

__all__ = [
    "Audit",
    "CheckpointError",
    "Comparison",
    "Diff",
    "Dump",
    "Explanation",
    "Fault",
    "Generation",
    "KernelError",
    "Lab",
    "LlamaCpp",
    "LlmlabError",
    "Model",
    "NodeError",
    "NonFiniteError",
    "Onset",
    "OutOfMemoryError",
    "Placement",
    "Plan",
    "Repair",
    "Replayed",
    "Report",
    "Scan",
    "Settings",
    "Shrunk",
    "SimulatedDevice",
    "Survey",
    "Trace",
    "UnsupportedError",
    "Watch",
    "Zoom",
    "audit",
    "capture",
    "compare",
    "diff",
    "from_device_map",
    "headroom",
    "kernels",
    "load",
    "load_trace",
    "plan",
    "ray_devices",
    "repair",
    "replay",
    "scan",
    "shrink",
    "survey",
    "tiny",
    "to_device_map",
    "to_llama_cpp",
    "trace",
    "verify",
    "watch",
    "zoom",
]

# A notebook shows a comparison as a live view, which its own layer may not import.
set_live_view("llmlab.widgets.comparison_map")


def __getattr__(name: str) -> object:
    if name == "Lab":  # ipywidgets is slow to import, and scripts do not need it
        return import_module("llmlab.widgets").Lab
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
