"""Config options that several families spell alike."""

from typing import Any

from llmlab.models.config import MOST_BLOCKS, Config
from llmlab.models.spec import Rotary


def sizes(config: Config) -> dict[str, Any]:
    """The `Spec` fields that every family has, under any of their spellings."""
    d_model = config.size("hidden_size", "n_embd", "n_embed", "d_model")
    n_heads = config.size("num_attention_heads", "n_head", "n_heads")
    return {
        "family": config.values["model_type"],
        "vocab_size": config.size("vocab_size"),
        "n_blocks": config.size("num_hidden_layers", "n_layer", "n_layers", most=MOST_BLOCKS),
        "d_model": d_model,
        "n_heads": n_heads,
        "d_head": config.size("head_dim", default=0)
        or config.quotient(d_model, n_heads, "the attention heads must divide the hidden size"),
    }


def rotary(config: Config, d_head: int, *, share: float | None = None) -> Rotary:
    """Half-split rotary. `share` is the default part that rotates; `None` allows only all of it."""
    # A non-empty rope_scaling replaces rope_parameters whole, as it does in transformers.
    section = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    section.only("rope_type", "default")
    section.only("type", "default")
    if not section.values.keys() & {"rope_type", "type"}:
        section.only("factor", 1)
    if share is None:
        config.only("partial_rotary_factor", 1)
        section.only("partial_rotary_factor", 1)
    base = config.number("rope_theta", "rotary_emb_base", default=10_000.0)
    base = section.number("rope_theta", default=base)
    share = config.number("partial_rotary_factor", "rotary_pct", default=share or 1.0)
    dims = int(d_head * section.number("partial_rotary_factor", default=share))
    if base == 0:
        raise config.error("rope_theta", "must be above zero")
    if dims % 2 or not 0 < dims <= d_head:
        raise config.error(
            "rotary_pct" if "rotary_pct" in config.values else "rope_parameters",
            f"rotates {dims} of a head's {d_head} dimensions; that must be an even number of them",
        )
    return Rotary(dims, base)
