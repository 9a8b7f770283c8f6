"""A packed weight in a saved call.

The file has it twice: widened, under the argument's name, which any reader can use, and as bytes,
with a description of their format.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, cast

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name, parse_dtype
from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.packed import Format, Packed
from llmlab.kernels.formats.scaled import Fp8, Integers, Nvfp4, Table

_KINDS: dict[str, type[Format]] = {
    "blocks": Blocks,
    "fp8": Fp8,
    "nvfp4": Nvfp4,
    "integers": Integers,
    "table": Table,
}


def described(format: Format) -> dict[str, Any]:
    """As JSON."""
    given = {f.name: getattr(format, f.name) for f in fields(cast(Any, format)) if f.init}
    named = {k: dtype_name(v) if isinstance(v, torch.dtype) else v for k, v in given.items()}
    return {"kind": next(name for name, kind in _KINDS.items() if type(format) is kind), **named}


def repacked(description: Mapping[str, Any], data: Tensor, widened: Tensor) -> Packed:
    """Raises a `ValueError` unless the bytes hold exactly these values."""
    given: dict[str, Any] = {
        k: parse_dtype(v) if k.endswith("dtype") else v for k, v in description.items()
    }
    if any(type(value) is int and value < 1 for value in given.values()):
        raise ValueError(f"its weight cannot have the format {description!r:.80}")
    format, shape = _KINDS[given.pop("kind")](**given), tuple(widened.shape)
    if (data.dtype, data.shape) != (torch.uint8, (*shape[:-2], format.nbytes(*shape[-2:]))):
        raise ValueError(f"its packed weight does not have the size of {format.name}")
    packed = Packed(format, shape, data, widened.dtype)
    if not torch.allclose(packed.widened(), widened, 0, 0, equal_nan=True):
        raise ValueError("its packed weight does not have the values of the widened one")
    return packed
