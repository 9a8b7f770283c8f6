"""How a `Comparison` displays in a notebook."""

import math
import weakref
from typing import Any

import numpy as np
import numpy.typing as npt
import traitlets
from IPython.display import display

from llmlab.errors import LlmlabError, whole_number
from llmlab.inspect.comparing.beside import Beside, column_of, experts_of_rows
from llmlab.inspect.comparing.comparison import Comparison, comparison_record
from llmlab.inspect.comparing.comparison_record import ComparisonRecord
from llmlab.inspect.comparing.error_map import ErrorMap, Mark, Reading, spot_words
from llmlab.inspect.pictures.grid import Spot
from llmlab.models.architecture.sites import Site
from llmlab.widgets.live.hub import Hub, error_words
from llmlab.widgets.live.notebook import Still, unattended
from llmlab.widgets.view import STYLE, View, clip, module, read_static

_MOST_COLUMNS, _MOST_CELLS, _MOST_POINTS, _MOST_LINES = 256, 24_576, 640, 6


def show_live(result: Comparison) -> None:
    """The live map, and under it the picture that shows when there is no kernel."""
    picture = result._repr_html_()
    if unattended():  # nobody can click, and a saved widget would open as an error
        display({"text/plain": repr(result), "text/html": picture}, raw=True)
        return
    ComparisonMap(result).show(picture)


class _Holder(Hub):
    """Holds the comparison, which may be large, only while a page shows it."""

    def __init__(self, result: ComparisonRecord) -> None:
        super().__init__()
        self._held: ComparisonRecord | None = result
        self._reference = weakref.ref(result)

    @property
    def result(self) -> ComparisonRecord:
        if (result := self._reference()) is None:
            raise LlmlabError("This comparison is gone. Run the cell again.")
        return result

    def close(self) -> None:
        super().close()
        self._held = None

    def _hide(self, hidden: bool) -> None:
        super()._hide(hidden)
        self._held = None if hidden or self.worker.closed else self._reference()


