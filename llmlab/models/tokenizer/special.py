"""Puts added tokens, and the ones that start and end a text, into a built vocabulary."""

from collections.abc import Iterable, Mapping

import tokenizers
from tokenizers import AddedToken, processors


def add_tokens(
    inner: tokenizers.Tokenizer, added: Mapping[int, AddedToken], special: Iterable[AddedToken]
) -> list[str]:
    """Add the tokens, and describe each of `added` that gets another id than the one listed."""
    inner.add_tokens([added[token_id] for token_id in sorted(added)])
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    inner.add_tokens([token for token in special if token.content not in known])
    return [
        f"{token.content!r} is listed as {token_id} but gets the id {actual}"
        for token_id, token in added.items()
        if (actual := inner.token_to_id(token.content)) != token_id
    ]


def set_ends(inner: tokenizers.Tokenizer, start: str | None, end: str | None) -> None:
    """Have every text start and end with these tokens."""
    ends = {name: text for name, text in (("start", start), ("end", end)) if text}
    inner.post_processor = processors.TemplateProcessing(
        single=[part for part in ("start", "$A", "end") if part in ends or part == "$A"],
        special_tokens=[
            {"id": name, "ids": [inner.token_to_id(text)], "tokens": [text]}
            for name, text in ends.items()
        ],
    )


def start_ids(inner: tokenizers.Tokenizer) -> list[int]:
    """The ids that the tokenizer puts before every text."""
    encoded = inner.encode(inner.id_to_token(0) or "")  # a text that it surely can encode
    first = next((i for i, part in enumerate(encoded.sequence_ids) if part is not None), None)
    return list(encoded.ids[:first])
