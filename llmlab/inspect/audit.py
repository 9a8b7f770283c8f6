"""`llmlab.audit`."""

import html
import os
from collections.abc import Collection, Iterator
from dataclasses import astuple, dataclass
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES, dtype_name, is_auto, parse_dtype
from llmlab.inspect.wording import exceeds, spell
from llmlab.models.load import load
from llmlab.models.model import Model, engine_of
from llmlab.progress import progress_line

if TYPE_CHECKING:
    import pandas as pd

Problem = Literal["non-finite", "out of range", "all zero"]
_CHUNK, _MOST_SHOWN = 2**22, 10


@dataclass(frozen=True, repr=False)
class WeightProblem:
    """`count` values of one tensor, the first of them `value` at `index` in the checkpoint."""

    name: str
    problem: Problem
    count: int
    index: tuple[int, ...]
    value: float
    dtype: str | None  # the dtype that cannot hold them, if the stored values are sound

    def __repr__(self) -> str:
        if self.problem == "all zero":
            return f"{self.name} is all zero" + (f" in {self.dtype}" if self.dtype else "")
        more = f" (and {self.count - 1:,} more)" if self.count > 1 else ""
        what = exceeds(self.value, DTYPES[self.dtype]) if self.dtype else spell(self.value)
        return f"{self.name}{list(self.index)}{':' if self.dtype else ' is'} {what}{more}"


@dataclass(frozen=True, repr=False)
class Audit:
    """The `problems` in a model's weights, after reading all its `tensors`."""

    name: str
    tensors: int
    problems: tuple[WeightProblem, ...]

    @property
    def table(self) -> "pd.DataFrame":
        """A row for each problem."""
        import pandas as pd

        columns = ["name", "problem", "count", "index", "value", "dtype"]
        return pd.DataFrame(map(astuple, self.problems), columns=columns)

    def __repr__(self) -> str:
        n = len(self.problems)
        lines = [f"{self.name}: {n or 'no'} problem{'s' * (n != 1)} in {self.tensors} tensors"]
        lines += map(str, self.problems[:_MOST_SHOWN])
        if n > _MOST_SHOWN:
            lines.append(f"and {n - _MOST_SHOWN} more, which are in .table")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        title, *lines = map(html.escape, repr(self).splitlines())
        return f"<p><b>{title}</b></p><ul>{''.join(f'<li>{line}</li>' for line in lines)}</ul>"


def audit(source: Model | str | os.PathLike[str], *, dtype: str | torch.dtype = "auto") -> Audit:
    """Find non-finite weights, weights that `dtype` cannot hold, and tensors of zeros.

        llmlab.audit("EleutherAI/pythia-160m", dtype="float16").problems

    It reads one tensor at a time. `"auto"` is the dtype of each tensor's unit in a model, or the
    config's. What `model.weights` has set is checked in place of the checkpoint's.
    """
    chosen = None if is_auto(dtype) else parse_dtype(dtype)
    model = source if isinstance(source, Model) else load(source, placement="disk")
    store = engine_of(model).store
    dtypes: dict[str, dict[torch.dtype, None]] = {}  # a tied tensor may be used in two
    for unit, params in store.params.items():
        for param in params.values():
            dtypes.setdefault(param.name, {})[chosen or DTYPES[model.settings.dtypes[unit]]] = None
    problems: list[WeightProblem] = []
    with progress_line("audit", " tensors", total=len(dtypes)) as tick:
        for name, used in dtypes.items():
            tick(name)
            problems += _check(name, store.read(name), used)
    problems.sort(key=lambda p: p.problem == "all zero")  # those can be meant
    return Audit(model.name, len(dtypes), tuple(problems))


def _check(name: str, tensor: Tensor, dtypes: Collection[torch.dtype]) -> Iterator[WeightProblem]:
    def found(problem: Problem, dtype: torch.dtype | None) -> Iterator[WeightProblem]:
        count, first = 0, 0
        for number, chunk in enumerate(tensor.view(-1).split(_CHUNK)):
            finite = chunk.isfinite()
            bad = ~finite if dtype is None else finite & ~chunk.to(dtype).isfinite()
            if not count and bad.any():
                first = number * _CHUNK + int(bad.byte().argmax())
            count += int(bad.sum())
        if count:
            index = tuple(map(int, torch.unravel_index(torch.tensor(first), tensor.shape)))
            holder = dtype_name(dtype) if dtype else None
            yield WeightProblem(name, problem, count, index, float(tensor[index]), holder)

    largest = torch.stack(tensor.aminmax()).abs().max()
    if not largest.isfinite():
        yield from found("non-finite", None)
    origin = (0,) * tensor.ndim
    if largest == 0:
        yield WeightProblem(name, "all zero", tensor.numel(), origin, 0.0, None)
        return
    for dtype in dtypes:
        if not largest.to(dtype).isfinite():
            yield from found("out of range", dtype)
        elif largest.to(dtype) == 0:
            value = float(tensor[origin])
            yield WeightProblem(name, "all zero", tensor.numel(), origin, value, dtype_name(dtype))
