"""The signature of each op. `eager` defines what it computes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from llmlab.errors import unknown

# Which inner results of attention stay in float32: neither, both, or the one named.
Upcast = bool | Literal["qk", "scores"]


class Tap(Protocol):
    """How an unfused attention kernel shows its inner results."""

    def __call__(self, stage: str, value: Tensor) -> Tensor:
        """Report `"qk"`, `"scores"` or `"pattern"`. Go on with the tensor that comes back."""

    def softmax(self, scores: Tensor) -> Tensor:
        """Run the block's chosen softmax kernel, and report the result as `"pattern"`."""


@dataclass(frozen=True)
class Op:
    arguments: tuple[str, ...]
    options: Mapping[str, Any] = field(default_factory=dict)  # each with its default
    activations: int = 1  # how many of the leading arguments are activations

    @property
    def defaults(self) -> dict[str, Any]:
        """The options that are values, which is all but `tap`."""
        return {name: value for name, value in self.options.items() if name != "tap"}


KERNEL_OPS: Mapping[str, Op] = {
    "linear": Op(("x", "weight", "bias")),
    "rms_norm": Op(("x", "weight", "eps"), {"offset": 0.0, "cast_first": True}),
    "layer_norm": Op(("x", "weight", "bias", "eps")),
    "rope": Op(("x", "cos", "sin"), {"interleaved": False}),
    "attention": Op(
        ("q", "k", "v"),
        {
            "scale": None,
            "padding": None,
            "window": None,
            "slopes": None,
            "softcap": None,
            "upcast": False,
            "tap": None,
        },
        activations=3,
    ),
    "softmax": Op(("x",)),
    "activation": Op(("x", "gate"), {"kind": "silu"}, activations=2),
    "add": Op(("a", "b"), activations=2),
    "copy": Op(("src", "dst")),
}


def check_op(op: object) -> str:
    if not isinstance(op, str) or op not in KERNEL_OPS:
        raise unknown("op", op, KERNEL_OPS)
    return op


def output_shape(op: str, args: Sequence[Any]) -> tuple[int, ...]:
    if op == "linear":
        return (*args[0].shape[:-1], args[1].shape[0])
    return tuple(args[0].shape)


def mismatch(
    out: object, shape: tuple[int, ...], dtype: torch.dtype | None, device: torch.device
) -> str | None:
    """How a kernel's result is not what was expected, if it is not."""
    if not isinstance(out, Tensor):
        return f"{type(out).__name__}, not a tensor"
    if out.shape != shape:
        return f"the shape {list(out.shape)}, not {list(shape)}"
    if dtype is not None and out.dtype != dtype:
        return f"the dtype {out.dtype}, not {dtype}"
    if out.device != device:
        return f"a tensor on the device {out.device}, not {device}"
    return None


def same_bits(a: Tensor, b: Tensor) -> bool:
    bits = torch.int16 if a.itemsize == 2 else torch.int32
    return torch.equal(a.view(bits), b.view(bits))
