"""A model, described by its features."""

from dataclasses import dataclass
from typing import Literal

from llmlab.kernels.ops import Upcast


@dataclass(frozen=True)
class Rotary:
    dims: int  # how many of a head's dimensions rotate
    base: float = 10_000.0
    interleaved: bool = False


@dataclass(frozen=True)
class Alibi:
    bias_max: float = 8.0
    before_scale: bool = False  # the bias is scaled along with the scores


@dataclass(frozen=True, kw_only=True)
class Spec:
    family: str
    vocab_size: int
    d_model: int
    n_blocks: int
    n_heads: int
    n_kv_heads: int
    d_head: int
    d_mlp: int
    context: int | None  # the most tokens in a run; None is no limit
    tied: bool

    norm: Literal["layer_norm", "rms_norm"] = "layer_norm"
    eps: float
    embed_norm: bool = False

    activation: str
    gated: bool = False

    parallel: bool = False  # attention and MLP both read the block's input
    shared_norm: bool = False  # and do so through one norm
    residual_from_norm: bool = False

    learned_positions: bool = False
    rotary: Rotary | None = None
    alibi: Alibi | None = None

    scale: float | None = None  # None is 1 / sqrt(d_head)
    scale_by_depth: bool = False
    upcast: Upcast = False
    clip_qkv: float | None = None

    def attention_scale(self, block: int) -> float:
        scale = self.d_head**-0.5 if self.scale is None else self.scale
        return scale / (block + 1) if self.scale_by_depth else scale
