"""Tokens that hold only part of a character, as emoji and Chinese often give.

Alone, such a token shows its bytes, as in `<0xF0><0x9F>`. Beside its neighbours it shows the
character and which of its parts it holds, as in `😀[1/2]`.
"""

import re
from collections.abc import Sequence
from itertools import groupby

_BYTE = re.compile(r"<0x([89A-F][0-9A-F])>")
_LOOSE = re.compile("[\udc80-\udcff]")  # how "surrogateescape" keeps a byte that is not text
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level vocabularies write a visible byte as itself, and the others from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}


def spell_piece(piece: str) -> str:
    """The text of a vocabulary entry that does not decode to whole characters."""
    if _BYTE.fullmatch(piece) or not set(piece) <= _BYTE_OF.keys():
        return piece
    return _spell(_decode(bytes(map(_BYTE_OF.__getitem__, piece))))


def join_tokens(texts: Sequence[str]) -> str:
    """The text of consecutive tokens, with their bytes put together again."""
    return _spell(_decode(b"".join(map(_bytes, texts))))


def in_context(texts: Sequence[str]) -> list[str]:
    """Consecutive tokens' texts, with the character in place of bytes wherever it is whole."""
    if not any(map(_BYTE.search, texts)):
        return list(texts)
    parts = [_bytes(text) for text in texts]
    owners = [token for token, part in enumerate(parts) for _ in part]
    labels, start = [""] * len(texts), 0
    for character in _decode(b"".join(parts)):
        end = start + len(character.encode(errors="surrogateescape"))
        tokens = [token for token, _ in groupby(owners[start:end])]
        for number, token in enumerate(tokens, 1):
            labels[token] += _spell(character) + f"[{number}/{len(tokens)}]" * (len(tokens) > 1)
        start = end
    return labels


def _bytes(text: str) -> bytes:
    loose = _BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), text)
    return loose.encode(errors="surrogateescape")


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _spell(text: str) -> str:
    return _LOOSE.sub(lambda match: f"<0x{ord(match[0]) - 0xDC00:02X}>", text)
