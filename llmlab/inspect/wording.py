"""How results spell their numbers and names."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence

import torch

from llmlab.dtypes import dtype_name
from llmlab.models.program.events import Batch
from llmlab.models.tokenizer.partial import in_context

_NEIGHBOURS = 3  # a character has at most four bytes, so its other tokens are this near


def spell(value: float) -> str:
    """A value for a sentence."""
    if math.isfinite(value):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return "NaN" if math.isnan(value) else f"{value:+}"


def exceeds(value: float, dtype: torch.dtype) -> str:
    """`about 69,400 exceeds float16's 65,504`."""
    largest = torch.finfo(dtype).max
    limit = f"{dtype_name(dtype)}'s {spell(largest)}" + (" in magnitude" if value < 0 else "")
    if abs(value) <= largest:
        return f"about {spell(value)} is within rounding error of {limit}"
    rounded = float(f"{value:.3g}")
    return f"about {spell(rounded if abs(rounded) > largest else value)} exceeds {limit}"


def percent(share: float) -> str:
    """`0.0123` as `"1.2%"`, with no exponent unless it is tiny."""
    if not math.isfinite(share):
        return "an unknown amount" if math.isnan(share) else "an infinite amount"
    value = 100 * share
    if value == 0 or not 1e-7 < value < 1e6:
        return f"{value:.2g}%"
    return f"{value:,.{max(0, 1 - math.floor(math.log10(value)))}f}%"


def spell_kl(kl: float) -> str:
    return f"KL {kl:.2g}" if math.isfinite(kl) else "not finite"


def distinct(names: Iterable[str]) -> str:
    """`float16 and float32`, however often each comes."""
    return " and ".join(dict.fromkeys(names))


def listed(names: Sequence[str]) -> str:
    """`a, b and c`."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0]


def token_words(batch: Batch, row: int, token: int, token_text: Callable[[int], str]) -> str:
    """Names one of a pass's tokens."""
    first = max(0, token - _NEIGHBOURS)
    near = batch.ids[row, first : token + _NEIGHBOURS + 1].tolist()
    text = in_context([token_text(token_id) for token_id in near])[token - first]
    return (
        (f"row {row}, " if len(batch.ids) > 1 else "")
        + f"token {batch.past + token}"
        + (f" {json.dumps(text, ensure_ascii=False)}" if text else "")
        + (" (run again at longrope's threshold)" if token < batch.repeated else "")
    )


def file_stem(name: str) -> str:
    last = re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    return re.sub(r"[^\w.]+", "-", last).strip("-.")[:60] or "llmlab"
