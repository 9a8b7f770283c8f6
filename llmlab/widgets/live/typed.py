"""Reads what is typed into the views' fields. An error starts with the field's label."""

from collections.abc import Iterator
from contextlib import contextmanager

from llmlab.errors import LlmlabError, whole_number
from llmlab.sizes import parse_size

_SURELY_BYTES = 2**19  # a smaller bare number could be a device's size in MiB or GiB


def read_number(text: str) -> int | str:
    """A whole number, or else the text as an error should quote it."""
    digits = text.strip().replace(",", "").replace("_", "")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else text[:40]


def read_count(label: str, text: str, most: int | None) -> int:
    return whole_number(label, read_number(text), 1, most or 2**31)


def read_size(label: str, text: str) -> int:
    text = text.strip()
    try:
        size = parse_size(text)
    except LlmlabError:
        advice = "Type one such as 200 MiB or 16 GB."
        raise LlmlabError(f"{label}: {text!r:.40} is not a size. {advice}") from None
    if not text[-1].isalpha() and size < _SURELY_BYTES:
        raise LlmlabError(f"{label} needs a unit, as in {text} MiB or {text} GiB.")
    return size


@contextmanager
def about_field(label: str) -> Iterator[None]:
    try:
        yield
    except LlmlabError as error:
        raise LlmlabError(f"{label}: {error}") from None
