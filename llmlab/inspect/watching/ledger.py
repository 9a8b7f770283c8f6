"""Writes down each onset, and whether its values were absorbed."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.onsets.finding import Finding
from llmlab.inspect.onsets.onset import Kind, Onset, first_cell, kind_of
from llmlab.inspect.watching.labels import ONSET, OUTSIDE
from llmlab.inspect.watching.record import Entry, Log, Scene, Step
from llmlab.inspect.watching.tensors import first_index, real
from llmlab.inspect.wording import spell


class Position(NamedTuple):
    """The first affected cell of an output: at the earliest token, where there are tokens."""

    cell: tuple[int, ...]
    words: str  # each part followed by a comma
    row: int
    token: int | None  # within the step
    head: int | None
    channel: int | None


def locate(step: Step, cells: Tensor, tokens: Tensor | None, by_tokens: bool) -> Position:
    """`tokens` gives each row's token, where the rows were gathered."""
    head = None
    if tokens is not None:
        rows = cells.flatten(1).any(1).nonzero()[:, 0].tolist()
        places = [divmod(place, step.tokens) for place in tokens[rows].tolist()]
        token, row, at = min((t, r, at) for (r, t), at in zip(places, rows, strict=True))
        index = (at, *first_index(cells[at]))
    elif by_tokens and (grid := step.grid(cells)) is not None:
        cell = first_cell(grid)
        only = torch.zeros_like(cells)
        cast(Tensor, step.grid(only))[cell] = True
        index, row, token = first_index(only), cell.row, cell.token
        head = cell.head if grid.shape[1] > 1 else None
    else:
        index = first_index(cells)
        has_rows = by_tokens and cells.ndim > 1 and len(cells) == (step.batch or len(cells))
        # While generating, the logits are those of the last token alone.
        is_last = step.tokens == 1 or (has_rows and cells.ndim == 3 and cells.shape[1] == 1)
        row, last = index[0] if has_rows else 0, step.tokens - 1 if is_last else None
        return Position(
            index,
            f"index {list(index)}, " * bool(index),
            row,
            last,
            None,
            index[-1] if index else None,
        )
    words = f"row {row}, " * (step.batch > 1) + f"token {step.past + token}, "
    words += f"channel {index[-1]}, " if head is None else f"head {head}, "
    return Position(index, words, row, token, head, index[-1] if head is None else None)


class Ledger:
    def __init__(self, log: Log) -> None:
        self._entries = log.entries
        self._loose: dict[int, list[int]] = {}  # the labels that got out, by step
        self._of_step: dict[int, list[int]] = {}

    def __getitem__(self, label: int) -> Entry:
        return self._entries[label - ONSET]

    def add(
        self, scene: Scene, op: str, out: Tensor, cells: Tensor, at: Position, finding: Finding
    ) -> int:
        """Its label. An onset counts as absorbed until its values are seen to get out."""
        step, place, value = scene.step, scene.place, float(real(out)[at.cell])
        kind: Kind = "changed" if abs(value) < torch.inf else kind_of(value)
        actor = op
        if scene.phase == "backward" and scene.parameter:
            actor = f"{op} for {scene.parameter}.grad"
        elif scene.phase == "backward":
            inner = f" ({op})" if op != scene.subject else ""
            actor, op = f"the backward pass of {scene.subject}{inner}", scene.subject
        elif scene.phase == "optimizer":
            actor = f"{op} in the optimiser's step for {scene.parameter}"
        what = "A changed value" if kind == "changed" else spell(value)
        onset = Onset(
            step=step.number,
            block=place.block,
            site=place.path,
            op=op,
            backend=None,
            device=str(out.device),
            dtype=dtype_name(out.dtype),
            kind=kind,
            row=at.row,
            # Unlike a site of a trace, an op may have no token axis.
            token=None if at.token is None else step.past + at.token,
            head=at.head,
            channel=at.channel,
            count=int(cells.sum()),
            absorbed=True,
            cause=finding.cause,
            value=finding.value,
            phase=scene.phase,
            _sentence=(
                f"{what} at {place.label}, step {step.number}, {at.words}{actor} on "
                f"{out.device}: {finding.words}"
            ),
        )
        # A derivative's formula often divides by zero and then overwrites those cells.
        hidden = scene.is_repeat or scene.phase == "backward" or kind == "changed"
        column = step.tokens - 1 if at.token is None else at.token
        self._entries.append(
            Entry(onset, len(step.ops) - 1, column, scene.node, hidden, scene.is_repeat)
        )
        self._of_step.setdefault(step.number, []).append(label := ONSET + len(self._entries) - 1)
        return label

    def is_log_of_zero(self, label: int) -> bool:
        """That -inf is often meant, as a mask or as the log of a probability of 0."""
        onset = self[label].onset if ONSET <= label < OUTSIDE else None
        return onset is not None and (onset.op, onset.kind) == ("log", "-inf")

    def merge(self, survivor: int, lost: int) -> None:
        if survivor != lost and min(survivor, lost) >= ONSET and max(survivor, lost) < OUTSIDE:
            self[survivor].merged.add(lost)

    def escape(self, step: Step, labels: Iterable[int]) -> None:
        """These onsets' values got out, and with them those of the onsets that they took in."""
        pending, seen = {label for label in labels if ONSET <= label < OUTSIDE}, set()
        while pending:
            seen.add(label := pending.pop())
            if not self[label].is_repeat:
                self[label].mark(absorbed=False)
                self._loose.setdefault(step.number, []).append(label)
            pending |= self[label].merged - seen

    def labels(self, step: Step) -> list[int]:
        """Of a step's onsets."""
        return self._of_step.get(step.number, [])

    def loose(self, step: Step) -> int | None:
        """The first onset whose non-finite values got out in this step. It may be older."""
        onsets = ((label, self[label].onset) for label in sorted(self._loose.get(step.number, ())))
        return next((n for n, o in onsets if not o.absorbed and o.kind != "changed"), None)
