"""How long a node may go without progress."""

import math
import os

from llmlab.errors import LlmlabError

VARIABLE, _USUAL_SECONDS = "LLMLAB_RAY_TIMEOUT", 60


def patience() -> float:
    """The seconds without progress after which a node is taken to hang."""
    text = os.environ.get(VARIABLE, str(_USUAL_SECONDS))
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise LlmlabError(f"{VARIABLE} must be a number of seconds above 0, not {text!r}.")
    return seconds