class ComparisonMap(View):
    """Depth × token. A click shows that cell's sites, and their values beside the right ones."""

    _esm = module("comparison")
    _css = STYLE + read_static("comparison.css")
    _map = traitlets.Dict().tag(sync=True)  # separate from `_shown`, so clicks do not resend it
    _hub: _Holder

    def __init__(self, result: Comparison) -> None:
        record = comparison_record(result)
        self._errors, self._words = ErrorMap(record), repr(result)
        self._sites = {name: each.site for step in record.steps for name, each in step.items()}
        self._verdict = {
            "title": clip(record.title, 400),
            "headline": clip(record.headline()),
            "remarks": list(map(clip, record.remarks()[:50])),
            "colour": record.colour,
        }
        self._cell: dict[str, Any] | None = None  # the one that is open
        self._values: dict[str, Any] | None = None  # at its chosen site, once they are known
        self._row = self._errors.worst_row()
        super().__init__(_Holder(record))
        self._on_row(self._row)

    def show(self, picture: str) -> None:
        """Display the view, and under it the HTML `picture`, for when there is no kernel."""
        bundle = self._repr_mimebundle_()
        display(bundle[0] if isinstance(bundle, tuple) else bundle, raw=True)
        Still(self._hub.name, "", picture, self.send)

    def __repr__(self) -> str:
        return clip(self._words, 20_000)

    def _state(self) -> dict[str, Any]:
        return {"verdict": self._verdict, "cell": self._cell, "values": self._values}

    def _on_row(self, row: int) -> None:
        errors = self._errors
        self._row = whole_number("The row", row, 0, errors.n_rows - 1)
        most = max(16, min(_MOST_COLUMNS, _MOST_CELLS // len(errors.units)))
        grid, marks, shades = errors.cells(row, most)
        self._map = {
            "units": list(map(str, errors.units)),
            "row": row,
            "n_rows": errors.n_rows,
            "n_tokens": errors.n_tokens,
            "prompt_length": errors.prompt_length,
            "columns": marks.shape[1],
            "stride": grid.stride,
            "values": grid.values.astype("<f4").tobytes(),
            "tokens": grid.tokens.astype("<u4").tobytes(),
            "marks": marks.tobytes(),
            "shades": shades.tobytes(),
            "labels": [mark.label for mark in Mark],
            "palette": errors.palette(),
            "judged": errors.judged,
            "metric": errors.metric,
            "ticks": errors.ticks,
            "spots": [spot._asdict() | {"words": spot_words(spot)} for spot in errors.spots(row)],
            "texts": [clip(text, 40) for text in errors.texts(row)] if grid.stride == 1 else [],
        }
        if self._cell is not None:
            self._on_open(self._cell["depth"], self._cell["token"], self._cell["site"])

    def _on_close(self) -> None:
        self._cell = self._values = None

    def _on_open(
        self, depth: int, token: int, site: str | None = None, head: int | None = None
    ) -> None:
        errors = self._errors
        whole_number("The depth", depth, 0, len(errors.units) - 1)
        whole_number("The token", token, 0, errors.n_tokens - 1)
        readings = errors.readings(self._row, depth, token)
        if readings and site is None:
            spots = (spot for spot in errors.spots(self._row) if spot[:2] == (depth, token))
            site = _first_to_show(readings, next(spots, None))
        self._values, self._cell = (
            None,
            {
                "depth": depth,
                "token": token,
                "text": clip(errors.texts(self._row)[token], 40),
                "site": site,
                "head": head,
                "readings": [self._reading_state(each) for each in readings],
            },
        )
        if readings:  # it may run the model, so it waits while a cell runs
            self._hub.worker.submit("values", self._fetch_values, heavy=True)

    def _reading_state(self, reading: Reading) -> dict[str, Any]:
        """It has `words` in place of its mark where that would mislead."""
        site, words = self._sites[reading.site], ""
        if site.holds == "choice" and reading.mark == Mark.FINE:
            words = "flipped" if reading.total > 0 else "same"
        elif site.axes == "state" and reading.mark == Mark.NOT_JUDGED:
            words = "once a pass"
        fields = reading._asdict().items()
        return {k: _number(v) if isinstance(v, float) else v for k, v in fields} | {"words": words}

    def _fetch_values(self) -> None:
        if (cell := self._cell) is None or cell["site"] is None:
            return
        try:
            result, place = self._hub.result, (cell["site"], self._row, cell["token"])
            site, beside = result.site(cell["site"]), Beside.of(result, *place)
            if site.holds == "choice":
                self._values = {"chosen": [_expert_numbers(values) for values in beside]}
            else:
                self._values = _values_state(beside, cell["head"], column_of(site))
                self._values |= _rows_state(site, experts_of_rows(result, *place))
        except Exception as error:  # a user's kernel may raise anything
            self._values = {"error": clip(error_words(error))}
        self._hub.refresh()


def _first_to_show(readings: list[Reading], spot: Spot | None) -> str:
    """The ringed site, or else the first that is wrong, or else the one nearest its limit."""
    named = [each for each in readings if spot is not None and each.site == spot.site]
    bad = [each for each in readings if each.mark in (Mark.WRONG, Mark.NOT_FINITE)]
    return next(iter(named + bad), max(readings, key=lambda each: each.value)).site


def _values_state(beside: Beside, head: int | None, column: str) -> dict[str, Any]:
    """Of one head, or of all side by side."""
    heads, width = beside.got.shape
    if head is not None:
        at = whole_number("The head", head, 0, heads - 1)
        beside = Beside(*(values[at : at + 1] for values in beside))
    shown = beside.sample(_MOST_POINTS)
    return {
        "heads": heads,
        "width": width,
        "column": column,
        "size": beside.got.size,
        "at": shown.astype("<u4").tobytes(),
        "got": beside.got.ravel()[shown].astype("<f8").tobytes(),
        "right": beside.right.ravel()[shown].astype("<f8").tobytes(),
        "largest": [[at + (head or 0), *rest] for at, *rest in beside.largest(_MOST_LINES)],
    }


def _rows_state(site: Site, experts: list[int] | None) -> dict[str, Any]:
    """What a row of the values is, and each row's number unless that is its index."""
    if not site.routed:
        return {"row": "head", "numbers": None}
    return {"row": "place" if experts is None else "expert", "numbers": experts}


def _expert_numbers(values: npt.NDArray[np.float64]) -> list[str]:
    """A choice is a set, so the order in which a kernel gave it is not shown."""
    return [f"{value:g}" for value in np.sort(values, axis=None)]


def _number(value: float) -> float | str:
    """JSON has neither NaN nor infinity, and the page's `Number` reads these."""
    return value if math.isfinite(value) else "NaN" if math.isnan(value) else "Infinity"
