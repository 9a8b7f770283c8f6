"""Falcon: 7B (multi-query), 40B (grouped), Falcon2 (grouped, one norm) and RW (ALiBi)."""

from llmlab.kernels.positions import Alibi
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import bloom, common, rotary
from llmlab.models.architecture.layout import LINEARS, NORMS, Layout
from llmlab.models.architecture.spec import Block, Mlp, Norm, Spec


def describe(config: Config) -> tuple[Spec, Layout]:
    config.only("apply_residual_connection_post_layernorm", False)
    sizes = common.sizes(config)
    parallel = config.flag("parallel_attn", default=True)
    if config.flag("new_decoder_architecture", default=False):
        if not parallel:
            raise config.error("parallel_attn", "is not implemented with new_decoder_architecture")
        n_kv_heads = config.size("num_kv_heads", "n_head_kv", default=sizes.n_heads)
        two_norms = config.size("num_ln_in_parallel_attn", default=2, most=2) == 2
        norms = {"ln1": "ln_attn", "ln2": "ln_mlp"} if two_norms else {"ln1": "input_layernorm"}
    else:
        config.only("num_ln_in_parallel_attn", 1)
        # Under multi_query the saved num_kv_heads is the head count, and means nothing.
        n_kv_heads = 1 if config.flag("multi_query", default=True) else sizes.n_heads
        norms = {"ln1": "input_layernorm"} if parallel else bloom.NORM_NAMES

    alibi = config.flag("alibi", default=False)
    positions = None if alibi else rotary.read(config, sizes.d_head)
    context = config.size("max_position_embeddings", default=2048)
    block = Block(
        mixer=sizes.attention(
            n_kv_heads=n_kv_heads,
            rotary=positions.rotary if positions else None,
            alibi=Alibi(factor=sizes.d_head**-0.5) if alibi else None,
        ),
        feed_forward=Mlp(
            width=config.size(
                "ffn_hidden_size", default=4 * sizes.d_model, most=common.MOST_CHANNELS
            ),
            activation=config.activation("activation", default="gelu"),
        ),
        parallel=parallel,
        shared_norm="ln2" not in norms,
    )
    spec = sizes.spec(
        block,
        context=positions.context if positions else context,
        tied=config.flag("tie_word_embeddings", default=True),
        norm=Norm("layer_norm", config.number("layer_norm_epsilon", default=1e-5)),
    )
    return spec, Layout(
        prefix="transformer.",
        block="h.{}.",
        outer={"embed": "word_embeddings", "ln_final": "ln_f"},
        inner=norms | bloom.LINEAR_NAMES,
        biased=(NORMS | LINEARS) if config.flag("bias", default=False) else NORMS,
        qkv_groups=n_kv_heads,
    )


def describe_legacy_40b(config: Config) -> tuple[Spec, Layout]:
    """`RefinedWeb` has no key that says so: the type itself means the grouped layout."""
    config.only("new_decoder_architecture", True)
    return describe(config.overriding(new_decoder_architecture=True))


def describe_legacy_7b(config: Config) -> tuple[Spec, Layout]:
    """`RefinedWebModel` is also the RW layout, which is its default."""
    return describe(config.defaulting(multi_query=False, parallel_attn=False))
