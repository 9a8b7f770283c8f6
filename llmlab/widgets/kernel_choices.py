"""What a choice in the kernel grid does to the settings."""

from collections.abc import Collection

from llmlab.errors import UnsupportedError
from llmlab.kernels.registry import AUTO
from llmlab.models.architecture.spec import Spec
from llmlab.models.program.choices import choose_kernels
from llmlab.models.program.program import kernel_refusal, unrunnable
from llmlab.models.program.settings import Settings
from llmlab.placement.units import Unit, describe_unit, selector_for
from llmlab.widgets.format_rows import FORMAT_CHOICES, with_choice

DTYPE = "dtype"  # every row but this and those of formats is an op
Place = tuple[str, Unit]  # an op in a unit


class Choices:
    """A kernel in use can be registered again as one that cannot run where it is, and is `broken`.

    Settings change all or nothing, so any choice has to mend all of those places.
    """

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._spec, self._settings = spec, settings
        self.broken = unrunnable(spec, settings)

    def choose(self, row: str, units: list[Unit], name: str) -> Settings:
        if row == DTYPE:
            changed = self._settings.with_dtype(name, selector_for(units))
        elif row in FORMAT_CHOICES:
            changed = with_choice(self._settings, row, units, name)
        else:
            changed = choose_kernels(self._settings, self._spec, name, row, selector_for(units))
            for unit in units:  # also where the op does not run yet, as a copy with no boundary
                if why := kernel_refusal(self._spec, changed, unit, row):
                    words = f"Cannot run {row} for {describe_unit(unit)}: {why}. Choose another."
                    raise UnsupportedError(words, row, why)
        others = self.broken_elsewhere(row, units)
        still = unrunnable(self._spec, changed) if others else {}
        return _automatic(changed, [place for place in others if place in still])

    def mend(self) -> Settings:
        return _automatic(self._settings, self.broken)

    def broken_elsewhere(self, row: str, units: list[Unit]) -> list[Place]:
        """Outside of what a choice in this row and these units decides."""
        return [(op, u) for op, u in self.broken if u not in units or row not in (op, DTYPE)]


def place_words(places: Collection[Place]) -> str:
    """`add in 0-3 and rope in 2`."""
    return " and ".join(f"{op} in {blocks}" for op, blocks in _by_op(places).items())


def _automatic(settings: Settings, places: Collection[Place]) -> Settings:
    for op, blocks in _by_op(places).items():
        settings = settings.with_kernels(AUTO, op=op, blocks=blocks)
    return settings


def _by_op(places: Collection[Place]) -> dict[str, str]:
    return {op: selector_for(unit for each, unit in places if each == op) for op, _ in places}
