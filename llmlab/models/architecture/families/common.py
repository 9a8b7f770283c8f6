"""Config options that several families spell alike."""

from collections.abc import Callable
from typing import Any

from llmlab.models.architecture.config import MOST_BLOCKS, Config

FULL, SLIDING = "full_attention", "sliding_attention"
NOT_CAUSAL = (
    "lets tokens see later ones, and llmlab runs only causal decoders. Load this model yourself: "
    "llmlab.diff(module, reference, inputs) finds where two versions of it differ, and "
    "llmlab.watch finds a NaN"
)
MOST_CHANNELS = 2**24  # in a vocabulary, the residual stream or an MLP
_MOST_HEADS = _WIDEST_HEAD = 2**14


def sizes(config: Config) -> dict[str, Any]:
    """The `Spec` fields that every family has, under any of their spellings."""
    d_model = config.size("hidden_size", "n_embd", "n_embed", "d_model", most=MOST_CHANNELS)
    n_heads = config.size("num_attention_heads", "n_head", "n_heads", most=_MOST_HEADS)
    if config.values.get("head_dim") is None:
        d_head = config.quotient(
            d_model, n_heads, "the attention heads must divide the hidden size"
        )
        config = config.overriding(head_dim=d_head)
    return {
        "family": config.values["model_type"],
        "vocab_size": config.size("vocab_size", most=MOST_CHANNELS),
        "n_blocks": config.size("num_hidden_layers", "n_layer", "n_layers", most=MOST_BLOCKS),
        "d_model": d_model,
        "n_heads": n_heads,
        "d_head": config.size("head_dim", most=_WIDEST_HEAD),
    }


def windows(
    config: Config, n_blocks: int, slides: Callable[[int], bool] = lambda block: True
) -> tuple[int | None, ...]:
    """Each block's window. `slides` says which blocks have one, unless `layer_types` does."""
    window = config.size("sliding_window", default=0) or None
    types = config.values.get("layer_types")
    if types is None:
        return tuple(window if slides(block) else None for block in range(n_blocks))
    if type(types) is not list or len(types) != n_blocks:
        raise config.error("layer_types", f"must have an entry for each of the {n_blocks} blocks")
    if not all(kind in (FULL, SLIDING) for kind in types):
        raise config.error("layer_types", f"is not implemented. llmlab has: {FULL}, {SLIDING}")
    if SLIDING in types and window is None:
        raise config.error("layer_types", "needs a sliding_window, and none is in use. Set one")
    return tuple(window if kind == SLIDING else None for kind in types)
