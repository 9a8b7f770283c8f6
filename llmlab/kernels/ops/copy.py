"""The transfer of the residual stream to another device or dtype."""

from collections.abc import Iterator
from math import nan

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES
from llmlab.kernels.contract.cases import (
    Case,
    by_row,
    minus_infinity,
    timed_rows,
)
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import exact_but_for_a_cast


def copy(src: Tensor, dst: Tensor) -> Tensor:
    return dst.copy_(src)


def _cases() -> Iterator[Case]:
    yield from by_row("copy")
    yield minus_infinity("copy")
    for name, dtype in DTYPES.items():
        yield Case("copy", f"from {name}", (2, 3, 64), source=dtype, quick=True)
        yield Case("copy", f"from {name}, columns view", (2, 3, 33), layout="columns", source=dtype)
        yield Case("copy", f"from {name}, subnormal", (2, 3, 64), source=dtype, spread=1e-6)
        yield Case("copy", f"from {name}, NaN", (1, 2, 8), source=dtype, plant=(0, (0, 1, 3), nan))


OP = Op(
    name="copy",
    arguments={"src": "activation", "dst": "output"},
    definition=copy,
    elementwise=True,
    rule=exact_but_for_a_cast,
    cases=tuple(_cases()),
    timed_cases=(timed_rows("copy"),),
    example=lambda case, noise, options: [torch.full(case.shape, 7.0)],
    non_finite="same",
)
