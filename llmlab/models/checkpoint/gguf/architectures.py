"""Turns a GGUF file's metadata back into the `config.json` of its family.

What the converter does not record takes the value that llama.cpp runs with, or else the family's
default. Sizes that the tensors show are taken from them, because some converters write a guess.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llmlab.errors import CheckpointError
from llmlab.models.architecture.config import MOST_BLOCKS, Config
from llmlab.models.architecture.families.common import FULL, NOT_CAUSAL, SLIDING
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.models.checkpoint.gguf import rotary

Values = dict[str, Any]

_RMS_EPS, _EPS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
# What the shapes of the tensors settle, what describes only the training, and the unused epsilon.
HARMLESS = frozenset(
    {
        *("vocab_size", "feed_forward_length", "context_length", "attention.head_count_kv"),
        *("rope.scaling.finetuned", "rope.scaling.original_context_length", _RMS_EPS, _EPS),
        *("expert_used_count", "tensor_data_layout"),
    }
)


@dataclass(frozen=True)
class Stated:
    """What a file says about its model."""

    options: Config  # the keys under the architecture's name
    tensors: Mapping[str, TensorFile]
    path: str

    def shape(self, name: str) -> tuple[int, int]:
        shape = self.tensors[name].entries[name].shape if name in self.tensors else ()
        if len(shape) != 2:
            raise CheckpointError(
                f"{self.path} has no matrix {name}, so it holds no whole model. Download or "
                "convert it again."
            )
        return shape

    def has(self, name: str) -> bool:
        return f"blk.0.{name}" in self.tensors

    @property
    def d_model(self) -> int:
        return self.options.size("embedding_length")

    @property
    def n_blocks(self) -> int:
        return self.options.size("block_count", most=MOST_BLOCKS)

    @property
    def n_heads(self) -> int:
        return self.options.size("attention.head_count")

    @property
    def n_kv_heads(self) -> int:
        return self.options.size("attention.head_count_kv", default=self.n_heads)

    @property
    def d_head(self) -> int:
        return self.options.size("attention.key_length", default=0) or self.options.quotient(
            self.d_model, self.n_heads, "the attention heads must divide the embedding length"
        )

    @property
    def d_mlp(self) -> int:
        return self.shape("blk.0.ffn_down.weight")[1]

    @property
    def context(self) -> int:
        return self.options.size("context_length")

    def window(self, default: int) -> int | None:
        return self.options.size(_WINDOW, default=default, least=0) or None

    def rotary(self) -> Values:
        return rotary.options(self.options, self.tensors, self.d_head, self.context)


def config_values(architecture: str, file: Stated) -> Values:
    options = file.options
    if options.values.get("expert_count"):
        raise options.error("expert_count", "makes it a mixture of experts, which llmlab lacks")
    if not options.flag("attention.causal", default=True):
        raise options.error("attention.causal", NOT_CAUSAL)
    if options.values.get("pooling_type"):
        raise options.error("pooling_type", "makes it a model for embeddings, not for text")
    options.only("attention.value_length", file.d_head)
    return {
        "vocab_size": file.shape("token_embd.weight")[0],
        "hidden_size": file.d_model,
        "num_hidden_layers": file.n_blocks,
        "num_attention_heads": file.n_heads,
        "head_dim": file.d_head,
        "tie_word_embeddings": "output.weight" not in file.tensors,
    } | ARCHITECTURES[architecture](file)


def _llama(file: Stated) -> Values:
    return file.rotary() | {
        "model_type": "llama",
        "num_key_value_heads": file.n_kv_heads,
        "intermediate_size": file.d_mlp,
        "rms_norm_eps": file.options.positive(_RMS_EPS),
        "attention_bias": file.has("attn_q.bias"),
        "mlp_bias": file.has("ffn_down.bias"),
    }


def _qwen2(file: Stated) -> Values:
    return _llama(file) | {"model_type": "qwen2"}


def _qwen3(file: Stated) -> Values:
    return _llama(file) | {"model_type": "qwen3"}


def _gemma(file: Stated, *, window: int | None, period: int, blocks_at_27b: int) -> Values:
    slides = file.options.values.get(_PATTERN)
    if not isinstance(slides, list):
        period = file.options.size(_PATTERN, default=period)
        slides = [(block + 1) % period for block in range(file.n_blocks)]
    # The scale is not recorded. Only the 27B models do not take it from the head's size.
    scalar = file.d_model // file.n_heads if file.n_blocks == blocks_at_27b else file.d_head
    return _llama(file) | {
        "sliding_window": window or file.context,  # the layer types say whether any block has it
        "layer_types": [SLIDING if window and each else FULL for each in slides],
        "query_pre_attn_scalar": scalar,
    }


def _gemma2(file: Stated) -> Values:
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    return _gemma(file, window=file.window(4096), period=2, blocks_at_27b=46) | {
        "model_type": "gemma2",
        **{key: file.options.positive(key, default=cap) for key, cap in caps.items()},
    }


def _gemma3(file: Stated) -> Values:
    return _gemma(file, window=file.window(0), period=6, blocks_at_27b=62) | {
        "model_type": "gemma3_text",
        "rope_local_base_freq": file.options.positive("rope.freq_base_swa", default=1e4),
        "final_logit_softcapping": file.options.number("final_logit_softcapping", default=0)
        or None,
    }


def _phi3(file: Stated) -> Values:
    return _llama(file) | {"model_type": "phi3", "sliding_window": file.window(0)}


def _gpt2(file: Stated) -> Values:
    return {
        "model_type": "gpt2",
        "n_inner": file.d_mlp,
        "n_positions": file.shape("position_embd.weight")[0],
        "layer_norm_epsilon": file.options.positive(_EPS),
    }


def _starcoder(file: Stated) -> Values:
    file.options.only("attention.head_count_kv", 1)
    return _gpt2(file) | {"model_type": "gpt_bigcode", "multi_query": True}


def _gptneox(file: Stated) -> Values:
    return file.rotary() | {
        "model_type": "gpt_neox",
        "intermediate_size": file.d_mlp,
        "layer_norm_eps": file.options.positive(_EPS),
        "use_parallel_residual": file.options.flag("use_parallel_residual", default=True),
        "attention_bias": file.has("attn_qkv.bias"),
    }


def _bloom(file: Stated) -> Values:
    return {"model_type": "bloom", "layer_norm_epsilon": file.options.positive(_EPS)}


def _falcon(file: Stated) -> Values:
    return file.rotary() | {
        "model_type": "falcon",
        "new_decoder_architecture": True,  # with one KV head and one norm, that is the 7B's
        "num_kv_heads": file.n_kv_heads,
        "num_ln_in_parallel_attn": 2 if file.has("attn_norm_2.weight") else 1,
        "ffn_hidden_size": file.d_mlp,
        "layer_norm_epsilon": file.options.positive(_EPS),
    }


def _mpt(file: Stated) -> Values:
    bias_max = file.options.number("attention.max_alibi_bias", default=0)
    return {
        "model_type": "mpt",
        "max_seq_len": file.context,
        "layer_norm_epsilon": file.options.positive(_EPS),
        "no_bias": not file.has("attn_qkv.bias"),
        "learned_pos_emb": "position_embd.weight" in file.tensors,
        "ffn_config": {"ffn_hidden_size": file.d_mlp},
        "attn_config": {
            "attn_type": "grouped_query_attention",
            "kv_n_heads": file.n_kv_heads,
            "alibi": bias_max > 0,
            "alibi_bias_max": bias_max,
            "clip_qkv": file.options.number("attention.clamp_kqv", default=0),
            "qk_ln": file.has("attn_q_norm.weight"),
        },
    }


ARCHITECTURES: dict[str, Callable[[Stated], Values]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
    "starcoder": _starcoder,
    "gptneox": _gptneox,
    "bloom": _bloom,
    "falcon": _falcon,
    "mpt": _mpt,
}
