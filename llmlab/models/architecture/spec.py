"""A model, described by its features. No field is named after a family."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from llmlab.kernels.ops.attention import Upcast
from llmlab.kernels.positions import Alibi, Rotary


@dataclass(frozen=True)
class Norm:
    op: Literal["layer_norm", "rms_norm"]
    eps: float
    offset: float = 0.0  # an RMS norm multiplies by this plus its weight
    cast_first: bool = True  # and rounds to the unit's dtype before it does


@dataclass(frozen=True, kw_only=True)
class Attention:
    n_heads: int
    n_kv_heads: int
    d_head: int
    scale: float  # of the scores
    window: int | None = None  # the keys that a query sees, its own included
    rotary: Rotary | None = None
    alibi: Alibi | None = None
    qk_norm: Literal["head", "projection"] | None = None  # what one norm of q or k spans
    clip_qkv: float | None = None
    softcap: float | None = None
    upcast: Upcast = False


@dataclass(frozen=True, kw_only=True)
class Mlp:
    width: int
    activation: str
    gated: bool = False


@dataclass(frozen=True, kw_only=True)
class Block:
    """Two sublayers: a mixer, which looks at earlier tokens, and a feed-forward part."""

    mixer: Attention
    feed_forward: Mlp
    pre_norms: bool = True  # on each sublayer's input
    post_norms: bool = False  # on each sublayer's output, before it joins the residual stream
    update_scale: float | None = None  # on each sublayer's output too, after any norm
    parallel: bool = False  # both sublayers read the block's input
    shared_norm: bool = False  # and do so through one norm
    residual_from_norm: bool = False  # the stream goes on from a norm's output, not its input


@dataclass(frozen=True, kw_only=True)
class Spec:
    family: str
    vocab_size: int
    d_model: int
    context: int | None  # the most tokens in a run; None is no limit
    tied: bool  # the head's matrix is the embedding's
    norm: Norm

    embed_scale: float | None = None
    embed_scale_rounded: bool = False  # to the dtype, before it is used
    learned_positions: bool = False
    embed_norm: bool = False

    blocks: tuple[Block, ...]

    logit_scale: float | None = None
    logit_softcap: float | None = None

    # The config.json that it was made from, so that a verdict can name a key.
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def n_blocks(self) -> int:
        return len(self.blocks)

    @property
    def rotaries(self) -> set[Rotary]:
        return {block.mixer.rotary for block in self.blocks if block.mixer.rotary}

    # A family is written as changes to another. In these, a list has a value for each block.

    def with_blocks(self, **changes: Any) -> "Spec":
        blocks = (replace(block, **_of(i, changes)) for i, block in enumerate(self.blocks))
        return replace(self, blocks=tuple(blocks))

    def with_mixers(self, **changes: Any) -> "Spec":
        mixers = [replace(block.mixer, **_of(i, changes)) for i, block in enumerate(self.blocks)]
        return self.with_blocks(mixer=mixers)


def _of(block: int, changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v[block] if isinstance(v, list) else v for name, v in changes.items()}
