"""Notebook views. Each works alone, and all views of one model stay in step."""

from llmlab.widgets.activation_map import ActivationMap
from llmlab.widgets.device_split import DeviceSplit
from llmlab.widgets.export import Export
from llmlab.widgets.kernel_grid import KernelGrid
from llmlab.widgets.lab import Lab
from llmlab.widgets.run_panel import RunPanel
from llmlab.widgets.verdict import Verdict

__all__ = ["ActivationMap", "DeviceSplit", "Export", "KernelGrid", "Lab", "RunPanel", "Verdict"]
