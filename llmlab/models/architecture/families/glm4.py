"""GLM-4, dense: four norms in a block, and interleaved rotary on half of each head."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import llama, rotary
from llmlab.models.architecture.layout import QKV, Layout
from llmlab.models.architecture.spec import Spec

_NAMES = {
    **{site: name for site, name in llama.LAYOUT.inner.items() if not site.startswith("mlp.")},
    "gate_up": "mlp.gate_up_proj",
    "ln1_post": "post_self_attn_layernorm",
    "ln2_post": "post_mlp_layernorm",
}


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("sliding_window")
    config = config.defaulting(
        head_dim=128, num_key_value_heads=2, max_position_embeddings=131_072, rms_norm_eps=1.5625e-7
    )
    spec = llama.base_spec(config, share=0.5).with_blocks(post_norms=True)
    biased = QKV if config.flag("attention_bias", default=True) else ()
    layout = replace(llama.LAYOUT, inner=_NAMES, biased=biased)
    return spec.with_mixers(rotary=rotary.interleaved(spec)), layout
