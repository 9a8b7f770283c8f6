"""Rotary positions, which a GGUF file has partly in its metadata and partly as tensors."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmlab.errors import CheckpointError
from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.config import Config
from llmlab.models.checkpoint.formats.tensor_file import TensorFile

_DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, as a divisor for each frequency
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
TENSORS = (_DIVISORS, _SHORT, _LONG)
_STILL = 1e30  # a divisor that stands for a pair that does not rotate

_KINDS = {kind: kind for kind in ("none", "linear", "yarn", "longrope")}


def options(
    stated: Config, tensors: Mapping[str, TensorFile], d_head: int, context: int
) -> dict[str, Any]:
    """The rotary options, under the keys that `config.json` uses."""
    dims = stated.size("rope.dimension_count", default=d_head, most=d_head)
    kind = stated.choice("rope.scaling.type", _KINDS, default="linear")
    factor = stated.number("rope.scaling.factor", "rope.scale_linear", default=0) or 1.0
    trained = stated.size("rope.scaling.original_context_length", default=context, least=0)
    trained = trained or context
    scaling: dict[str, Any] | None = None
    if kind == "longrope" or _SHORT in tensors or _LONG in tensors:
        if not (_SHORT in tensors and _LONG in tensors) or _DIVISORS in tensors:
            raise stated.error(
                "rope.scaling.type",
                f"comes without both {_SHORT} and {_LONG}, or with {_DIVISORS} too, so the "
                "rotary scaling is unknown. Load the original checkpoint",
            )
        scaling = {
            "rope_type": "longrope",
            "short_factor": _divisors(tensors[_SHORT], _SHORT, dims),
            "long_factor": _divisors(tensors[_LONG], _LONG, dims),
            "attention_factor": 1.0,  # `adjusted` applies the file's own factor
        }
    elif kind == "yarn":
        scaling = {
            "rope_type": "yarn",
            "factor": factor,
            "beta_fast": stated.number("rope.scaling.yarn_beta_fast", default=0),
            "beta_slow": stated.number("rope.scaling.yarn_beta_slow", default=0),
            "truncate": stated.flag("rope.scaling.yarn_truncate", default=True),
        }
    elif kind == "linear" and factor != 1:
        scaling = {"rope_type": "linear", "factor": factor}
    return {
        "max_position_embeddings": context,
        "original_max_position_embeddings": trained,
        "rope_theta": stated.positive("rope.freq_base", default=10_000),
        # The 0.5 keeps `int(factor * d_head)` from rounding down to `dims - 1`.
        "partial_rotary_factor": 1 if dims == d_head else (dims + 0.5) / d_head,
        "rope_scaling": scaling,
    }


def adjusted(rotary: Rotary, stated: Config, tensors: Mapping[str, TensorFile]) -> Rotary:
    """Add what `config.json` has no key for: the frequency divisors and the attention factor."""
    divisors = rotary.divisors
    if _DIVISORS in tensors:
        own = _divisors(tensors[_DIVISORS], _DIVISORS, rotary.dims)
        divisors = tuple(a * b for a, b in zip(own, divisors or [1.0] * len(own), strict=True))
    amplitude = rotary.amplitude * stated.positive("rope.scaling.attn_factor", default=1)
    return replace(rotary, divisors=divisors, amplitude=amplitude)


def _divisors(file: TensorFile, name: str, dims: int) -> list[float]:
    if file.entries[name].shape == (dims // 2,):
        values = file.read(name).float()
        if (values.isfinite() & (values > 0)).all():
            return [math.inf if each >= _STILL else each for each in values.tolist()]
    raise CheckpointError(
        f"{file.path}: {name} must hold {dims // 2} numbers above zero, one for each pair that "
        "rotates. Download or convert it again."
    )
