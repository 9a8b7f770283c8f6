"""How results spell their numbers and names."""

import math
import re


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


def file_stem(name: str) -> str:
    last = re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    return re.sub(r"[^\w.]+", "-", last).strip("-.")[:60] or "llmlab"
