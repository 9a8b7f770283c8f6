"""SentencePiece vocabularies, from `tokenizer.model` or from a GGUF file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Literal, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from llmlab.errors import CheckpointError
from llmlab.models.files import read_bytes

SPACE = "▁"

# Special tokens cut a text into segments. This says which segments get a prefix space: none, the
# first, or all. "first" and "always" skip a segment that already starts with a space. "regardless"
# adds one even then, as SentencePiece itself does.
Prefix = Literal["never", "first", "always", "regardless"]


class Kind(IntEnum):
    """The type of a piece. SentencePiece and GGUF use the same numbers."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    text: str
    score: float
    kind: int


@dataclass(frozen=True)
class Pieces:
    pieces: Sequence[Piece]  # by id
    prefix: Prefix
    unigram: bool = False  # else BPE
    charsmap: bytes = b""  # SentencePiece's precompiled normalisation rules
    squeeze: bool = False  # runs of spaces become one, and those at the ends go
    split_defined: bool = True  # user-defined pieces are found after normalisation, not before


def read_model(path: Path) -> tuple[Pieces, dict[str, str]]:
    """A `tokenizer.model`, and its `bos_token`, `eos_token` and `unk_token`."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        model.ParseFromString(read_bytes(path))
    except DecodeError:
        model.Clear()
    trainer, normaliser = model.trainer_spec, model.normalizer_spec
    if not model.HasField("normalizer_spec") or not all(type(p.piece) is str for p in model.pieces):
        raise CheckpointError(
            f"{path} is truncated, or is no SentencePiece model. Download it again, or put the "
            "checkpoint's tokenizer.json beside it."
        )
    if (
        trainer.model_type not in (trainer.UNIGRAM, trainer.BPE)
        or trainer.treat_whitespace_as_suffix
        or not normaliser.escape_whitespaces
    ):
        raise CheckpointError(
            f"{path} is a kind of SentencePiece model that is not implemented: llmlab has unigram "
            f"and BPE with {SPACE} in front of words. Put a tokenizer.json beside it."
        )
    pieces = [Piece(piece.piece, piece.score, piece.type) for piece in model.pieces]
    ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    return Pieces(
        pieces,
        "regardless" if normaliser.add_dummy_prefix else "never",
        unigram=trainer.model_type == trainer.UNIGRAM,
        charsmap=normaliser.precompiled_charsmap,
        squeeze=normaliser.remove_extra_whitespaces,
    ), {name: pieces[i].text for name, i in ids.items() if 0 <= i < len(pieces)}


def build(vocabulary: Pieces, origin: str) -> tokenizers.Tokenizer:
    pieces = vocabulary.pieces
    defined = [piece.text for piece in pieces if piece.kind == Kind.USER_DEFINED]
    split = vocabulary.split_defined and bool(defined)
    steps: list[normalizers.Normalizer] = []
    try:
        inner = tokenizers.Tokenizer(_model(vocabulary, whole_words=split))
        if vocabulary.charsmap:
            steps.append(normalizers.Precompiled(vocabulary.charsmap))
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{origin} is not a valid tokenizer: {error}. Restore it.") from None
    if vocabulary.squeeze:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    set_spaces(inner, vocabulary.prefix, steps)
    if split:
        longest_first = "|".join(map(re.escape, sorted(defined, key=len, reverse=True)))
        inner.pre_tokenizer = pre_tokenizers.Sequence(
            [inner.pre_tokenizer, pre_tokenizers.Split(Regex(longest_first), "isolated")]
        )
    elif defined:
        inner.add_tokens([AddedToken(text, normalized=False) for text in defined])
    special = [piece.text for piece in pieces if piece.kind in (Kind.CONTROL, Kind.UNKNOWN)]
    inner.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    return inner


def set_spaces(
    inner: tokenizers.Tokenizer, prefix: Prefix, before: Sequence[normalizers.Normalizer] = ()
) -> None:
    """Spell spaces as SentencePiece does, after the normalisers in `before`."""
    regardless = prefix == "regardless"
    inner.normalizer = normalizers.Sequence(
        [*before, *([normalizers.Prepend(SPACE)] if regardless else [])]
    )
    inner.pre_tokenizer = pre_tokenizers.Metaspace(
        SPACE, prepend_scheme="never" if regardless else prefix, split=False
    )
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(
        steps if prefix == "never" else [*steps, decoders.Strip(" ", left=1)]
    )


def _model(vocabulary: Pieces, *, whole_words: bool) -> models.Model:
    pieces = vocabulary.pieces
    unknown = next((i for i, piece in enumerate(pieces) if piece.kind == Kind.UNKNOWN), None)
    has_bytes = any(piece.kind == Kind.BYTE for piece in pieces)
    if vocabulary.unigram:
        return models.Unigram([piece[:2] for piece in pieces], unknown, has_bytes)
    # SentencePiece has no list of merges. It joins the pair that makes the highest-scoring piece,
    # so the merges are every split of every piece, in order of score.
    normal = {piece.text: piece.score for piece in pieces if piece.kind == Kind.NORMAL}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(normal, key=lambda text: -normal[text])
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in normal and text[cut:] in normal
    ]
    return models.BPE(
        {piece.text: i for i, piece in enumerate(pieces)},
        merges,
        unk_token=None if unknown is None else pieces[unknown].text,
        fuse_unk=True,
        byte_fallback=has_bytes,
        ignore_merges=whole_words,
    )
