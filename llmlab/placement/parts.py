"""The selectors that name a part of a block: `"4-7.experts"`. Only a placement takes them."""

from collections.abc import Collection, Mapping
from itertools import groupby
from typing import TypeVar

from llmlab.errors import LlmlabError, unknown
from llmlab.placement.units import Unit, select, selector_for

V = TypeVar("V")

EXPERTS = "experts"


def experts_name(block: int) -> str:
    return f"{block}.{EXPERTS}"


def select_with_parts(
    selector: object, n_blocks: int, mixtures: Collection[int]
) -> tuple[list[Unit], list[int]]:
    """The units that a selector names, and the blocks whose experts it names.

    `mixtures` are the blocks that have experts. A range may span others too.
    """
    if not isinstance(selector, str):
        return select(selector, n_blocks), []
    units: list[Unit] = []
    blocks: set[int] = set()
    for term in selector.split(","):
        whole, dot, part = term.strip().lower().partition(".")
        if whole == EXPERTS:
            raise LlmlabError(f"A part follows its blocks and a dot. Did you mean '*.{EXPERTS}'?")
        if not dot or not part.strip().isalpha():
            units += select(term, n_blocks)
            continue
        if part.strip() != EXPERTS:
            raise unknown("part", part, [EXPERTS], 'A part follows its blocks: "4-7.experts".')
        among = select(whole, n_blocks)
        if not (found := [block for block in mixtures if block in among]):
            raise no_experts(f"The selector {term.strip()!r} names no experts", mixtures)
        blocks.update(found)
    return units, sorted(blocks)


def no_experts(problem: str, mixtures: Collection[int]) -> LlmlabError:
    if not mixtures:
        return LlmlabError(f"{problem}: this model has none. Place whole blocks instead.")
    return LlmlabError(f"{problem}. Name blocks that have some: {selector_for(sorted(mixtures))}.")


def experts_runs(values: Mapping[int, V | None]) -> list[tuple[str, V]]:
    """Each stretch of experts with one value, as a selector and that value. `None` is left out.

    `values` has every block with experts, so a range may span blocks that have none.
    """
    groups = [(list(blocks), value) for value, blocks in groupby(values, values.__getitem__)]
    return [
        (f"{'*' if len(groups) == 1 else _range(blocks[0], blocks[-1])}.{EXPERTS}", value)
        for blocks, value in groups
        if value is not None
    ]


def experts_selector(blocks: Collection[int], mixtures: Collection[int]) -> str:
    """The selector that names the experts of these blocks."""
    chosen = {block: block in blocks or None for block in sorted(mixtures)}
    return ",".join(selector for selector, _ in experts_runs(chosen))


def selector_with_parts(names: Collection[Unit]) -> str:
    """The selector for some units and parts, such as `[3, 4, "5.experts", "6.experts"]`."""
    parts = [name for name in names if str(name).endswith(f".{EXPERTS}")]
    ranges = selector_for(int(str(name).partition(".")[0]) for name in parts).split(",")
    units = selector_for(name for name in names if name not in parts)
    return ",".join(filter(None, [units, *(f"{each}.{EXPERTS}" for each in ranges if each)]))


def _range(first: int, last: int) -> str:
    return selector_for(range(first, last + 1))
