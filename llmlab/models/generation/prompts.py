"""Turns what a user passes as a prompt into a checked, left-padded batch of ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.models.architecture.spec import Spec
from llmlab.models.tokenizer import Tokenizer
from llmlab.models.tokenizer.chat import Messages

Ids = Tensor | npt.NDArray[np.integer] | Sequence[int] | Sequence[Sequence[int]]
PromptLike = str | Messages | Sequence[str | Messages] | Ids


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
    if isinstance(prompt, Tensor):
        rows = _from_tensor(prompt)
    else:
        rows = _rows_of_ids(prompt) or _from_text(prompt, tokenizer)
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
        reason = spec.context_reason and f"{spec.context_reason} "
        if checked.length > spec.context:
            raise LlmlabError(
                f"The prompt has {checked.length} tokens, and this model's context length is "
                f"{spec.context}. {reason}Shorten it."
            )
        room = spec.context - checked.length + 1  # the last new token is never fed back
        if max_new_tokens > room:
            raise LlmlabError(
                f"{checked.length} tokens of prompt and {max_new_tokens} new ones go past this "
                f"model's context length of {spec.context}. {reason}Use max_new_tokens={room} or "
                "less."
            )
    return checked


def plain(prompt: object) -> Any:
    """A copy of a prompt that JSON can hold, and that `repr` spells as Python. Ids come as rows."""
    return _rows_of_ids(prompt) or _plain(prompt)


def _plain(value: object) -> Any:
    if isinstance(value, Tensor):
        return value.to_dense().tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if value is None or type(value) in (bool, int, float) else str(value)


def is_text(prompt: object) -> bool:
    return isinstance(prompt, str | list | tuple) and _rows_of_ids(prompt) is None


def _rows_of_ids(prompt: object) -> list[list[int]] | None:
    """Of one row or several, in lists or NumPy arrays. `None` if it is anything else."""

    def row(ids: object) -> list[int] | None:
        ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        if not isinstance(ids, list | tuple):
            return None
        whole = all(isinstance(each, Integral) and not isinstance(each, bool) for each in ids)
        return [int(each) for each in ids] if whole else None

    if only := row(prompt):
        return [only]
    prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if not isinstance(prompt, list | tuple):
        return None
    rows = [ids for each in prompt if (ids := row(each)) is not None]
    return rows if rows and len(rows) == len(prompt) else None


def _from_tensor(ids: Tensor) -> list[list[int]]:
    if ids.ndim != 2 or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        hint = " For one row, pass ids[None]." if ids.ndim == 1 else ""
        raise LlmlabError(
            f"Token ids must be an integer tensor [batch, tokens], not {ids.dtype} "
            f"{list(ids.shape)}.{hint}"
        )
    if ids.is_meta:
        raise LlmlabError("These token ids are on the meta device, so they have no values.")
    return ids.to_dense().tolist()


def _from_text(prompt: object, tokenizer: Tokenizer | None) -> list[list[int]]:
    rows = [prompt] if isinstance(prompt, str) or _is_chat(prompt) else prompt
    if not isinstance(rows, list | tuple) or not all(
        isinstance(row, str) or _is_chat(row) for row in rows
    ):
        raise LlmlabError(
            'A prompt is a string, a list of messages such as {"role": "user", "content": "Hi"}, '
            f"a list of either, or token ids as a list, an array or a tensor, not {prompt!r:.80}."
        )
    if tokenizer is None:
        raise LlmlabError(
            "This checkpoint has no tokenizer that llmlab can read, so it cannot take text. Pass "
            "token ids, as a list or an integer tensor [batch, tokens]."
        )
    return [
        (tokenizer.encode(row) if row else [])
        if isinstance(row, str)
        else tokenizer.encode_chat(row)
        for row in rows
    ]


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt)
