"""Remembers, cell by cell, where each non-finite value and each mask came from.

A label is an int32. Labels are kept by storage, so views share them and they go when the memory
does. Only tensors that hold a mask or a very large value have any.
"""

import math
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from llmlab.inspect.watching import masks
from llmlab.inspect.watching.record import Place
from llmlab.inspect.watching.tensors import bounds, floats, index_of, real
from llmlab.inspect.wording import spell

# 0 is an ordinary value. From 1 come masks, then each of these ranges.
ONSET = 2**20  # plus the onset's number
OUTSIDE = 2**28  # not finite, and no watched op made it so
COLLECTIVE = OUTSIDE + 1  # plus its number: not finite when a collective delivered it
WEIGHT = 2**29  # plus a number for each non-finite cell of a weight
_MOST_CELLS = 2**16  # of one weight that get a label of their own


class Collective(NamedTuple):
    op: str
    place: Place


class BadWeight(NamedTuple):
    name: str
    shape: torch.Size
    first_label: int
    cells: tuple[int, ...]  # flat indices
    values: tuple[str, ...]

    def words(self, label: int) -> str:
        n = label - self.first_label
        if n >= len(self.cells):
            return f"the weight {self.name} has over {len(self.cells):,} values that are not finite"
        index = list(index_of(self.cells[n], self.shape))
        return f"the weight {self.name}{index or ''} is {self.values[n]}"


class _Cells(NamedTuple):
    labels: Tensor  # one for each element of the storage
    itemsize: int


def is_mask(labels: Tensor) -> Tensor:
    return (labels > 0) & (labels < ONSET)


def distinct(labels: Tensor) -> list[int]:
    """The labels other than 0, in order."""
    high = int(labels.max())
    if not high or not ((labels != high) & (labels != 0)).any():  # much quicker than `unique`
        return [high] if high else []
    return [label for label in labels[labels != 0].unique().tolist() if label]


