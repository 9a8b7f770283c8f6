"""Text to ids, and ids to text as they arrive."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from llmlab.errors import CheckpointError, LlmlabError

_INCOMPLETE = "\ufffd"  # what a decoder gives for part of a character


class Tokenizer:
    """A checkpoint's `tokenizer.json`."""

    def __init__(self, path: Path) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(
                f"{path} is not a valid tokenizer: {error}. Restore it."
            ) from None
        self._inner.no_padding()
        self._inner.no_truncation()

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise LlmlabError(f"The text is not valid Unicode at index {error.start}.") from None
        return list(self._inner.encode(text).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=False))


class TextStream:
    """Decodes new tokens after a prompt. Part of a character is held back until it is whole."""

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._context = list(prompt)  # some decoders drop a leading space without it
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
