"""Scales that a quantiser has moved from one weight into the next, as AWQ and SmoothQuant do.

Dividing a channel of a norm, of the values or of the up projection by some number, and multiplying
that column of each matrix that reads it by the same, leaves the block's output as it was.
"""

from collections.abc import Callable

from torch import Tensor

from llmlab.models.architecture.sites import Site
from llmlab.models.program.program import UnitProgram
from llmlab.placement.units import Unit

# Given a unit, a role and an expert: the model's weight and the reference's.
Values = Callable[[Unit, str, int | None], tuple[Tensor, Tensor] | None]
_NORMS = ("rms_norm", "layer_norm")
_PRODUCTS = ("linear", "router_linear", "expert_linear")
_LEAST = 0.01  # scales that are all nearer to 1 are only rounding


class Folding:
    def __init__(self, values: Values) -> None:
        self.found = False
        self._values = values
        self._scales: dict[tuple[str, int | None], Tensor | None] = {}

    def reaches(self, unit: UnitProgram, site: Site, expert: int | None) -> bool:
        """Whether the site's input has scales. A matrix's are fitted only if it fails without."""
        if (source := _source(unit, site)) is None:
            return False
        known = source.op in _NORMS or _key(source, expert) in self._scales
        return known and self._of_output(unit, source, expert) is not None

    def applied(
        self, unit: UnitProgram, site: Site, argument: str, expert: int | None, theirs: Tensor
    ) -> Tensor | None:
        """The reference's weight with the scales that cancel, if there are any."""
        rows = self._of_output(unit, site, expert)
        columns = self._of_input(unit, site, expert) if theirs.ndim == 2 else None
        if rows is None and columns is None:
            return None
        self.found = True
        if columns is not None:
            theirs = theirs / columns
        if rows is None:
            return theirs
        offset = _offset(unit, site) if argument == "weight" else 0.0
        return (theirs + offset) * (rows[:, None] if theirs.ndim == 2 else rows) - offset

    def _of_input(self, unit: UnitProgram, site: Site, expert: int | None) -> Tensor | None:
        source = _source(unit, site)
        return None if source is None else self._of_output(unit, source, expert)

    def _of_output(self, unit: UnitProgram, site: Site, expert: int | None) -> Tensor | None:
        """What each channel of the site is multiplied by, if a matrix that reads it undoes that."""
        key = _key(site, expert)
        if key not in self._scales:
            readers = [each for each in unit.sites.values() if _source(unit, each) is site]
            scales = self._fitted(unit, site, key[1]) if readers else None
            undone = (
                scales is not None
                and (scales - 1).abs().max() > _LEAST
                and any(self._undoes(unit, reader, key[1] or 0, scales) for reader in readers)
            )
            self._scales[key] = scales if undone else None
        return self._scales[key]

    def _fitted(self, unit: UnitProgram, site: Site, expert: int | None) -> Tensor | None:
        if (pair := self._weights(unit, site, expert)) is None:
            return None
        ours, theirs = (x.view(len(x), -1) + _offset(unit, site) for x in pair)
        if (columns := self._of_input(unit, site, expert)) is not None:
            theirs = theirs / columns
        scales = (ours * theirs).sum(1) / theirs.square().sum(1)
        return scales.where(scales.isfinite() & (scales != 0), 1.0)

    def _undoes(self, unit: UnitProgram, reader: Site, expert: int, scales: Tensor) -> bool:
        """Whether the scales bring the reader's matrix clearly nearer to the reference's."""
        pair = self._weights(unit, reader, expert)
        if pair is None or pair[0].shape[1:] != scales.shape:
            return False
        ours, theirs = pair

        def misfit(right: Tensor) -> float:  # its own rows may have scales too
            along = (ours * right).sum(1).square() / right.square().sum(1)
            return float((ours.square().sum(1) - along.nan_to_num()).sum())

        return misfit(theirs / scales) < 0.95 * misfit(theirs)

    def _weights(
        self, unit: UnitProgram, site: Site, expert: int | None
    ) -> tuple[Tensor, Tensor] | None:
        role = unit.outline.nodes[site.local].weights.get("weight")
        return None if role is None else self._values(unit.unit, role, expert)


def _key(site: Site, expert: int | None) -> tuple[str, int | None]:
    return site.name, expert if site.routed else None


def _offset(unit: UnitProgram, site: Site) -> float:
    """What a norm adds to its weight."""
    return float(unit.options[site.local].get("offset", 0.0))


def _source(unit: UnitProgram, site: Site) -> Site | None:
    """Of a matrix product: the site with a weight that its input is in proportion to."""
    by_name = {each.name: each for each in unit.sites.values()}
    read = by_name.get(site.reads[0]) if site.op in _PRODUCTS else None
    if read is not None and read.holds == "z":
        read = unit.attended[2]
    elif read is not None and read.op == "activation":  # only a gated one has a linear input
        read = by_name.get(read.reads[1]) if read.reads[1:] else None
    return read if read is not None and read.op in (*_NORMS, *_PRODUCTS) else None
