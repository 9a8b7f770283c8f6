"""Records what each submodule of the module under test is given, and what it returns."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from llmlab.inspect.diffing.running import Runner, generator_states, have_moved
from llmlab.inspect.diffing.values import Key, leaves, named

CallId = tuple[str, int]  # a site, and the number of earlier calls of it
ROOT: CallId = ("", 0)
_CASTS = frozenset({"to", "type", "type_as", "half", "bfloat16"})


@dataclass
class Call:
    """One call of a submodule. Its tensors are copies on the CPU."""

    names: list[Any]  # of its arguments, in order
    inputs: dict[Key, Tensor]
    numbers: dict[Any, float]  # the arguments that are plain numbers
    outputs: dict[Key, Tensor] = field(default_factory=dict)
    # Of its arguments, results and weights, and of those that it exchanges with its children.
    dtypes: set[torch.dtype] = field(default_factory=set)
    computed_in: set[torch.dtype] = field(default_factory=set)  # empty if no op was seen
    is_random: bool = False  # whether it drew random numbers


class Recording(TorchFunctionMode):
    """One run. `calls` are in the order in which they returned."""

    def __init__(self, runner: Runner, parts: Mapping[str, nn.Module], as_it_is: bool) -> None:
        super().__init__()
        self.calls: dict[CallId, Call] = {}
        self.counts: Counter[str] = Counter()
        self.on_cuda = False
        self._open: list[Call] = []
        self._copies: dict[int, Tensor] = {}
        self._busy, self._as_it_is = False, as_it_is
        self._is_random = runner.is_random
        runner(parts, self._around, as_it_is=as_it_is)
        self._copies.clear()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Notes the dtypes of the ops, since a half-precision module may compute in float32."""
        out = func(*args, **kwargs or {})
        if not self._busy and self._open and (results := leaves(out)):
            operands = leaves((args, kwargs))
            if getattr(func, "__name__", "") not in _CASTS:
                operands |= results
            self._open[-1].computed_in |= float_dtypes(operands.values())
        return out

    def _around(
        self, site: str, part: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        name, arguments = (site, self.counts[site]), named(part, args, kwargs)
        self.counts[site] += 1
        numbers = {k: x for k, x in arguments.items() if type(x) in (int, float)}
        call = Call(list(arguments), self._kept(arguments), numbers)
        states = generator_states(part) if self._is_random else []
        self._open.append(call)
        try:
            with nullcontext() if site or self._as_it_is else self:
                out = run(*args, **kwargs)
        finally:
            self._open.pop()
        call.outputs, call.is_random = self._kept(out), have_moved(states)
        exchanged = float_dtypes([*call.inputs.values(), *call.outputs.values()])
        for each in (call, *self._open[-1:]):
            each.dtypes |= exchanged
        call.dtypes |= float_dtypes([*part.parameters(False), *part.buffers(False)])
        self.calls[name] = call
        return out

    def _kept(self, value: object) -> dict[Key, Tensor]:
        """Copies, since a later op may work in place. A tensor that is passed on is kept once."""
        self._busy, kept = True, {}
        for key, x in leaves(value).items():
            self.on_cuda |= x.is_cuda
            new, old = x.detach().to("cpu", copy=True), self._copies.get(id(x))
            same = old is not None and old.dtype == new.dtype and torch.equal(old, new)
            kept[key] = self._copies[id(x)] = old if same and old is not None else new
        self._busy = False
        return kept


def float_dtypes(tensors: Iterable[Tensor]) -> set[torch.dtype]:
    """One-byte floats are left out: they are a way to quantise, and not a working precision."""
    dtypes = {x.dtype.to_real() if x.is_complex() else x.dtype for x in tensors}
    return {dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1}
