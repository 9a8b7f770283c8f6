"""Byte-level BPE, from a vocabulary, its merges and the rule that splits text into words."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from llmlab.errors import CheckpointError

GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class Splitting:
    patterns: tuple[str, ...]  # applied in turn, each to the parts that the last one made
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary is not built from merges


def words(numbers: str) -> str:
    """The word pattern of Llama 3 and Qwen, which differ only in the pattern for `numbers`."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{numbers}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


GPT2 = Splitting((GPT2_WORDS,))
NEOX = Splitting((GPT2_WORDS,), nfc=True)
QWEN2 = Splitting((words(r"\p{N}"),), nfc=True)
# Qwen3.5 keeps a combining mark in the word of its letter.
_MARKED = QWEN2.patterns[0].replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s", r"[^\s\p{M}")
QWEN3_5 = Splitting((_MARKED,), nfc=True)


def pairs(merges: Iterable[str], ids: Mapping[str, int], origin: str) -> list[tuple[str, str]]:
    """Parse merges of the form `"left right"`, and check them against the vocabulary."""
    found = []
    for number, merge in enumerate(merges, 1):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise CheckpointError(
                f"{origin}: merge {number:,}, {merge!r:.60}, does not join two tokens of the "
                "vocabulary into a third. Download the tokenizer again."
            )
        found.append((left, right))
    return found


def build(
    ids: Mapping[str, int],
    merges: Sequence[tuple[str, str]],
    splitting: Splitting,
    *,
    prefix_space: bool = False,
) -> tokenizers.Tokenizer:
    model = models.BPE(dict(ids), list(merges), ignore_merges=splitting.whole_words)
    inner = tokenizers.Tokenizer(model)
    if splitting.nfc:
        inner.normalizer = normalizers.NFC()
    own_split = splitting.patterns[-1] == GPT2_WORDS  # `ByteLevel` has this pattern built in
    patterns = splitting.patterns[:-1] if own_split else splitting.patterns
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=own_split),
        ]
    )
    inner.decoder = decoders.ByteLevel()
    return inner
