"""`llmlab.widgets.Export`."""

import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from llmlab.errors import LlmlabError
from llmlab.figures import render
from llmlab.inspect.tracing import report, reproduce
from llmlab.inspect.tracing.saved_traces import write_trace
from llmlab.inspect.tracing.tracing import origin_of
from llmlab.inspect.wording import file_stem
from llmlab.inspect.zooming import plots as zoom_plots
from llmlab.inspect.zooming.zoom_record import PATTERN
from llmlab.placement.placement import experts_of
from llmlab.placement.units import describe_unit
from llmlab.widgets.findings import ROUTING, error_map, findings_of, picture_of, shown_metric
from llmlab.widgets.view import ModelView, module

_DPI = 200
_OF_BLOCK = ("sites", "histogram", "values", "attention", "head")
_MAPS = {"overview": "magnitude", "range": "share of range", "time": "time"}


class Export(ModelView):
    """Downloads of any picture, the report, the trace and its table, and the settings as code."""

    _esm = module("export")
    _needs_run = _needs_check = True
    _by_arguments = {"picture": ("name", "file_type"), "file": ("kind",)}

    def _state(self) -> dict[str, Any]:
        return {
            "ready": self._hub.runner.current is not None,
            "version": str((self._hub.moment, self._hub.runner.stopped)),
            "on_map": shown_metric(self._hub, self._hub.metric),
            "pictures": [[name, label] for name, (label, _) in self._pictures().items()],
        }

    def _pictures(self) -> dict[str, tuple[str, Callable[[], Figure]]]:
        """By the name that ends its file's."""
        bench, opened = self._hub, self._hub.opened

        def of_run(kind: str) -> Callable[[], Figure]:
            return partial(self._picture_of_run, kind)

        maps = _MAPS | ({} if error_map(bench).refusal else {"error": "error"})
        pictures = {kind: (f"Activations by {words}", of_run(kind)) for kind, words in maps.items()}
        if experts_of(bench.model.placement):
            pictures[ROUTING] = "Load by block and expert", of_run(ROUTING)
        pictures["kernels"] = "Kernels and precision", of_run("kernels")
        pictures["memory"] = "Memory held in the run", of_run("memory")
        pictures["split"] = "Device split and budgets", lambda: bench.sizing.plan.plot()
        if (zoom := opened.zoom) is not None:
            site, head = opened.shown_site(), opened.shown_head()
            unit = describe_unit(zoom.block).capitalize()
            of_block = partial(zoom_plots.picture, zoom)
            plane = head if zoom.summaries[site].by_key else None
            pictures["sites"] = f"{unit}: sites", of_block
            histogram = partial(of_block, "histogram", site=site)
            pictures["histogram"] = f"{unit}: histogram of {site}", histogram
            values = partial(of_block, "values", site=site, head=plane)
            pictures["values"] = f"{unit}: values of {site}", values
            if PATTERN in zoom.summaries:
                pictures["attention"] = f"{unit}: all heads", partial(of_block, "attention")
                one = partial(of_block, "attention", head=head)
                pictures["head"] = f"{unit}: head {head}", one
        return pictures

    def _picture_of_run(self, kind: str) -> Figure:
        trace = self._require_trace()
        if kind == "error" and not error_map(self._hub).errors:
            raise LlmlabError(
                "The check has no errors to draw yet. Try again once the map has some."
            )
        return picture_of(self._hub, trace, kind)

    def _on_picture(self, name: str, file_type: str) -> None:
        if name not in (pictures := self._pictures()):
            raise LlmlabError("That picture is no longer on display. Choose another.")
        if name in _OF_BLOCK and not self._hub.opened.current:
            raise LlmlabError(
                "That block is from the run before. It is redrawn when this one ends."
            )
        self._send_file(f"{name}.{file_type}", render(pictures[name][1](), file_type, _DPI))

    def _on_file(self, kind: str) -> None:
        trace = self._require_trace()
        if kind == "report":
            page = report.page(trace, findings_of(self._hub, trace))
            self._send_file("report.html", page.encode(errors="backslashreplace"))
        elif kind == "table":
            self._send_file("stats.csv", trace.csv())
        else:
            with tempfile.TemporaryDirectory(prefix="llmlab-") as folder:
                write_trace(trace, path := Path(folder, "trace"))
                self._send_file("trace.safetensors", path.read_bytes())

    def _on_code(self) -> None:
        model, runner = self._hub.model, self._hub.runner
        request = runner.request
        options = {"max_new_tokens": request.max_new_tokens, **asdict(runner.sampling)}
        if not runner.running and (trace := runner.current) is not None and trace.planned:
            options |= {"max_new_tokens": len(trace.steps), "planned": trace.planned}
        origin, program = origin_of(model, request.prompt(model), options), self._hub.program
        code = reproduce.script(origin, program.settings, program.sites.values(), compare=True)
        if runner.current is not None and runner.current.changes:
            code += "# The run on display came to these settings on its way, so it may differ.\n"
        self._deliver(None, code.encode(errors="backslashreplace"))

    def _send_file(self, ending: str, data: bytes) -> None:
        self._deliver(f"{file_stem(self._hub.model.name)}-{ending}", data)
