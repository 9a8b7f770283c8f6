"""SmolLM3: Llama without rotary positions in every fourth block."""

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, llama
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config = config.defaulting(
        num_key_value_heads=4,
        max_position_embeddings=32_768,
        rope_theta=2e6,
        tie_word_embeddings=True,
    )
    spec, layout = llama.describe(config.overriding(sliding_window=None))
    rotates = config.values.get("no_rope_layers")  # despite its name, 1 means rotary
    if rotates is None:
        period = config.size("no_rope_layer_interval", default=4)
        rotates = [(block + 1) % period > 0 for block in range(spec.n_blocks)]
    is_long_enough = type(rotates) is list and len(rotates) >= spec.n_blocks
    if not is_long_enough or any(each not in (0, 1) for each in rotates):
        raise config.error(
            "no_rope_layers", f"must have a 0 or 1 for each of {spec.n_blocks} blocks"
        )

    return spec.with_mixers(
        rotary=[each.rotary if rotates[i] else None for i, each in enumerate(spec.attentions)],
        window=common.windows(
            config, spec.n_blocks, lambda block: not rotates[block], has_switch=True
        ),
    ), layout
