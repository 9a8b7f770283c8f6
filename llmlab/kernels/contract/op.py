"""Everything that llmlab needs to know about one op."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import at_least_float32
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, Noise
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading
from llmlab.kernels.contract.rounding import Intermediate, Precision, Truth
from llmlab.kernels.formats.packed import Packed

Role = Literal[
    "activation",  # computed by an earlier op: [batch, tokens, n] or [batch, heads, tokens, n]
    "state",  # like an activation, but for every token so far, as the KV cache has them
    "table",  # a row for each token that does not depend on earlier ops, such as rotary cosines
    "weight",  # a parameter of the model
    "number",  # a constant from the config
    "size",  # a whole number from the config that the output's shape depends on
    "output",  # a tensor that the op fills
    "carried",  # a recurrent op's state before these tokens: [batch, heads, n, m] in float32
    "next",  # a tensor like that, which the op fills with the state after them
]
Shape = tuple[int, ...]
WIDE = 4  # bytes in a float32, which is what kernels' temporaries are


class Extent(NamedTuple):
    """The size of one call over whole prompts, for working out its memory."""

    shapes: Sequence[Shape]  # of the arguments; see `Op.shape_of`
    itemsize: int
    options: Mapping[str, Any]
    fused: bool  # attention does not show its inner results

    @property
    def cells(self) -> int:
        """The elements of the first argument."""
        return torch.Size(self.shapes[0]).numel()


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """Kernel calls, replays, judging, the conformance check and the planner all work from this."""

    name: str
    arguments: Mapping[str, Role]
    options: Mapping[str, Any] = field(default_factory=dict)  # each with its default
    swappable: bool = True  # users may choose its kernel; otherwise `definition` always runs
    must_name: tuple[str, ...] = ()  # options that a kernel does not claim by taking `**options`
    packable: bool = False  # its argument `weight` may be `Packed`
    wide: bool = False  # its output is float32, whatever the unit's dtype
    wide_arguments: tuple[str, ...] = ()  # and so are these

    # What it computes.
    definition: Callable[..., Tensor]  # plain PyTorch, which is also the `eager` backend
    output_shape: Callable[[Sequence[Shape]], Shape] = lambda shapes: shapes[0]
    state_shape: Callable[[Sequence[Shape]], Shape] | None = None  # of a recurrent op
    elementwise: bool = False  # each cell of the output depends on that cell of the inputs alone
    # The options that make no difference to a call in this dtype, whose rows have this width.
    moot: Callable[[Mapping[str, Any], torch.dtype, int], Iterable[str]] = lambda *_: ()
    scratch: Callable[[Extent], int] = lambda extent: 0  # bytes of temporaries, at most

    # How a call is judged. The slice picks some of the call's tokens.
    rule: Callable[[OpCall, slice, Precision], Truth]
    intermediates: Callable[[OpCall, slice], Iterable[Intermediate]] = lambda *_: ()
    partly: Callable[[OpCall, slice], Tensor] | None = None  # for `plain`, if slicing will not do

    # The conformance check. `example` makes the arguments after the first, and may set options.
    cases: tuple[Case, ...] = ()
    timed_cases: tuple[Case, ...] = ()  # at a 7B model's sizes, for benchmarks
    example: Callable[[Case, Noise, dict[str, Any]], list[Any]] = lambda *_: []
    # The largest error allowed in a row, as a share of the row's largest true magnitude, in
    # float32, float16 and bfloat16. One rounding is 6e-8, 4.9e-4 and 3.9e-3 in those.
    tolerances: tuple[float, float, float] = (0.0, 0.0, 0.0)
    # What a kernel must give where an input is not finite: the very same value, any non-finite
    # value in the same cell, or that and anything at all in the rest of the row, or of the head.
    non_finite: Literal["same", "cell", "row", "head"] = "cell"

    # For `verify`: how to make its tables for a run, and how code is known to get it wrong.
    tables: Callable[[BoundOp], Sequence[Tensor]] = lambda op: ()
    misreadings: Callable[[BoundOp, Clues], Iterable[Misreading]] = lambda *_: ()

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The options that are values, which is all but `tap`."""
        return {name: value for name, value in self.options.items() if name != "tap"}

    @cached_property
    def output_index(self) -> int | None:
        """The place of the argument that it fills, if it has one."""
        return next(iter(self.places("output")), None)

    @cached_property
    def filled(self) -> list[int]:
        """The places of all the arguments that it writes to."""
        return self.places("output", "next")

    def places(self, *roles: Role) -> list[int]:
        """The positions of the arguments that have one of these roles."""
        return [index for index, role in enumerate(self.arguments.values()) if role in roles]

    def shape_of(self, argument: str, value: object) -> Shape:
        """A tensor's shape. A "size" has `(value,)`, and anything else has `()`."""
        if isinstance(value, Tensor | Packed):
            return value.shape
        return (value,) if self.arguments[argument] == "size" and isinstance(value, int) else ()

    def shape_for(self, args: Sequence[Any]) -> Shape:
        return self.output_shape(list(map(self.shape_of, self.arguments, args)))

    def output_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return at_least_float32(dtype) if self.wide else dtype

    def argument_dtype(self, argument: str, dtype: torch.dtype) -> torch.dtype:
        wide = argument in self.wide_arguments or self.arguments[argument] in ("carried", "next")
        return at_least_float32(dtype) if wide else dtype

    def row(self, call: OpCall, row: int) -> OpCall:
        """The call for one row of the batch."""
        weights, options = self.places("weight"), dict(call.options)
        args = (
            arg[row, None] if isinstance(arg, Tensor) and index not in weights else arg
            for index, arg in enumerate(call.args)
        )
        if options.get("padding") is not None:
            options["padding"] = options["padding"][row, None]
        reported = {name: value[row, None] for name, value in call.reported.items()}
        return replace(call, args=tuple(args), options=options, reported=reported)

    def needs(self, options: Mapping[str, Any], dtype: torch.dtype, width: int) -> list[str]:
        """The options without which a kernel would compute something else."""
        moot = set(self.moot(options, dtype, width))
        return [
            name
            for name, value in options.items()
            if name not in moot and (isinstance(value, Tensor) or value != self.options[name])
        ]

    def plain(self, call: OpCall, tokens: slice = slice(None)) -> Tensor:
        """What the definition gives for some of a call's tokens, in the call's own dtypes."""
        if self.partly is not None:
            return self.partly(call, tokens)
        args = list(call.args)
        for index in self.places("activation", "table"):
            if args[index] is not None:
                args[index] = args[index][..., tokens, :]
        if self.output_index is not None:
            args[self.output_index] = torch.empty_like(args[0], dtype=call.dtype)
        return self.definition(*args, **call.options)
