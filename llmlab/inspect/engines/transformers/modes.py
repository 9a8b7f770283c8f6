"""Sites inside a router or a recurrent mixer, which transformers computes in functions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Report = Callable[[str, Tensor], None]


class RouterMode(TorchFunctionMode):
    """Reports a router's logits. What its module returns under that name may be their softmax."""

    def __init__(self, name: str, has_bias: bool, report: Report) -> None:
        super().__init__()
        self._name, self._has_bias, self._report = name, has_bias, report

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        out = func(*args, **(kwargs or {}))
        if func is functional.linear and not torch.compiler.is_compiling():
            bias = args[2] if args[2:] else (kwargs or {}).get("bias")
            if (bias is not None) == self._has_bias:  # or it may be added afterwards
                self._report(self._name, out)
        return out


class ConvMode(TorchFunctionMode):
    """Reports a convolution's output where the mixer splits it into the scan's inputs.

    `widths` has those sites, in order. A NaN in one of them is still at its own token.
    """

    def __init__(self, widths: Mapping[str, int], report: Report) -> None:
        super().__init__()
        self._widths, self._report = widths, report
        self._has_convolved = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        out = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return out
        if func is functional.conv1d:
            self._has_convolved = True
        is_split = self._has_convolved and func in (torch.split, Tensor.split)
        if is_split and [x.shape[-1] for x in out] == list(self._widths.values()):
            for name, x in zip(self._widths, out, strict=True):
                self._report(name, x)
        return out
