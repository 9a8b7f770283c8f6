"""Byte counts as people write and read them."""

import re

from llmlab.errors import LlmlabError, is_number

# A comma groups thousands only where it cannot be a decimal comma: before a point, or repeated.
_PLAIN = r"(?:\d{1,20}(?:\.\d*)?|\.\d+)(?:e\+?\d{1,2})?"
_GROUPED = r"\d{1,3}(?:(?:_\d{3}){1,6}|(?:,\d{3}){2,6}|(?:,\d{3}){1,6}\.\d+)"
_NUMBER = f"{_PLAIN}|{_GROUPED}"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgt])(?:(i)b?|b)|b|bytes)?", re.IGNORECASE)


def size_unit(n_bytes: float) -> tuple[int, str]:
    """The largest binary unit that is no more than `n_bytes`: its bytes and its name."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if abs(n_bytes) >= 2**power:
            return 2**power, unit
    return 1, "B"


def format_size(n_bytes: float) -> str:
    """`1536` as `"1.50 KiB"`."""
    scale, unit = size_unit(n_bytes)
    return f"{n_bytes / scale:,.{2 if scale > 1 else 0}f} {unit}"


def parse_size(size: object) -> int:
    """Bytes from a number, `"16GiB"` (powers of 1,024) or `"16 GB"` (powers of 1,000)."""
    if is_number(size):
        if size < 2**100 and not size < 0:  # NaN fails the first
            return int(float(size))
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        return int(float(number.replace(",", "")) * (1024 if binary else 1000) ** power)
    raise LlmlabError(
        f'{size!r:.80} is not a size. Give a number of bytes, or a text such as "1.5GiB" (powers '
        'of 1,024) or "1.5GB" (powers of 1,000).'
    )
