"""Text to ids, and ids to text as they arrive."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tokenizers

from llmlab.errors import LlmlabError, whole_number
from llmlab.models.tokenizer.chat import ChatTemplate, Messages
from llmlab.models.tokenizer.partial import spell_piece

_INCOMPLETE = "\ufffd"  # what a decoder gives for part of a character
_LARGEST_ID = 2**32 - 1  # the library's limit


class Tokenizer:
    """Turns text and conversations into token ids, and back. It is `model.tokenizer`."""

    def __init__(self, inner: tokenizers.Tokenizer, template: ChatTemplate | None = None) -> None:
        self._inner = inner
        self._inner.no_padding()
        self._inner.no_truncation()
        self._template = template

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, after the start token if the checkpoint asks for one."""
        if not isinstance(text, str):
            raise LlmlabError(f"encode takes a string, not {text!r:.80}.")
        if not isinstance(add_special_tokens, bool | np.bool_):
            raise LlmlabError(
                f"add_special_tokens is True or False, not {add_special_tokens!r:.80}."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LlmlabError(f"The text is not valid Unicode at index {error.start}.") from None
        try:
            return list(self._inner.encode(text, add_special_tokens=add_special_tokens).ids)
        except Exception as error:  # the library raises nothing narrower
            raise LlmlabError(
                f"The tokenizer cannot encode {text!r:.80}: {error}. Pass token ids instead."
            ) from None

    def decode(self, ids: Sequence[int]) -> str:
        """The text of a list, array or tensor of ids, including its special tokens."""
        listed = _listed(ids)
        if isinstance(listed, str | Mapping) or not isinstance(listed, Iterable):
            raise LlmlabError(f"decode takes a list of token ids, as in [5, 7], not {ids!r:.80}.")
        return str(self._inner.decode(list(map(_token_id, listed)), skip_special_tokens=False))

    def token_text(self, token_id: int) -> str:
        """One token, for display. Bytes that are only part of a character read `<0xF0>`."""
        token_id = _token_id(token_id)
        text, piece = self.decode([token_id]), self._inner.id_to_token(token_id)
        return spell_piece(piece) if piece and _INCOMPLETE in text else text

    def render_chat(self, messages: Messages, **variables: object) -> str:
        """A conversation as the chat template spells it. `variables` go to the template."""
        if self._template is None:
            raise LlmlabError(
                "This checkpoint has no chat template, so it cannot take messages. Pass a string, "
                "or load the model's instruction-tuned version."
            )
        return self._template.render(messages, variables)

    def encode_chat(self, messages: Messages, **variables: object) -> list[int]:
        """The ids of a conversation. Only the template puts in a start token.

        ids = model.tokenizer.encode_chat(messages, enable_thinking=False)
        """
        return self.encode(self.render_chat(messages, **variables), add_special_tokens=False)


def _token_id(value: Any) -> int:
    """An id beyond the vocabulary passes, since models pad their embeddings. It has no text."""
    with suppress(AttributeError, ValueError, RuntimeError):
        value = value.item()  # an array or a tensor of one element
    return whole_number("A token id", _listed(value), 0, _LARGEST_ID)


def _listed(ids: Any) -> Any:
    """An array or a tensor as Python's lists and numbers."""
    try:
        return ids.tolist() if hasattr(ids, "tolist") else ids
    except RuntimeError as error:  # a sparse tensor, or one on the meta device
        raise LlmlabError(f"Token ids cannot be read from this tensor: {error}") from None


class TextStream:
    """Decodes new tokens after a prompt. Part of a character is held back until it is whole."""

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._context = list(prompt)  # without earlier tokens, some decoders drop a leading space
        self._pending: list[int] = []

    def push(self, token_id: int) -> str:
        self._pending.append(token_id)
        return "" if self._decode().endswith(_INCOMPLETE) else self.flush()

    def flush(self) -> str:
        text = self._decode()
        if self._pending:
            self._context, self._pending = self._pending, []
        return text

    def _decode(self) -> str:
        if self._tokenizer is None:
            return ""
        before = self._tokenizer.decode(self._context)
        after = self._tokenizer.decode(self._context + self._pending)
        if before.endswith(_INCOMPLETE) or not after.startswith(before):
            return self._tokenizer.decode(self._pending)
        return after[len(before) :]
