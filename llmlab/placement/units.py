"""A model's units, and the selectors that name them."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Generic, TypeVar

from llmlab.errors import LlmlabError, UnknownNameError, as_int, unknown

Unit = int | str  # a block's index, "embed" or "head"
Selector = int | str
V = TypeVar("V")

_RANGE = re.compile(r"([0-9]{1,9})\s*(-\s*([0-9]{1,9})?)?")


def all_units(n_blocks: int) -> list[Unit]:
    return ["embed", *range(n_blocks), "head"]


def describe_unit(unit: Unit) -> str:
    return f"block {unit}" if isinstance(unit, int) else f"the {unit} unit"


def select(selector: object, n_blocks: int) -> list[Unit]:
    """The units that a selector such as `"embed,0-5"` names, in model order."""
    if (block := as_int(selector)) is not None:
        selector = str(block)
    advice = (
        f'A selector is a block from 0 to {n_blocks - 1}, a range such as "0-{n_blocks - 1}" or '
        f'"{n_blocks // 2}-", "embed", "head", "*", or several joined by commas.'
    )
    if not isinstance(selector, str):
        raise LlmlabError(f"{selector!r:.80} is not a selector. {advice}")
    chosen: set[Unit] = set()
    for part in (part.strip().lower() for part in selector.split(",")):
        if part == "*":
            chosen.update(all_units(n_blocks))
        elif part in ("embed", "head"):
            chosen.add(part)
        elif match := _RANGE.fullmatch(part):
            first = int(match[1])
            last = int(match[3]) if match[3] else n_blocks - 1 if match[2] else first
            if max(first, last) >= n_blocks:
                raise LlmlabError(f"The selector {part!r} goes past the last block. {advice}")
            if first > last:
                raise LlmlabError(f"The range {part!r} is empty. Did you mean '{last}-{first}'?")
            chosen.update(range(first, last + 1))
        elif part.endswith(".experts"):
            raise LlmlabError(
                f"{part!r} names a part, and only `place` takes those. Experts share their block's "
                f"dtype and kernel choices, so name the blocks: {part.removesuffix('.experts')!r}."
            )
        else:
            guess = "-".join(re.findall(r"\d+", part))
            known = ["embed", "head", "*", *([guess] if guess and guess != part else [])]
            raise unknown("selector", part, known, advice)
    return [unit for unit in all_units(n_blocks) if unit in chosen]


def selector_for(units: Iterable[Unit]) -> str:
    """The selector that names these units, which come in model order."""
    parts: list[list[Unit]] = []
    for unit in units:
        if isinstance(unit, int) and parts and parts[-1][-1] == unit - 1:
            parts[-1][1:] = [unit]
        else:
            parts.append([unit])
    return ",".join("-".join(map(str, part)) for part in parts)


def assign(
    spec: Mapping[Selector, object], n_blocks: int, parse: Callable[[object], V]
) -> dict[Unit, V]:
    """A mapping by selector as one by unit. Where selectors overlap, the later one wins."""
    return {
        unit: parsed
        for selector, value in spec.items()
        for parsed in [parse(value)]
        for unit in select(selector, n_blocks)
    }


class UnitMap(Mapping[Unit, V], Generic[V]):
    """A read-only value for each unit."""

    def __init__(self, values: Iterable[V]) -> None:
        ordered = list(values)
        self._values = dict(zip(all_units(len(ordered) - 2), ordered, strict=True))

    def __getitem__(self, unit: Unit) -> V:
        if not isinstance(unit, Hashable) or unit not in self._values:
            raise UnknownNameError(
                f'{unit!r} is not a unit. Use "embed", "head" or an int from 0 to {len(self) - 3}.'
            )
        return self._values[unit]

    def __iter__(self) -> Iterator[Unit]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(dict(runs(self)))


def runs(values: Mapping[Unit, V]) -> list[tuple[str, V]]:
    """Each stretch of neighbouring units with one value, as a selector and that value."""
    groups = [(list(units), value) for value, units in groupby(values, values.__getitem__)]
    return [("*" if len(groups) == 1 else selector_for(units), value) for units, value in groups]


def spans(names: Mapping[Unit, str]) -> str:
    """`eager in 0-4; sdpa in 5-11`, or only the name if there is one. Empty names are left out."""
    units = {name: [u for u in names if names[u] == name] for name in names.values() if name}
    if len(units) == 1:
        return next(iter(units))
    return "; ".join(f"{name} in {selector_for(each)}" for name, each in units.items())
