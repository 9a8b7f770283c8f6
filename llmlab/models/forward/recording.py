"""Runs the decoder without computing, and writes down a decoding step as instructions.

The instructions are those that the `numba` kernels would run one by one, so a replay gives the
same bits. Whatever cannot be written down is refused: it must never be left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmlab.kernels.contract.recurrence import as_site
from llmlab.kernels.formats.packed import Packed
from llmlab.kernels.numba.encoders import ENCODERS, prefetching, reads
from llmlab.kernels.numba.instructions import PACKED_EXPERT_LINEAR, PACKED_LINEAR, Instruction
from llmlab.kernels.ops import OPS
from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.machine import At, Index, Opaque, UnrecordableError
from llmlab.models.architecture.sites import Site
from llmlab.models.forward.dispatch import UnitPass


@dataclass(frozen=True, eq=False)
class Buffer(Opaque):
    """A tensor that will hold a value when the recording is replayed."""

    tensor: Tensor
    constant: bool = False  # a weight, which already does


class Apart(NamedTuple):
    """An op, or a weight's format, that has no native code. Python runs it between native calls."""

    fn: Callable[..., Tensor]
    args: tuple[Any, ...]
    options: dict[str, Any]
    output: Tensor

    def run(self) -> None:
        self.output.copy_(self.fn(*self.args, **self.options))


class Recorded(NamedTuple):
    site: Site
    backend: str | None
    value: Tensor
    step: int | None  # the index of the step that makes it


class CacheStandIns(NamedTuple):
    """They take the place of a block's KV cache, whose addresses change at every token."""

    keys: Tensor
    values: Tensor
    new_key: Tensor
    new_value: Tensor
    padding: Tensor | None  # that of the keys which the token sees


class StateStandIns(NamedTuple):
    """They take the place of a recurrent op's two states, which swap at every token."""

    site: Site
    before: Tensor
    after: Tensor


