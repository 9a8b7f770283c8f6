"""A model, described by its features. No field is named after a family."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from llmlab.kernels.ops.attention import Upcast
from llmlab.kernels.ops.top_k import Score
from llmlab.kernels.positions import Alibi, Rotary
from llmlab.placement.units import Unit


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
    clip_last: bool = False  # q and k are clipped after their norm, and not before it
    softcap: float | None = None
    upcast: Upcast = False
    query_rotary: Rotary | None = None  # if it differs from that of the keys
    v_norm: bool = False  # each head of the values gets a norm without a weight
    keys_as_values: bool = False  # the values start from the keys' projection
    sinks: bool = False  # a learned logit for each head takes a share of the softmax
    gate: bool = False  # the result is multiplied by the sigmoid of a fourth projection
    # The name under which its keys and values go to later blocks, or come from an earlier one.
    lends: str | None = None
    borrows: str | None = None


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """All heads make their keys and values from one small latent, and only that is cached."""

    n_heads: int
    q_rank: int | None  # of a bottleneck on the way to the queries
    kv_rank: int  # the latent's width
    d_plain: int  # the part of a query or key that is not rotated
    d_value: int
    rotary: Rotary  # its `dims` is the rest, for which all heads share one key
    scale: float
    norm: Norm  # of the latent and the bottleneck


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    n_key_heads: int
    n_heads: int  # of the values, and of the state
    d_key: int
    d_value: int
    taps: int  # of the convolution
    norm: Norm  # of each head's output


@dataclass(frozen=True, kw_only=True)
class Mamba:
    """Mamba-2."""

    n_heads: int
    d_head: int
    n_groups: int  # of heads that share their B and C
    d_state: int
    taps: int  # of the convolution
    norm_groups: int  # parts of the output that are normalised apart
    least_step: float = 0.0
    most_step: float | None = None


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    taps: int


Mixer = Attention | LatentAttention | DeltaRule | Mamba | ShortConv


@dataclass(frozen=True, kw_only=True)
class Mlp:
    width: int
    activation: str
    gated: bool = False
    squared: bool = False  # the activation's output is multiplied by itself
    clamped: tuple[float, float] | None = None  # `alpha` and `limit` of the op `clamped_swiglu`


@dataclass(frozen=True, kw_only=True)
class Router:
    """Chooses `k` experts for each token, and weighs them. The ops `top_k` and `router` say how."""

    n_experts: int
    k: int
    score: Score = "softmax"
    wide: bool = False  # its matrix and its logits are float32
    selection_bias: bool = False  # added to the scores for the choice, and not for the weights
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1
    renormalise: bool = False
    eps: float = 0.0
    scale: float = 1.0
    expert_scales: bool = False  # a learned factor for each expert


@dataclass(frozen=True, kw_only=True)
class Experts:
    router: Router
    expert: Mlp
    latent: int | None = None  # the experts work at this width, between two shared projections
    shared: Mlp | None = None  # runs for every token, and is added
    shared_gate: bool = False  # after it is multiplied by the sigmoid of a one-row projection
    # The router and the experts each read the residual stream through a norm of their own, and
    # the experts' and the shared output each get one more before they are added.
    own_norms: bool = False


@dataclass(frozen=True)
class LayerInputs:
    """A second embedding, which has a slice of this width for each block."""

    n_blocks: int
    width: int
    vocab_size: int
    activation: str  # of the gate that a block multiplies its slice by


# Values that travel from unit to unit after the channels of the residual stream: names and widths.
Riders = tuple[tuple[str, int], ...]
LAYER_INPUTS = "inputs"  # the rider that holds the slices for the blocks still to come


@dataclass(frozen=True, kw_only=True)
class Block:
    """Up to two sublayers: a mixer, which looks at earlier tokens, and a feed-forward part."""

    mixer: Mixer | None
    feed_forward: Mlp | Experts | None
    pre_norms: bool = True  # on each sublayer's input
    post_norms: bool = False  # on each sublayer's output, before it joins the residual stream
    update_scale: float | None = None  # on each sublayer's output too, after any norm
    parallel: bool = False  # both sublayers read the block's input
    shared_norm: bool = False  # and do so through one norm
    residual_from_norm: bool = False  # the stream goes on from a norm's output, not its input
    output_gain: bool = False  # the whole stream is then multiplied by a learned number
    riders_in: Riders = ()
    riders_out: Riders = ()

    @property
    def attention(self) -> Attention | None:
        """Its mixer, if that is ordinary attention."""
        return self.mixer if isinstance(self.mixer, Attention) else None

    @property
    def experts(self) -> Experts | None:
        return self.feed_forward if isinstance(self.feed_forward, Experts) else None


@dataclass(frozen=True, kw_only=True)
class Spec:
    family: str
    vocab_size: int
    d_model: int
    context: int | None  # the most tokens in a run; None is no limit
    context_reason: str = ""  # why llmlab stops there, if the model itself could go on
    tied: bool  # the head's matrix is the embedding's
    norm: Norm

    embed_scale: float | None = None
    embed_scale_rounded: bool = False  # to the dtype, before it is used
    learned_positions: bool = False
    embed_norm: bool = False
    layer_inputs: LayerInputs | None = None

    blocks: tuple[Block, ...]

    logit_scale: float | None = None
    logit_softcap: float | None = None

    # The config.json that it was made from, so that a verdict can name a key.
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    # Of a loaded model: the formats that its checkpoint has each unit's matrices packed in.
    stored_formats: Mapping[Unit, set[str]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def n_blocks(self) -> int:
        return len(self.blocks)

    @property
    def rotaries(self) -> set[Rotary]:
        mixers = [block.mixer for block in self.blocks]
        found = {each.rotary for each in mixers if isinstance(each, Attention | LatentAttention)}
        found |= {each.query_rotary for each in self.attentions}
        return {rotary for rotary in found if rotary}

    @property
    def attentions(self) -> list[Attention]:
        """The mixers that are ordinary attention."""
        return [block.attention for block in self.blocks if block.attention]

    def width_into(self, unit: Unit) -> int:
        """The channels that a unit gets from the one before."""
        riders = self.blocks[unit].riders_in if isinstance(unit, int) else ()
        return self.d_model + sum(width for _, width in riders)

    # A family is written as changes to another. In these, a list has a value for each block.

    def with_blocks(self, **changes: Any) -> "Spec":
        blocks = (replace(block, **_of(i, changes)) for i, block in enumerate(self.blocks))
        return replace(self, blocks=tuple(blocks))

    def with_mixers(self, **changes: Any) -> "Spec":
        """Changes the blocks that have ordinary attention."""
        mixers = [
            replace(block.attention, **_of(i, changes)) if block.attention else block.mixer
            for i, block in enumerate(self.blocks)
        ]
        return self.with_blocks(mixer=mixers)


def _of(block: int, changes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: v[block] if isinstance(v, list) else v for name, v in changes.items()}
