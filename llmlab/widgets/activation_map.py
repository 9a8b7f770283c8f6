"""`llmlab.widgets.ActivationMap`."""

from itertools import chain
from typing import Any

import numpy as np
import traitlets

from llmlab import colours, markup
from llmlab.errors import unknown
from llmlab.inspect.pictures.grid import METRICS, Grid, colour_range, grid_of, limit_of, spot_of
from llmlab.inspect.records.record import changed_at
from llmlab.inspect.tracing.plots import picture
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.models.model import engine_of
from llmlab.placement.placement import device_labels
from llmlab.placement.units import all_units
from llmlab.widgets.block_panel import block_state, token_texts
from llmlab.widgets.findings import error_map, findings_of, shown_metric
from llmlab.widgets.judgement import faults_of, still_of_run
from llmlab.widgets.view import ModelView, clip, module
from llmlab.widgets.words import step_change_words

_MOST_COLUMNS, _MOST_CELLS, _MOST_MARKS = 256, 24_576, 100


class ActivationMap(ModelView):
    """Depth × token, with the onset or the fault ringed. A click opens a block."""

    _esm = module("map")
    _block = traitlets.Dict().tag(sync=True)  # separate from `_shown`, so tokens do not resend it
    _needs_run = _needs_check = True
    _metric = "overview"
    _block_key: tuple[object, ...] = ()

    def close(self) -> None:
        super().close()
        self._block_key = ()

    def _sync(self) -> None:
        opened = self._hub.opened
        key = opened.unit, opened.zoom, opened.site, opened.head, opened.error
        if key != self._block_key:
            self._block, self._block_key = block_state(opened), key
        super()._sync()

    def _state(self) -> dict[str, Any]:
        bench, runner = self._hub, self._hub.runner
        units, trace = all_units(engine_of(bench.model).spec.n_blocks), runner.trace
        errors, metric = error_map(bench), shown_metric(bench, self._metric)
        state = {
            "units": list(map(str, units)),
            "metric": metric,
            "about": f"against {errors.against}: " * (metric == "error") + METRICS[metric],
            "no_errors": clip(errors.refusal, 400),
            "stale": runner.stale,
            "opened": None if bench.opened.unit is None else units.index(bench.opened.unit),
            "block_stale": not bench.opened.current,
            "running": runner.running,
            "map": None,
        }
        if trace is not None:
            most = max(16, min(_MOST_COLUMNS, _MOST_CELLS // len(units)))
            n_tokens = sum(step.ids.shape[1] for step in trace.steps)
            extent = max(runner.n_tokens * (runner.running and not runner.stale), n_tokens)
            # While tokens arrive, cells keep the width that they will have at the end.
            columns = -(-n_tokens // -(-extent // most))
            grid = grid_of(trace.steps, 0, columns, metric, errors.errors)
            state["map"] = {"extent": extent} | _cells(grid) | self._marks(trace, grid, metric)
        return state

    def _marks(self, trace: TraceRecord, grid: Grid, metric: str) -> dict[str, Any]:
        steps, onset, faults = trace.steps, trace.onset, faults_of(trace, self._hub.check)
        limit, limit_name = limit_of(metric, trace.dtypes())
        low, high, limit = colour_range(grid, limit)
        length, changed = steps[0].ids.shape[1], changed_at(steps)[-_MOST_MARKS:]
        labels = [
            list(device_labels(steps[index].settings.placement).values())
            for index in (changed[0] - 1 if changed else 0, *changed)
        ]
        offered = (device.label for device in self._hub.sizing.devices())
        fills = colours.device_colours(chain(offered, *labels))
        return {
            "scale": {"low": low, "high": high, "limit": limit, "limit_name": limit_name},
            "onset": onset and spot_of(onset, len(grid.units))._asdict(),
            "fault": spot_of(faults[0], len(grid.units))._asdict() if faults else None,
            "devices": [{"label": label, "colour": fill} for label, fill in fills.items()],
            "placements": [list(map(list(fills).index, each)) for each in labels],
            "texts": token_texts(trace),
            "prompt_length": length,
            "changes": [
                {
                    "token": length + index - 1,
                    "words": clip(step_change_words(steps, index), 200),
                }
                for index in changed
            ],
        }

    def _on_metric(self, metric: str) -> None:
        if metric not in METRICS:
            raise unknown("metric", metric, METRICS)
        self._metric = self._hub.metric = metric

    def _on_open(self, depth: int | None, site: str | None = None) -> None:
        units = all_units(engine_of(self._hub.model).spec.n_blocks)
        self._hub.opened.open(None if depth is None else units[depth], site)

    def _on_site(self, site: str) -> None:
        self._hub.opened.site = site

    def _on_head(self, head: int) -> None:
        self._hub.opened.head = head

    def _still(self) -> str:
        if words := still_of_run(self._hub):
            return words
        trace, metric = self._require_trace(), self._metric
        if metric == "error" and not error_map(self._hub).errors:
            metric = "overview"
        figure = picture(trace, metric, findings=findings_of(self._hub, trace))
        return markup.image(figure, METRICS[metric])


def _cells(grid: Grid) -> dict[str, Any]:
    assert grid.sites is not None
    index: dict[str, int] = {}
    local: dict[str, int] = {}
    names: list[str] = grid.sites.ravel().tolist()
    for name in dict.fromkeys(names):
        short = name.split(".", 2)[2] if name.startswith("blocks.") else name
        index[name] = local.setdefault(short, len(local))
    return {
        "columns": grid.values.shape[1],
        "stride": grid.stride,
        "n_tokens": grid.n_tokens,
        "values": grid.values.astype("<f4").tobytes(),
        "kinds": grid.kinds.tobytes(),
        "tokens": grid.tokens.astype("<u4").tobytes(),
        "sites": np.array([index[name] for name in names], np.uint8).tobytes(),
        "site_names": list(local),
    }