class Recording:
    """The `Machine` of the fused path. Set `unit` to each block before the decoder runs it."""

    def __init__(self, unit: UnitPass) -> None:
        self.unit = unit
        self.steps: list[Instruction | Apart] = []
        self.blocks: list[int] = []  # that each step belongs to
        self.sites: list[Recorded] = []
        self.tables: dict[Rotary, tuple[Tensor, Tensor]] = {}  # to be filled at every token
        self.caches: dict[int, CacheStandIns] = {}  # by block
        self.states: list[StateStandIns] = []
        self._last_packed: tuple[int, Instruction] | None = None  # a product, and its place

    def run(self, at: At, op: str, *args: Buffer | float | None, **_: Any) -> Buffer:
        return self._record(at, op, args, dict(self.unit.program.options[at.name]))

    def attend(
        self, at: At, inner: tuple[At, ...], q: Buffer, k: Buffer, v: Buffer, **options: Any
    ) -> Buffer:
        tables = {
            "padding": self.caches[self._block].padding,
            "slopes": self.unit.slopes(options.get("slopes"), q.tensor.shape[1]),
            "sinks": _unwrapped(options.get("sinks")),
        }
        return self._record(
            at, "attention", (q, k, v), {**self.unit.program.options[at.name], **tables}
        )

    def carry(self, at: At, state: At, op: str, *args: Buffer | None, **_: Any) -> Buffer:
        program = self.unit.program
        shape = (len(self.unit.batch.ids), *program.outline.carried[state.name])
        before, after = (torch.empty(shape, dtype=torch.float32, device="cpu") for _ in range(2))
        out = self.run(at, op, *args, Buffer(before), Buffer(after))
        site = program.sites[state.name]
        self.states.append(StateStandIns(site, before, after))
        self.sites.append(Recorded(site, program.kernel(op).backend, as_site(after), None))
        return out

    def show(self, at: At, x: Buffer) -> Buffer:
        self.sites.append(Recorded(self.unit.program.sites[at.name], None, x.tensor, None))
        return x

    def remember(self, k: Buffer, v: Buffer) -> tuple[Buffer, Buffer]:
        keys, values, new_key, new_value = (k.tensor.new_empty(k.tensor.shape) for _ in range(4))
        padded = self.unit.batch.padding is not None
        padding = keys.new_empty((len(keys), 1), dtype=torch.bool) if padded else None
        self.caches[self._block] = CacheStandIns(keys, values, new_key, new_value, padding)
        for x, slot in ((k, new_key), (v, new_value))[: 1 if v is k else 2]:
            self._add(_encoded("cache_write", (x, Buffer(slot)), {}))
        return Buffer(keys), Buffer(values)

    def weight(self, role: str, *shape: int) -> Buffer | None:
        weight = self.unit.weight(role)
        return None if weight is None else Buffer(weight, constant=True)

    def experts(self, role: str, chosen: Buffer, *shape: int) -> Buffer | None:
        return self.weight(role)

    def rows(self, role: str, index: Index, *shape: int) -> Buffer:
        raise UnrecordableError("A block looks up rows of a table, which cannot be recorded.")

    def rotary_tables(self, rotary: Rotary) -> tuple[Buffer, Buffer]:
        if rotary not in self.tables:
            cos, sin = self.unit.rotary_tables(rotary)
            self.tables[rotary] = torch.empty_like(cos), torch.empty_like(sin)
        cos, sin = self.tables[rotary]
        return Buffer(cos), Buffer(sin)

    def rounded(self, number: float) -> float:
        return self.unit.rounded(number)

    def join_heads(self, x: Buffer) -> Buffer:
        joined = self.unit.join_heads(x.tensor)
        if joined.data_ptr() != x.tensor.data_ptr():
            raise UnrecordableError("Joining these heads takes a copy, which cannot be recorded.")
        return Buffer(joined)

    def width(self, x: Buffer) -> int:
        return x.tensor.shape[-1]

    @property
    def _block(self) -> int:
        return int(self.unit.program.unit)

    def _record(self, at: At, op: str, args: tuple[Any, ...], options: dict[str, Any]) -> Buffer:
        site, kernel = self.unit.program.sites[at.name], self.unit.program.kernel(op)
        options = {name: options[name] for name in options.keys() & kernel.options}
        step: Instruction | Apart
        given = tuple(map(_unwrapped, args))
        if op in ENCODERS and all(reads(arg) for arg in given if isinstance(arg, Packed)):
            step = _encoded(op, args, options | {"int8": True} if kernel.rounds else options)
        elif OPS[op].places("state", "carried"):
            raise UnrecordableError(f"{op} reads its block's state and has no native instruction.")
        else:
            shape, dtype = OPS[op].shape_for(given), OPS[op].output_dtype(given[0].dtype)
            step = Apart(kernel.fn, given, options, given[0].new_empty(shape, dtype=dtype))
        out = site.shaped(step.output)
        self.sites.append(Recorded(site, kernel.backend, out, len(self.steps)))
        self._add(step)
        return Buffer(out)

    def _add(self, step: Instruction | Apart) -> None:
        if isinstance(step, Instruction) and step.code in (PACKED_LINEAR, PACKED_EXPERT_LINEAR):
            if self._last_packed is not None:
                place, before = self._last_packed
                self.steps[place] = prefetching(before, step)
            self._last_packed = len(self.steps), step
        self.steps.append(step)
        self.blocks.append(self._block)


def _encoded(op: str, args: tuple[Any, ...], options: dict[str, Any]) -> Instruction:
    """An encoder copies an input whose layout it cannot read. A replay would read a stale copy."""
    instruction = ENCODERS[op](*map(_unwrapped, args), **options)
    read = {_storage(tensor) for tensor, *_ in instruction.operands if tensor is not None}
    changing = [arg.tensor for arg in args if isinstance(arg, Buffer) and not arg.constant]
    if any(_storage(tensor) not in read for tensor in changing):
        raise UnrecordableError(f"An input of {op} must be copied first, which cannot be recorded.")
    return instruction


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _unwrapped(arg: Any) -> Any:
    return arg.tensor if isinstance(arg, Buffer) else arg
