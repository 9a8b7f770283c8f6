"""A comparison as units × tokens, for its picture and its live view."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from llmlab import colours
from llmlab.inspect.comparing.comparison_record import ComparisonRecord
from llmlab.inspect.judging.fault import SiteErrors
from llmlab.inspect.pictures.grid import Grid, Spot, pooled, spot_of
from llmlab.models.tokenizer.partial import in_context
from llmlab.placement.units import all_units

_SHADES = 64
_WITHIN = ("#E4F0F9", "#B5DAF2", colours.SKY)
_BEYOND = (colours.ORANGE, colours.RED, "#7A1400")


class Mark(IntEnum):
    FINE = 0
    WRONG = 1
    NOT_FINITE = 2
    NOT_JUDGED = 3  # padding, or the op's inputs were not finite
    NOT_RECORDED = 4

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class Cells(NamedTuple):
    """One row of the batch. The arrays are `[units, columns]`."""

    grid: Grid
    marks: npt.NDArray[np.uint8]
    shades: npt.NDArray[np.uint8]  # indices into the palette


class Reading(NamedTuple):
    """One site at one token."""

    site: str
    op: str
    own: float
    limit: float
    total: float
    value: float  # on the map's scale, and -1 if not judged
    mark: Mark


class ErrorMap:
    """A cell is the worst of a unit's sites at one token.

    Its value is the own error as a multiple of its limit or, against a trace, the total error.
    """

    def __init__(self, result: ComparisonRecord) -> None:
        self.judged, self._texts, self._onset = result.judged, result.texts, result.onset
        self._failures = [each for each in (result.first, result.onset) if each is not None]
        self.units = all_units(blocks_of(result))
        self.n_rows, self.prompt_length = result.spans[0][1]
        self.n_tokens = max(past + shape[1] for past, shape in result.spans)
        self._sites: dict[str, SiteErrors] = {
            n: s for step in result.steps for n, s in step.items()
        }
        self._depths = np.array([self.units.index(s.site.unit) for s in self._sites.values()])
        if self.judged:
            self.metric, self._powers = "own error ÷ the most that rounding explains", (-3, 3)
            self.ticks = [(0.0, "≤ 0.001"), (0.5, "1: the limit"), (1.0, "≥ 1,000")]
        else:
            self.metric, self._powers = "total error, against the reference", (-8, 0)
            self.ticks = [(0.0, "≤ 1e-6%"), (0.5, "0.01%"), (1.0, "≥ 100%")]

        # own, limit, inherited and total: [4, sites, batch, tokens]
        self._errors = np.full((4, len(self._sites), self.n_rows, self.n_tokens), np.nan)
        index = {name: at for at, name in enumerate(self._sites)}
        for step, (past, (_, tokens)) in zip(result.steps, result.spans, strict=True):
            if step:
                parts = zip(*(each.errors for each in step.values()), strict=True)
                new = np.stack([torch.stack(part).double().numpy() for part in parts])
                where = np.s_[:, [index[name] for name in step], :, past : past + tokens]
                old = self._errors[where]  # a token that was run twice has the worse of its results
                self._errors[where] = np.where(self._ranks(new) >= self._ranks(old), new, old)

    def cells(self, row: int, most_columns: int) -> Cells:
        ranks, names = self._ranks(self._errors[:, :, row]), np.array(list(self._sites), object)
        worst = np.full((len(self.units), self.n_tokens), -1.0)
        sites = np.full(worst.shape, "", object)
        for depth in set(self._depths.tolist()):
            inside = self._depths == depth
            worst[depth], sites[depth] = (
                ranks[inside].max(0),
                names[inside][ranks[inside].argmax(0)],
            )
        if (onset := self._onset) is not None and onset.row == row:
            depth, token, kind, site = spot_of(onset, len(self.units))
            if kind != "changed" and depth in self._depths:
                worst[depth, token], sites[depth, token] = np.inf, site
        values = np.where(worst < 0, np.nan, np.minimum(worst, 1e30)).astype(np.float32)
        grid = pooled(self.units, values, np.isinf(worst), most_columns, sites)

        marks = self._marks(np.take_along_axis(worst, grid.tokens, 1))
        marks[~np.isin(np.arange(len(self.units)), self._depths)] = Mark.NOT_RECORDED
        low, high = self._powers
        power = np.log10(np.fmax(grid.values.astype(np.float64), 10.0**low))
        shades = np.minimum((power - low) / (high - low) * _SHADES, _SHADES - 1).astype(np.uint8)
        if self.judged:  # the colour changes exactly where the verdict does
            half = _SHADES // 2
            shades = np.where(marks == Mark.WRONG, shades.clip(min=half), shades.clip(max=half - 1))
        return Cells(grid, marks, shades)

    def readings(self, row: int, depth: int, token: int) -> list[Reading]:
        """The sites of one cell, in the order in which they run."""
        errors = self._errors[:, :, row, token]
        ranks, (own, limit, _, total) = self._ranks(errors), errors.tolist()
        values, marks = ranks.tolist(), self._marks(ranks)
        return [
            Reading(name, found.op, own[at], limit[at], total[at], values[at], Mark(marks[at]))
            for at, (name, found) in enumerate(self._sites.items())
            if self._depths[at] == depth
        ]

    def spots(self, row: int) -> list[Spot]:
        """The fault and the onset, if they are in that row."""
        return [spot_of(each, len(self.units)) for each in self._failures if each.row == row]

    def worst_row(self) -> int:
        if self._failures:
            return self._failures[0].row
        return int(self._ranks(self._errors).max((0, 2), initial=-1).argmax())

    def texts(self, row: int) -> list[str]:
        return in_context(self._texts[row]) if self._texts else [""] * self.n_tokens

    def palette(self) -> list[str]:
        if self.judged:
            return _ramp(_WITHIN, _SHADES // 2) + _ramp(_BEYOND, _SHADES // 2)
        return _ramp((*_WITHIN, colours.BLUE, "#08203A"), _SHADES)

    def _ranks(self, errors: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
        """The map's values, with infinity where the run is not finite and -1 where not judged."""
        own, limit, _, total = errors
        with np.errstate(all="ignore"):
            values = np.where(own == 0, 0, own / limit) if self.judged else total
        values = np.nan_to_num(values, nan=-1.0)  # and an infinite ratio becomes finite
        return np.where(np.isinf(own) | np.isinf(total), np.inf, values)

    def _marks(self, ranks: npt.NDArray[np.float64]) -> npt.NDArray[np.uint8]:
        cases = [np.isinf(ranks), ranks < 0, (ranks > 1) & self.judged]
        return np.select(cases, [Mark.NOT_FINITE, Mark.NOT_JUDGED, Mark.WRONG]).astype(np.uint8)


def blocks_of(result: ComparisonRecord) -> int:
    """How many blocks the model has."""
    blocks = [each.site.block for step in result.steps for each in step.values()]
    return max([result.n_blocks, *(block + 1 for block in blocks if block is not None)])


def spot_words(spot: Spot) -> str:
    kind = {"nan": "NaN", "changed": "Changed"}.get(spot.kind, spot.kind)
    return f"{kind} at {spot.site}"


def _ramp(stops: tuple[str, ...], n: int) -> list[str]:
    """`n` colours that pass evenly through the stops."""
    channels = np.array([list(bytes.fromhex(stop[1:])) for stop in stops]).T
    places = np.linspace(0, len(stops) - 1, n)
    mixed = np.array([np.interp(places, range(len(stops)), each) for each in channels])
    return [f"#{bytes(rgb).hex()}" for rgb in mixed.T.round().astype(int).tolist()]
