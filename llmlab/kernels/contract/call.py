"""A call of an op as plain data, and the checks that its result must pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from llmlab.kernels.contract.plain import not_plain
from llmlab.kernels.formats.packed import Packed


@dataclass(frozen=True)
class OpCall:
    op: str
    args: tuple[Any, ...]
    options: Mapping[str, Any]
    dtype: torch.dtype  # the unit's, which sets how coarsely a correct kernel may round
    # The result in question. "z" is any op's output. Attention also has "qk", "scores" and
    # "pattern", and a recurrent op has "state".
    result: str = "z"
    reported: Mapping[str, Tensor] = field(default_factory=dict)  # attention's results before it

    def mapped(self, fn: Callable[[Tensor], Tensor]) -> "OpCall":
        """With `fn` applied to each tensor. Of a packed weight it gets the bytes."""

        def each(value: Any) -> Any:
            if isinstance(value, Packed):
                return replace(value, data=fn(value.data))
            return fn(value) if isinstance(value, Tensor) else value

        return replace(
            self,
            args=tuple(map(each, self.args)),
            options={name: each(value) for name, value in self.options.items()},
            reported={name: fn(value) for name, value in self.reported.items()},
        )

    def whole(self) -> "OpCall":
        """The kernel's call, without attention's inner results."""
        return replace(self, result="z", reported={})


def mismatch(
    out: object, shape: tuple[int, ...], dtype: torch.dtype | None, device: torch.device
) -> str | None:
    """How a kernel's result is not what was expected, if it is not."""
    if not isinstance(out, Tensor):
        return f"{type(out).__name__}, not a tensor"
    if what := not_plain(out):
        return f"{what}, not a plain tensor on {device}"
    if out.shape != shape:
        return f"the shape {list(out.shape)}, not {list(shape)}"
    if dtype is not None and out.dtype != dtype:
        return f"the dtype {out.dtype}, not {dtype}"
    if out.device != device:
        return f"a tensor on the device {out.device}, not {device}"
    return None


def same_bits(a: Tensor, b: Tensor) -> bool:
    bits = {1: torch.uint8, 2: torch.int16}.get(a.itemsize, torch.int32)
    return torch.equal(a.view(bits), b.view(bits))
