"""`llmlab.Lab`."""

import ipywidgets

from llmlab.errors import LlmlabError
from llmlab.inspect.tracing.trace import Trace
from llmlab.models.model import Model, engine_of
from llmlab.widgets.activation_map import ActivationMap
from llmlab.widgets.device_split import DeviceSplit
from llmlab.widgets.export import Export
from llmlab.widgets.judgement import still_of_run
from llmlab.widgets.kernel_grid import KernelGrid
from llmlab.widgets.live.bench import bench_of
from llmlab.widgets.run_panel import RunPanel
from llmlab.widgets.verdict import Verdict
from llmlab.widgets.view import View, member_of, show

_SIDE_BY_SIDE = 36  # blocks; with more, the split and the kernels each need the whole width


class Lab(ipywidgets.VBox):  # type: ignore[misc]
    """The whole workbench: run, verdict, activation map, device split, kernels and export.

        lab = llmlab.Lab(model, "Hello")
        lab.trace.onset

    It runs the prompt at once, and again after every change, whether made here or from code.
    Then it checks every op of that run against float32, in the background.
    """

    def __init__(self, model: Model, prompt: str | None = None) -> None:
        self._bench = bench_of("Lab", model, prompt)
        self._run, self._verdict, self._map = RunPanel(model), Verdict(model), ActivationMap(model)
        self._split, self._kernels = DeviceSplit(model), KernelGrid(model)
        self._export = Export(model)
        self._bench.run_again()  # a kernel's helper, say, may have changed without a trace
        self._controls = ipywidgets.Box([self._split, self._kernels])
        self._controls.add_class("ll-controls")
        if engine_of(model).spec.n_blocks > _SIDE_BY_SIDE:
            self._controls.add_class("ll-stacked")
        super().__init__([self._run, self._verdict, self._map, self._controls, self._export])
        self.add_class("ll-lab")

    @property
    def trace(self) -> Trace | None:
        """The run on display, once it has ended. It is `None` if the run could not be made."""
        self._settle()
        return self._bench.as_trace(self._bench.runner.current)

    @property
    def baseline(self) -> Trace | None:
        """The pinned run."""
        self._settle()
        return self._bench.as_trace(self._bench.baseline)

    def wait(self, timeout: float | None = None) -> bool:
        """Let the run, its check and any other work finish. False means a `timeout`."""
        return self._run.wait(timeout)

    def close(self) -> None:
        """Remove the Lab. Unless the model has other views, its thread and its traces go too."""
        if hasattr(self, "_controls"):
            for view in self._views:
                view.close()
            for widget in (self._controls.layout, self._controls, self.layout):
                widget.close()
        if hasattr(self, "comm"):
            super().close()

    def __repr__(self) -> str:
        return "<llmlab.Lab>"

    def _ipython_display_(self) -> None:
        show(self, self._verdict, self._still)

    @property
    def _views(self) -> list[View]:
        return [self._run, self._verdict, self._map, self._split, self._kernels, self._export]

    def _settle(self) -> None:
        self._bench.wait(background=False)
        if member_of(self._run) not in self._bench.views:
            raise LlmlabError("This Lab is closed. Make another with llmlab.Lab(model).")

    def _still(self) -> str:
        no_run = still_of_run(self._bench)
        views = [self._kernels] if no_run else [self._verdict, self._run, self._map, self._kernels]
        return no_run + "".join(draw() for view in views if (draw := member_of(view).still))
