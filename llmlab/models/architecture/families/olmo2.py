"""OLMo 2 and 3: norms after the sublayers only, and one norm across all heads of q and of k."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common, llama, rotary
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec

_NORM_NAMES = {"ln1_post": "post_attention_layernorm", "ln2_post": "post_feedforward_layernorm"}


def _base(config: Config, rotary_options: Config | None = None) -> tuple[Spec, Layout]:
    spec = llama.base_spec(config.defaulting(rms_norm_eps=1e-5), rotary_options=rotary_options)
    spec = spec.with_blocks(pre_norms=False, post_norms=True).with_mixers(qk_norm="projection")
    inner = {site: name for site, name in llama.LAYOUT.inner.items() if site not in ("ln1", "ln2")}
    return replace(spec, norm=replace(spec.norm, cast_first=False)), replace(
        llama.LAYOUT,
        inner=inner | llama.QK_NORM_NAMES | _NORM_NAMES,
        biased=llama.attention_biases(config),
    )


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("sliding_window")
    return _base(config)


def describe_olmo3(config: Config) -> tuple[Spec, Layout]:
    """Three blocks in four have a window, and only the others scale their rotary positions."""
    config = config.defaulting(sliding_window=4096, rope_theta=5e5)
    config = config.overriding(original_max_position_embeddings=None)  # each layer type has its own
    full, sliding = rotary.options_by_layer_type(config)
    spec, layout = _base(config, full)
    windows = common.windows(config, spec.n_blocks, lambda block: (block + 1) % 4 > 0)
    return rotary.with_windows(spec, windows, config, sliding), layout
