"""Turns what a user passes as a prompt into a checked, left-padded batch of ids."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.models.spec import Spec
from llmlab.models.tokenizer import Tokenizer

PromptLike = str | list[str] | tuple[str, ...] | Tensor


@dataclass(frozen=True)
class Prompt:
    rows: list[list[int]]

    @property
    def length(self) -> int:
        return max(map(len, self.rows))

    @property
    def pads(self) -> list[int]:
        length = self.length
        return [length - len(row) for row in self.rows]

    def padded(self) -> Tensor:
        rows = [[0] * n + row for n, row in zip(self.pads, self.rows, strict=True)]
        return torch.tensor(rows, device="cpu")


def read_prompt(
    prompt: object, spec: Spec, tokenizer: Tokenizer | None, max_new_tokens: int
) -> Prompt:
    rows = _from_tensor(prompt) if isinstance(prompt, Tensor) else _from_text(prompt, tokenizer)
    if not rows or not all(rows):
        which = f"Prompt {rows.index([])} of the batch" if len(rows) > 1 else "The prompt"
        raise LlmlabError(f"{which} is empty. Give at least one token.")
    for row in rows:
        for token_id in (min(row), max(row)):
            if not 0 <= token_id < spec.vocab_size:
                raise LlmlabError(
                    f"The token id {token_id} is out of range. This model's vocabulary has the ids "
                    f"0 to {spec.vocab_size - 1}."
                )
    checked = Prompt(rows)
    if spec.context is not None:
        if checked.length > spec.context:
            raise LlmlabError(
                f"The prompt has {checked.length} tokens, and this model's context length is "
                f"{spec.context}. Shorten it."
            )
        room = spec.context - checked.length + 1  # the last new token is never fed back
        if max_new_tokens > room:
            raise LlmlabError(
                f"{checked.length} tokens of prompt and {max_new_tokens} new ones go past this "
                f"model's context length of {spec.context}. Use max_new_tokens={room} or less."
            )
    return checked


def _from_tensor(ids: Tensor) -> list[list[int]]:
    if ids.ndim != 2 or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        hint = " For one row, pass ids[None]." if ids.ndim == 1 else ""
        raise LlmlabError(
            f"Token ids must be an integer tensor [batch, tokens], not {ids.dtype} "
            f"{list(ids.shape)}.{hint}"
        )
    return ids.tolist()


def _from_text(prompt: object, tokenizer: Tokenizer | None) -> list[list[int]]:
    texts = [prompt] if isinstance(prompt, str) else prompt
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise LlmlabError(
            "A prompt is a string, a list of strings or an integer tensor [batch, tokens], not "
            f"{prompt!r:.80}."
        )
    if tokenizer is None:
        raise LlmlabError(
            "This checkpoint has no tokenizer.json, so it cannot take text. Pass token ids as an "
            "integer tensor [batch, tokens]."
        )
    return [tokenizer.encode(text) if text else [] for text in texts]
