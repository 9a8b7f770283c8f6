"""What a GGUF file says about its model, in its metadata and by the shapes of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llmlab.errors import CheckpointError
from llmlab.models.architecture.config import MOST_BLOCKS, Config
from llmlab.models.architecture.families.common import FULL, SLIDING
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.models.checkpoint.gguf import rotary

Values = dict[str, Any]  # of a config.json

RMS_EPS, EPS = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
KV_HEADS = "attention.head_count_kv"
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


@dataclass(frozen=True)
class Stated:
    architecture: str
    options: Config  # the keys under the architecture's name
    tensors: Mapping[str, TensorFile]
    path: str

    def shape(self, name: str, n_axes: int = 2) -> tuple[int, ...]:
        shape = self.tensors[name].entries[name].shape if name in self.tensors else ()
        if len(shape) != n_axes:
            raise CheckpointError(
                f"{self.path} has no matrix {name}, so it holds no whole model. Download or "
                "convert it again."
            )
        return shape

    def having(self, name: str) -> list[bool]:
        """For each block, whether it has this tensor."""
        return [f"blk.{block}.{name}" in self.tensors for block in range(self.n_blocks)]

    def has(self, name: str) -> bool:
        return any(self.having(name))

    def first(self, name: str) -> str:
        """The tensor's full name in the first block that has it."""
        having = self.having(name)
        return f"blk.{having.index(True) if any(having) else 0}.{name}"

    def width(self, name: str, n_axes: int = 2) -> int:
        """The number of inputs of a block's matrix."""
        return self.shape(self.first(name), n_axes)[-1]

    def ignore(self, *keys: str) -> None:
        """Options that the converter writes and nothing uses. Once read, they get no warning."""
        for key in keys:
            self.options.values.get(key)

    def by_block(self, key: str, *, default: int) -> list[int]:
        """An option that is either one number for all blocks, or a list."""
        values = self.options.values.get(key)
        if not isinstance(values, list):
            return [self.options.size(key, default=default, least=0)] * self.n_blocks
        is_whole = all(isinstance(each, int) and each >= 0 for each in values)
        if not is_whole or not self.n_blocks <= len(values) <= self.n_blocks + self.n_drafts:
            raise self.options.error(
                key, f"must have a whole number for each of the {self.n_blocks} blocks"
            )
        return values[: self.n_blocks]

    def one_of(self, key: str, values: list[int]) -> int:
        """The number on which these blocks agree, or 1 if there are none."""
        if len(set(values)) > 1:
            raise self.options.error(key, "differs between blocks, which is not implemented")
        return values[0] if values else 1

    @property
    def d_model(self) -> int:
        return self.options.size("embedding_length")

    @cached_property
    def n_blocks(self) -> int:
        """Without those that only draft tokens, which come last."""
        return self.options.size("block_count", most=MOST_BLOCKS) - self.n_drafts

    @cached_property
    def n_drafts(self) -> int:
        most = self.options.size("block_count", most=MOST_BLOCKS) - 1
        return self.options.size("nextn_predict_layers", default=0, least=0, most=most)

    @property
    def n_heads(self) -> int:
        return self._of_attention("attention.head_count", 0) or self.options.size(
            "attention.head_count"
        )

    @property
    def n_kv_heads(self) -> int:
        return self._of_attention(KV_HEADS, self.n_heads) or 1

    @property
    def d_head(self) -> int:
        return self.options.size("attention.key_length", default=0) or self.options.quotient(
            self.d_model, self.n_heads, "the attention heads must divide the embedding length"
        )

    @property
    def d_mlp(self) -> int:
        """A model whose blocks all have experts gets a width that nothing uses."""
        if self.options.values.get("expert_count") and not self.has("ffn_down.weight"):
            return 1
        return self.width("ffn_down.weight")

    @property
    def context(self) -> int:
        return self.options.size("context_length")

    def window(self, default: int) -> int | None:
        return self.options.size(_WINDOW, default=default, least=0) or None

    def windows(self, window: int | None, period: int) -> Values:
        """Unless the file says otherwise, the last block of each `period` has no window."""
        if isinstance(self.options.values.get(_PATTERN), list):
            slides = self.by_block(_PATTERN, default=0)
        else:
            period = self.options.size(_PATTERN, default=period)
            slides = [(block + 1) % period for block in range(self.n_blocks)]
        return {
            "sliding_window": window or self.context,  # the types say whether any block has it
            "layer_types": [SLIDING if window and each else FULL for each in slides],
        }

    def rotary(self, d_head: int | None = None) -> Values:
        return rotary.options(self.options, self.tensors, d_head or self.d_head, self.context)

    def _of_attention(self, key: str, default: int) -> int:
        """A hybrid lists a 0 for each block without attention."""
        counts = [count for count in self.by_block(key, default=default) if count]
        return self.one_of(key, counts) if counts else 0
