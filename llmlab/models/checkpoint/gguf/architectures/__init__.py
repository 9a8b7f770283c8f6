"""Turns a GGUF file's metadata back into the `config.json` of its family, and so into a `Spec`.

What the converter does not record takes the value that llama.cpp runs with, or else the family's
default. Sizes that the tensors show are taken from them, because some converters write a guess.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from llmlab.models.architecture.families.common import NOT_CAUSAL
from llmlab.models.architecture.spec import Attention, LatentAttention, Mixer, Spec
from llmlab.models.checkpoint.gguf import rotary
from llmlab.models.checkpoint.gguf.architectures import dense, gemma4, hybrids, latent, mixtures
from llmlab.models.checkpoint.gguf.architectures.stated import (
    EPS,
    KV_HEADS,
    RMS_EPS,
    Stated,
    Values,
)

HARMLESS = frozenset(
    {
        # The tensors settle these.
        *("vocab_size", "feed_forward_length", KV_HEADS, "tensor_data_layout", "moe_latent_size"),
        *("expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_shared_count"),
        *("leading_dense_block_count", "full_attention_interval", "attention.recurrent_layers"),
        # These describe the training, or a part that the model lacks.
        *("context_length", "rope.scaling.finetuned", "rope.scaling.original_context_length"),
        *("expert_used_count", RMS_EPS, EPS),
        # These matter only for images, or past the length at which an indexer drops keys.
        *("rope.dimension_sections", "n_deepstack_layers", "deepstack_mapping"),
        *(f"attention.indexer.{key}" for key in ("head_count", "key_length", "types")),
    }
)
# These change the mathematics, unless they are zero or the architecture has read them.
NOT_IMPLEMENTED = (
    *("swiglu_clamp_exp", "swiglu_clamp_shexp", "attention.temperature_scale"),
    *("expert_group_scale", "experts_per_group", "decision.block_count"),
    *("ssm.norm_epsilon", "realtime_delay_tokens"),
)


@dataclass(frozen=True)
class Architecture:
    config: Callable[[Stated], Values]
    # Adds what no config.json of the family can say.
    adjust: Callable[[Spec, Stated], Spec] | None = None
    paired: bool = False  # the converter puts the rows of q and k that rotate together side by side
    tiled: bool = False  # it orders the delta rule's value heads so that key heads repeat in turn
    plain_windows: bool = False  # the file's rotary scaling is not for the blocks with a window


_SIGMOID = partial(mixtures.with_router, default="sigmoid")
_GRANITE = Architecture(hybrids.granite, paired=True)
_NEMOTRON = Architecture(hybrids.nemotron_h, paired=True)  # though nothing rotates
_LATENT = Architecture(latent.describe, latent.with_router)
ARCHITECTURES = {
    "llama": Architecture(mixtures.llama, paired=True),
    "mistral3": Architecture(dense.mistral3, paired=True),
    "smollm3": Architecture(dense.smollm3, paired=True),
    "olmo2": Architecture(dense.olmo2, plain_windows=True),
    "olmoe": Architecture(mixtures.olmoe),
    "qwen2": Architecture(dense.qwen2),
    "qwen2moe": Architecture(mixtures.qwen2moe),
    **dict.fromkeys(("qwen3", "qwen3vl"), Architecture(dense.qwen3)),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), Architecture(mixtures.qwen3moe)),
    "qwen3next": Architecture(hybrids.qwen3next),
    "qwen35": Architecture(hybrids.qwen35, tiled=True),
    "qwen35moe": Architecture(hybrids.qwen35moe, tiled=True),
    "gemma2": Architecture(dense.gemma2),
    "gemma3": Architecture(dense.gemma3, plain_windows=True),
    "gemma4": Architecture(gemma4.describe, plain_windows=True),
    "gpt-oss": Architecture(mixtures.gpt_oss),
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _GRANITE),
    **dict.fromkeys(("deepseek2", "deepseek32", "glm-dsa"), _LATENT),
    "glm4moe": Architecture(mixtures.glm4moe, _SIGMOID),
    "minimax-m2": Architecture(mixtures.minimax_m2, _SIGMOID),
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _NEMOTRON),
    "lfm2": Architecture(hybrids.lfm2),
    "lfm2moe": Architecture(hybrids.lfm2moe, _SIGMOID),
    "phi3": Architecture(dense.phi3),
    "gpt2": Architecture(dense.gpt2),
    "starcoder": Architecture(dense.starcoder),
    "gptneox": Architecture(dense.gptneox),
    "bloom": Architecture(dense.bloom),
    "falcon": Architecture(dense.falcon),
    "mpt": Architecture(dense.mpt),
}


def config_values(file: Stated) -> Values:
    options, architecture = file.options, ARCHITECTURES[file.architecture]
    if not options.flag("attention.causal", default=True):
        raise options.error("attention.causal", NOT_CAUSAL)
    if options.values.get("pooling_type"):
        raise options.error("pooling_type", "makes it a model for embeddings, not for text")
    if architecture is not _LATENT:
        options.only("attention.value_length", file.d_head)
    return {
        "vocab_size": file.shape("token_embd.weight")[0],
        "hidden_size": file.d_model,
        "num_hidden_layers": file.n_blocks,
        "num_attention_heads": file.n_heads,
        "head_dim": file.d_head,
        "tie_word_embeddings": "output.weight" not in file.tensors,
    } | architecture.config(file)


def completed(spec: Spec, file: Stated) -> Spec:
    """The family's spec, with what the file says beyond its `config.json`."""
    architecture = ARCHITECTURES[file.architecture]
    if file.options.values.get("expert_count") and not any(each.experts for each in spec.blocks):
        problem = f"makes it a mixture of experts, which this {file.architecture} is not"
        raise file.options.error("expert_count", problem)

    adjusted = partial(rotary.adjusted, stated=file.options, tensors=file.tensors)

    def turned(mixer: Mixer | None) -> Mixer | None:
        if not isinstance(mixer, Attention | LatentAttention) or not (keys := mixer.rotary):
            return mixer
        if isinstance(mixer, Attention) and mixer.window and architecture.plain_windows:
            return mixer
        if isinstance(mixer, Attention) and mixer.query_rotary:
            mixer = replace(mixer, query_rotary=adjusted(mixer.query_rotary))
        return replace(mixer, rotary=adjusted(keys))

    spec = spec.with_blocks(mixer=[turned(block.mixer) for block in spec.blocks])
    return architecture.adjust(spec, file) if architecture.adjust else spec
