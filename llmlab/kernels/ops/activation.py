"""The MLP's activation function, times the up projection if the MLP is gated."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import nan

from torch import Tensor
from torch.nn import functional

from llmlab.errors import unknown
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.cases import Case, by_row, nan_in_second_argument
from llmlab.kernels.contract.misreading import BoundOp, Clues, Misreading, fixed
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import U32, Precision, Truth

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def activation(x: Tensor, gate: Tensor | None, *, kind: str = "silu") -> Tensor:
    if kind not in ACTIVATIONS:
        raise unknown("activation", kind, ACTIVATIONS)
    out = ACTIVATIONS[kind](x)
    return out if gate is None else out * gate


def _rule(call: OpCall, tokens: slice, p: Precision) -> Truth:
    x, gate = (None if arg is None else arg[..., tokens, :].double() for arg in call.args)
    assert x is not None
    value = activation(x, gate, **call.options)
    # GELU's 1 + erf cancels for a negative x, so its error follows x and not the result.
    cancels = p.u if call.options["kind"].startswith("gelu") else 0.0
    inner = (cancels + 4 * U32) * x.abs() + p.tiny
    return Truth(value, p.chain * value.abs() + (inner if gate is None else inner * gate.abs()))


def _cases() -> Iterator[Case]:
    op = "activation"
    yield from by_row(op)
    yield nan_in_second_argument(op, (1, 0, 7))
    yield Case(op, "no gate", (2, 3, 40), optional=False)
    for kind in ("gelu", "gelu_tanh", "relu"):
        options = {"kind": kind}
        yield Case(op, kind, (2, 3, 40), options, spread=2, optional=False, quick=True)
        yield Case(op, f"{kind}, gated", (2, 3, 33), options, spread=2)
        yield Case(op, f"{kind}, large values", (2, 3, 40), options, spread=1000)
        yield Case(op, f"{kind}, NaN", (2, 3, 40), options, plant=(0, (1, 1, 2), nan))


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    quick = replace(
        op.with_options(kind="silu"),
        before=lambda xs: [1.702 * xs[0], *xs[1:]],
        after=lambda out: out / 1.702,
    )
    squared = replace(
        op.with_options(kind="relu"),
        before=lambda xs: [xs[0], xs[0] * xs[1] if xs[1:] else xs[0]],
    )
    others = {kind: op.with_options(kind=kind) for kind in ACTIVATIONS}
    for kind, changed in (others | {"quick_gelu": quick, "relu²": squared}).items():
        if kind != op.options["kind"]:
            words = f"it matches the activation {kind}, and the config says {op.options['kind']}"
            yield fixed("activation", words, changed)
    if op.n_inputs == 2:
        words = "it matches the activation of the up projection, and not of the gate"
        yield fixed("gate_up_swapped", words, replace(op, before=lambda xs: xs[::-1]))


OP = Op(
    name="activation",
    arguments={"x": "activation", "gate": "activation"},
    options={"kind": "silu"},
    definition=activation,
    elementwise=True,
    scratch=lambda extent: extent.itemsize * extent.cells,
    rule=_rule,
    cases=tuple(_cases()),
    timed_cases=(Case("activation", "gated, 4096 × 11008", (1, 4096, 11008)),),
    example=lambda case, noise, options: [noise(*case.shape) if case.optional else None],
    tolerances=(1e-5, 2e-3, 1.6e-2),
    misreadings=_misreadings,
)
