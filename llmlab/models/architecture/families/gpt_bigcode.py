"""GPT-BigCode (StarCoder): GPT-2 with one KV head, and matrices stored [out, in]."""

from dataclasses import replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import gpt2
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("scale_attn_by_inverse_layer_idx", False)
    spec = gpt2.base_spec(config)
    if config.flag("multi_query", default=True):  # the saved num_key_value_heads can be stale
        spec = spec.with_mixers(n_kv_heads=1)
    return spec, replace(gpt2.LAYOUT, transposed=False, qkv_groups=spec.attentions[0].n_kv_heads)
