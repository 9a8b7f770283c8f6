"""Comparisons of known shape, for the tests of their verdicts and displays."""

import math
from dataclasses import replace
from fnmatch import fnmatch

from llmlab.inspect.comparing.comparison import as_comparison, comparison_record


def spoil(model, site, token, change, row=0):
    """A hook that adds `change` to channel 3 of one token, in head 1 if there are heads."""

    def hook(x, name):
        if x.shape[-2] > token:
            x[(row, 1, token, 3) if x.ndim == 4 else (row, token, 3)] += change

    return model.hook(site, hook)


def recorded(result, *patterns, **changes):
    """As if another engine had made the run, and recorded only the sites that match."""
    record = comparison_record(result)
    steps = [
        {
            name: found._replace(backend="port", device="")
            for name, found in step.items()
            if any(fnmatch(name, pattern) for pattern in patterns)
        }
        for step in record.steps
    ]
    if "logits" not in steps[0]:
        changes = {"kl": math.nan, "top1": math.nan, "positions": [], **changes}
    return as_comparison(replace(record, steps=steps, **changes))
