"""The names and the order that the converter gives a family's tensors."""

from dataclasses import replace

from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec

_NAMES = {
    "embed": "token_embd",
    "pos_embed": "position_embd",
    "embed_ln": "token_embd_norm",
    "ln_final": "output_norm",
    "ln1": "attn_norm",
    "qkv": "attn_qkv",
    "attn.q": "attn_q",
    "attn.k": "attn_k",
    "attn.v": "attn_v",
    "attn.q_norm": "attn_q_norm",
    "attn.k_norm": "attn_k_norm",
    "attn_out": "attn_output",
    "ln1_post": "post_attention_norm",
    "ln2": "ffn_norm",
    "gate_up": "ffn_up",
    "mlp.pre": "ffn_up",
    "mlp_out": "ffn_down",
    "ln2_post": "post_ffw_norm",
}
_GATED = {"mlp.pre": "ffn_gate", "mlp.pre_linear": "ffn_up"}
_FALCON_40B = {"ln1": "attn_norm_2", "ln2": "attn_norm"}


def converted(architecture: str, spec: Spec, original: Layout, *, quantised: bool) -> Layout:
    """The layout in GGUF, where matrices are `[out, in]` and a fused QKV has all queries first."""
    names = _NAMES | (_GATED if spec.blocks[0].feed_forward.gated else {})
    if architecture == "falcon" and not spec.blocks[0].shared_norm:
        names |= _FALCON_40B
    return replace(
        original,
        prefix="",
        block="blk.{}.",
        outer={site: names[site] for site in original.outer},
        inner={site: names[site] for site in original.inner},
        head="output",
        qkv_groups=1,
        transposed=False,
        paired=architecture == "llama",
        widened=quantised,
        junk=(),
    )