class Labels:
    def __init__(self, module: nn.Module, prefix: str) -> None:
        # An int is the label of every cell of its storage.
        self.by_storage: weakref.WeakKeyDictionary[Any, int | _Cells] = weakref.WeakKeyDictionary()
        self.masks: list[str] = [""]  # who made each, by label
        self.collectives: list[Collective] = []
        self._weights: list[BadWeight] = []
        self._module, self._prefix = module, prefix

    def mask(self, origin: str) -> int:
        if origin not in self.masks:
            self.masks.append(origin)
        return self.masks.index(origin)

    def collective(self, collective: Collective) -> int:
        if collective not in self.collectives:
            self.collectives.append(collective)
        return COLLECTIVE + self.collectives.index(collective)

    def weight(self, label: int) -> BadWeight:
        return self._weights[bisect_right(self._weights, label, key=lambda w: w.first_label) - 1]

    def of(self, x: Tensor) -> Tensor | None:
        """A label for each cell of `x`, or `None` if all its values are ordinary."""
        low, high = bounds(x)
        if masks.LEVEL < low <= high < -masks.LEVEL:
            return None
        finite, values = math.isfinite(low) and math.isfinite(high), real(x)
        kept = self.by_storage.get(x.untyped_storage())
        if kept is None:
            labels = self._by_looks(x, values, low)
        elif finite and isinstance(kept, int):
            return None
        else:
            labels = self._stored(x, kept)
            # A label outlives its value when an ordinary one is written over it.
            masked = is_mask(labels)
            labels = labels * torch.where(masked, values.abs() >= -masks.LEVEL, ~values.isfinite())
        if finite:
            return labels
        unknown = ~values.isfinite() if labels is None else ~values.isfinite() & (labels == 0)
        if labels is None:
            labels = torch.zeros_like(values, dtype=torch.int32)
        if unknown.any():
            labels = torch.where(unknown, self._of_weights(x), labels)
        return labels

    def put(self, x: Tensor, labels: Tensor | None) -> None:
        """`None` says that a watched op made `x`, so it is no mask whatever it looks like."""
        storage = x.untyped_storage()
        if x.numel() * x.itemsize == storage.nbytes() and 0 not in x.stride():
            low, high = (0, 0) if labels is None else map(int, labels.aminmax())
            if low == high and not 0 < low < ONSET:
                self.by_storage[storage] = low
                return
        cells = self.writable(x)
        # An expanded tensor has one element for many cells.
        once = tuple(slice(None) if stride else slice(1) for stride in x.stride())
        cells[once] = 0 if labels is None else labels[once]

    def writable(self, x: Tensor) -> Tensor:
        """The labels of `x` as a view, which can be written as `x` is."""
        storage = x.untyped_storage()
        kept = self.by_storage.get(storage, 0)
        if isinstance(kept, int) or kept.itemsize != x.itemsize:
            fill = kept if isinstance(kept, int) else int(kept.labels.max())
            size = storage.nbytes() // x.itemsize
            labels = torch.full((size,), fill, dtype=torch.int32, device=x.device)
            kept = self.by_storage[storage] = _Cells(labels, x.itemsize)
        return _like(kept.labels, x)

    def _stored(self, x: Tensor, kept: int | _Cells) -> Tensor:
        if isinstance(kept, int):
            return torch.tensor(kept, dtype=torch.int32, device=x.device).expand(x.shape)
        labels = kept.labels  # the sizes differ between a complex tensor and its real view
        if x.itemsize < kept.itemsize:
            labels = labels.repeat_interleave(kept.itemsize // x.itemsize)
        elif x.itemsize > kept.itemsize:
            labels = labels.view(-1, x.itemsize // kept.itemsize).amax(1)
        return _like(labels, x)

    def _by_looks(self, x: Tensor, values: Tensor, low: float) -> Tensor | None:
        """For a tensor that no watched op made, such as a buffer. A parameter is never a mask."""
        if not masks.is_constant(low):
            return None
        owner = next(self._owners(x), None)
        if owner is None:
            cells = masks.by_looks(values, low)
        elif owner[2]:
            return None
        else:  # position biases may stand beside the mask
            cells = (
                values == low if low == -math.inf and x.ndim > 1 else masks.by_looks(values, low)
            )
        origin = f"{owner[0]} holds" if owner else "code outside the watch wrote"
        return None if cells is None else cells.int() * self.mask(origin)

    def _owners(self, x: Tensor) -> Iterator[tuple[str, Tensor, bool]]:
        """The module's tensors that share memory with `x`, and whether each is a parameter."""
        storage = x.untyped_storage()
        for path, part in self._module.named_modules(prefix=self._prefix):
            for name, value in (part._parameters | part._buffers | vars(part)).items():
                for weight in floats(value) if isinstance(value, Tensor) else ():
                    if weight.untyped_storage() is storage:
                        yield f"{path}.{name}".lstrip("."), weight, name in part._parameters

    def _of_weights(self, x: Tensor) -> Tensor:
        """For each cell, the label that it has if it is not finite and no op made it so."""
        kept: int | _Cells = OUTSIDE
        for name, weight, _ in reversed(list(self._owners(x))):  # a tied weight's first name wins
            if isinstance(kept, int):
                size = x.untyped_storage().nbytes() // weight.itemsize
                labels = torch.full((size,), OUTSIDE, dtype=torch.int32, device=x.device)
                kept = _Cells(labels, weight.itemsize)
            if weight.itemsize == kept.itemsize and 0 not in weight.stride():
                bad = ~real(weight).isfinite()
                ranks = torch.arange(int(bad.sum()), device=x.device).clamp_(max=_MOST_CELLS)
                _like(kept.labels, weight)[bad] = ranks.int() + self._number(name, weight, bad)
        return self._stored(x, kept)

    def _number(self, name: str, weight: Tensor, bad: Tensor) -> int:
        """The label of the first non-finite cell of a weight."""
        flat = bad.flatten().nonzero()[:_MOST_CELLS, 0]
        cells = tuple(flat.tolist())
        values = tuple(map(spell, real(weight).flatten()[flat].tolist()))
        for known in self._weights:
            if (known.name, known.cells, known.values) == (name, cells, values):
                return known.first_label
        last = self._weights[-1] if self._weights else None
        first = last.first_label + len(last.cells) + 1 if last else WEIGHT
        self._weights.append(BadWeight(name, weight.shape, first, cells, values))
        return first


def _like(labels: Tensor, x: Tensor) -> Tensor:
    return labels.as_strided(x.shape, x.stride(), x.storage_offset())
