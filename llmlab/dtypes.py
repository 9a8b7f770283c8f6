"""The dtypes that a model can run in, and their names."""

import re

import torch

from llmlab.errors import unknown

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ALIASES = {
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "bfloat": "bfloat16",
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def parse_dtype(dtype: object) -> torch.dtype:
    """A dtype from a `torch.dtype` or a name as people type it: `"float16"`, `"FP16"`, `"half"`."""
    name = re.sub(r"[\s_-]", "", str(dtype)).lower().removeprefix("torch.")
    found = DTYPES.get(_ALIASES.get(name, name))
    if found is None:
        raise unknown("dtype", dtype, DTYPES)
    return found


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which arithmetic on `dtype` accumulates."""
    return torch.promote_types(dtype, torch.float32)


def is_auto(choice: object) -> bool:
    """Whether a dtype or a placement is `"auto"`, in any case."""
    return isinstance(choice, str) and choice.strip().lower() == "auto"
