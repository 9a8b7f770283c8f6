"""GPT-J."""

from dataclasses import replace

from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import gpt2
from llmlab.models.architecture.layout import NORMS, Layout
from llmlab.models.architecture.spec import Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("rotary", True)
    config.only("rope_theta", 10_000)
    config.only("rope_scaling")
    config.only("scale_attn_weights", True)
    base = gpt2.base_spec(config)
    d_head = base.attentions[0].d_head
    dims = config.size("rotary_dim", default=d_head if "rotary_dim" in config.values else 64)
    if dims % 2 or dims > d_head:
        raise config.error("rotary_dim", f"must be even and at most the head size, {d_head}")
    spec = replace(
        base,
        context=config.size("n_positions", "max_position_embeddings", default=2048),
        tied=config.flag("tie_word_embeddings", default=False),
        learned_positions=False,
    )
    spec = spec.with_blocks(parallel=True, shared_norm=True)
    spec = spec.with_mixers(rotary=Rotary(dims, interleaved=True), upcast=True)
    return spec, replace(
        gpt2.LAYOUT,
        outer={"embed": "wte", "ln_final": "ln_f"},
        inner={
            "ln1": "ln_1",
            "attn.q": "attn.q_proj",
            "attn.k": "attn.k_proj",
            "attn.v": "attn.v_proj",
            "attn_out": "attn.out_proj",
            "mlp.pre": "mlp.fc_in",
            "mlp_out": "mlp.fc_out",
        },
        biased=NORMS | {"mlp.pre", "mlp_out", "logits"},
        transposed=False,
    )
