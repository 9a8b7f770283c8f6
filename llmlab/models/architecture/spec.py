"""A model, described by its features."""

from dataclasses import dataclass
from typing import Literal

from llmlab.kernels.ops import Upcast


@dataclass(frozen=True)
class Rotary:
    """Pair i turns by `position / (base ** (2 * i / dims) * divisors[i])`."""

    dims: int  # how many of a head's dimensions rotate
    base: float = 10_000.0
    interleaved: bool = False
    divisors: tuple[float, ...] = ()  # one for each pair, or none
    amplitude: float = 1.0  # multiplies the cosines and sines

    # A row of more than `threshold` tokens takes other divisors, or a base that grows with it.
    threshold: int | None = None
    long_divisors: tuple[float, ...] = ()
    dynamic_factor: float | None = None


@dataclass(frozen=True)
class Alibi:
    bias_max: float = 8.0
    before_scale: bool = False  # the bias is scaled along with the scores


@dataclass(frozen=True)
class Step:
    op: Literal["scale", "softcap"]
    value: float  # the factor or the cap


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
    norm_offset: float = 0.0  # an RMS norm multiplies by this plus its weight
    norm_cast_first: bool = True  # and rounds before it does
    embed_norm: bool = False
    qk_norm: Literal["head", "projection"] | None = None  # what one norm of q or k spans
    post_norms: bool = False  # on each sublayer's output, before it joins the residual stream

    embed_scale: float | None = None
    logit_step: Step | None = None  # after the output projection

    activation: str
    gated: bool = False

    parallel: bool = False  # attention and MLP both read the block's input
    shared_norm: bool = False  # and do so through one norm
    residual_from_norm: bool = False

    learned_positions: bool = False
    rotary: Rotary | None = None
    window_rotary: Rotary | None = None  # for the blocks with a window, if theirs is another
    alibi: Alibi | None = None

    scale: float | None = None  # None is 1 / sqrt(d_head)
    scale_by_depth: bool = False
    upcast: Upcast = False
    clip_qkv: float | None = None
    softcap: float | None = None
    windows: tuple[int | None, ...] = ()  # by block, or none: the keys that a query sees

    def window_of(self, block: int) -> int | None:
        """`None` too where the window spans the whole context, so that no kernel needs it."""
        window = self.windows[block] if self.windows else None
        return None if window and self.context and window >= self.context else window

    def rotary_of(self, block: int) -> Rotary | None:
        return self.window_rotary if self.window_rotary and self.windows[block] else self.rotary

    def attention_scale(self, block: int) -> float:
        scale = self.d_head**-0.5 if self.scale is None else self.scale
        return scale / (block + 1) if self.scale_by_depth else scale
