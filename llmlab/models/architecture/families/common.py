"""Config options that several families spell alike."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from llmlab.models.architecture.config import MOST_BLOCKS, Config
from llmlab.models.architecture.spec import Attention, Block, Spec

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
OTHER_TOOLS = (
    "llmlab.diff(module, reference, inputs) finds where two versions of it differ, and "
    "llmlab.watch finds a NaN"
)
NOT_CAUSAL = (
    "lets tokens see later ones, and llmlab runs only causal decoders. Load this model yourself: "
    + OTHER_TOOLS
)
MOST_CHANNELS = 2**24  # in a vocabulary, the residual stream or an MLP
MOST_HEADS = WIDEST_HEAD = 2**14
_MOST_TAPS = 2**8


class Sizes(NamedTuple):
    """What every family's config says, and a spec to start from."""

    family: str
    vocab_size: int
    n_blocks: int
    d_model: int
    n_heads: int
    d_head: int

    def attention(self, **features: Any) -> Attention:
        """By default each head has its own keys and values, and the usual scale."""
        plain = {"n_kv_heads": self.n_heads, "scale": self.d_head**-0.5}
        return Attention(n_heads=self.n_heads, d_head=self.d_head, **plain | features)

    def spec(self, block: Block, **features: Any) -> Spec:
        """A model whose blocks are all alike."""
        return Spec(
            family=self.family,
            vocab_size=self.vocab_size,
            d_model=self.d_model,
            blocks=(block,) * self.n_blocks,
            **features,
        )


def check_is_causal_decoder(config: Config) -> None:
    """Refuses the options that no family implements."""
    config.only("add_cross_attention", False)
    if config.values.get("is_causal") is False:
        raise config.error("is_causal", NOT_CAUSAL)


def small(config: Config, *keys: str, **options: Any) -> int:
    """A count of heads or of groups, or the size of a head."""
    return config.size(*keys, most=WIDEST_HEAD, **options)


def taps(config: Config, key: str, *, default: int) -> int:
    """The width of a convolution."""
    return config.size(key, default=default, least=2, most=_MOST_TAPS)


def block_numbers(config: Config, key: str) -> frozenset[int] | None:
    listed = config.values.get(key)
    if listed is None:
        return None
    if type(listed) is not list or any(type(each) is not int for each in listed):
        raise config.error(key, "must be a list of blocks' numbers")
    return frozenset(listed)


def sizes(config: Config) -> Sizes:
    """Under any of their spellings."""
    d_model = config.size("hidden_size", "n_embd", "n_embed", "d_model", most=MOST_CHANNELS)
    n_heads = config.size("num_attention_heads", "n_head", "n_heads", most=MOST_HEADS)
    if config.values.get("head_dim") is None:
        d_head = config.quotient(
            d_model, n_heads, "the attention heads must divide the hidden size"
        )
        config = config.overriding(head_dim=d_head)
    return Sizes(
        family=config.values["model_type"],
        vocab_size=config.size("vocab_size", most=MOST_CHANNELS),
        n_blocks=config.size("num_hidden_layers", "n_layer", "n_layers", most=MOST_BLOCKS),
        d_model=d_model,
        n_heads=n_heads,
        d_head=config.size("head_dim", most=WIDEST_HEAD),
    )


def layer_types(
    config: Config, n_blocks: int, known: Collection[str], key: str = "layer_types"
) -> list[str] | None:
    """The kind of each block, if the config lists them."""
    types = config.values.get(key)
    if types is None:
        return None
    if type(types) is not list or len(types) != n_blocks:
        raise config.error(key, f"must have an entry for each of the {n_blocks} blocks")
    if not all(isinstance(kind, str) and kind in known for kind in types):
        raise config.error(key, f"is not implemented. llmlab has: {', '.join(known)}")
    return types


def windows(
    config: Config,
    n_blocks: int,
    slides: Callable[[int], bool] = lambda block: True,
    *,
    has_switch: bool = False,
) -> list[int | None]:
    """Each block's window. `slides` says which blocks have one, unless `layer_types` does.

    A family that `has_switch` has no windows unless `use_sliding_window` is true.
    """
    switched_off = has_switch and not config.flag("use_sliding_window", default=False)
    window = None if switched_off else config.size("sliding_window", default=0) or None
    types = layer_types(config, n_blocks, (FULL, SLIDING))
    if types is None:
        return [window if slides(block) else None for block in range(n_blocks)]
    if SLIDING in types and switched_off:
        raise config.error(
            "layer_types",
            "needs a sliding_window, but use_sliding_window is off. Set use_sliding_window to "
            f"true, or make every layer {FULL}",
        )
    if SLIDING in types and window is None:
        raise config.error("layer_types", "needs a sliding_window, and none is in use. Set one")
    return [window if kind == SLIDING else None for kind in types]
