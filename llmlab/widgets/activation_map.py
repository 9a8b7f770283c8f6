"""`llmlab.widgets.ActivationMap`."""

from itertools import chain
from typing import Any

import numpy as np
import traitlets

from llmlab import colours, markup
from llmlab.errors import LlmlabError, unknown, whole_number
from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.pictures.grid import METRICS, Grid, colour_range, grid_of, limit_of, spot_of
from llmlab.inspect.records.record import changed_at
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.models.model import engine_of
from llmlab.placement.placement import device_labels, expert_devices
from llmlab.placement.units import all_units
from llmlab.widgets.block_panel import block_state, token_texts
from llmlab.widgets.findings import ROUTING, error_map, picture_of, shown_metric
from llmlab.widgets.judgement import faults_of, still_of_run
from llmlab.widgets.live.typed import read_number
from llmlab.widgets.routing import RunningLoad
from llmlab.widgets.view import ModelView, clip, module
from llmlab.widgets.words import step_change_words

_MOST_COLUMNS, _MOST_CELLS, _MOST_MARKS = 256, 24_576, 100
_ABOUT = METRICS | {ROUTING: "share of the tokens that chose each expert"}


class ActivationMap(ModelView):
    """Depth × token, with the onset or the fault ringed. A click opens a block.

    For a mixture of experts it also shows each expert's load, and the experts of any one token.
    """

    _esm = module("map")
    _block = traitlets.Dict().tag(sync=True)  # separate from `_shown`, so tokens do not resend it
    _needs_run = _needs_check = True
    _metric = "overview"
    _block_key: tuple[object, ...] = ()
    _load: RunningLoad | None = None  # while the routing is on display

    def close(self) -> None:
        super().close()
        self._block_key, self._load = (), None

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
            "about": f"against {errors.against}: " * (metric == "error") + _ABOUT[metric],
            "has_experts": ROUTING in self._metrics,
            "no_errors": clip(errors.refusal, 400),
            "stale": runner.stale,
            "opened": None if bench.opened.unit is None else units.index(bench.opened.unit),
            "block_stale": not bench.opened.current,
            "running": runner.running,
            "map": None,
            "routing": None,
        }
        if trace is None or metric != ROUTING:
            self._load = None
        if trace is not None:
            most = max(16, min(_MOST_COLUMNS, _MOST_CELLS // len(units)))
            n_tokens = sum(step.ids.shape[1] for step in trace.steps)
            extent = max(runner.n_tokens * (runner.running and not runner.stale), n_tokens)
            # While tokens arrive, cells keep the width that they will have at the end.
            columns = -(-n_tokens // -(-extent // most))
            measure = "overview" if metric == ROUTING else metric
            grid = grid_of(trace.steps, 0, columns, measure, errors.errors)
            marks = self._marks(trace, grid, measure)
            state["map"] = {"extent": extent} | _cells(grid) | marks
            if metric == ROUTING:
                state["routing"] = self._routing(trace, marks["experts"][-1])
        return state

    @property
    def _metrics(self) -> list[str]:
        return list(_ABOUT if expert_devices(self._hub.model.placement) else METRICS)

    def _routing(self, trace: TraceRecord, devices: list[int | None]) -> dict[str, Any]:
        """`devices` are those of each unit's experts."""
        self._load = self._load or RunningLoad(engine_of(self._hub.model).spec)
        self._load.follow(trace.steps)
        choices = (site for site in self._hub.program.sites.values() if site.holds == "choice")
        return self._load.state(self._hub.token) | {
            "devices": [device for device in devices if device is not None],
            "site": next(choices).local,  # that a click opens
        }

    def _marks(self, trace: TraceRecord, grid: Grid, metric: str) -> dict[str, Any]:
        steps, onset, faults = trace.steps, trace.onset, faults_of(trace, self._hub.check)
        limit, limit_name = limit_of(metric, trace.dtypes())
        low, high, limit = colour_range(grid, limit)
        length, changed = steps[0].ids.shape[1], changed_at(steps)[-_MOST_MARKS:]
        shown = changed[0] - 1 if changed else 0, *changed
        placements = [steps[index].settings.placement for index in shown]
        labels = [list(device_labels(each).values()) for each in placements]
        experts = [{b: d.label for b, d in expert_devices(each).items()} for each in placements]
        offered = (device.label for device in self._hub.sizing.devices())
        fills = colours.device_colours(chain(offered, *labels, *map(dict.values, experts)))
        numbers = {label: index for index, label in enumerate(fills)}
        return {
            "scale": {"low": low, "high": high, "limit": limit, "limit_name": limit_name},
            "onset": onset and _spot(onset, grid),
            "fault": _spot(faults[0], grid) if faults else None,
            "devices": [{"label": label, "colour": fill} for label, fill in fills.items()],
            "placements": [[numbers[label] for label in each] for each in labels],
            "experts": [
                [numbers[each[unit]] if unit in each else None for unit in grid.units]
                for each in experts
                if each
            ],
            "texts": token_texts(trace),
            "prompt_length": length,
            "changes": [
                {
                    "token": length + index - 1,
                    "words": clip(step_change_words(self._hub, steps, index), 200),
                }
                for index in changed
            ],
        }

    def _on_metric(self, metric: str) -> None:
        if metric not in self._metrics:
            raise unknown("metric", metric, self._metrics)
        self._metric = self._hub.metric = metric

    def _on_token(self, token: int | str | None) -> None:
        """It is text if it was typed."""
        if isinstance(token, str):
            token = read_number(token) if token.strip() else None
        if token is not None:
            if (trace := self._hub.runner.trace) is None:
                raise LlmlabError("There is no run to choose a token of. Press Run.")
            n_tokens = sum(step.ids.shape[1] for step in trace.steps)
            token = whole_number("Token", token, 0, n_tokens - 1)
        self._hub.token = token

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
        return markup.image(picture_of(self._hub, trace, metric), _ABOUT[metric])


def _spot(failure: Onset | Fault, grid: Grid) -> dict[str, Any]:
    return spot_of(failure, len(grid.units))._asdict() | {"expert": failure.expert}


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
