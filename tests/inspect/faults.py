"""Faults that lie between ops, for the tests and the campaign."""

from contextlib import contextmanager

import llmlab


def reusing(op):
    """A right kernel, but for returning the same buffer for every result of one shape."""
    right, buffers = llmlab.kernels.get(op), {}

    def kernel(*args, **options):
        out = right(*args, **options)
        return buffers.setdefault((out.shape, out.dtype), out).copy_(out)

    return kernel


def scribbling(when):
    """A `linear` that scales its weight behind PyTorch's back, "before" or "after" it uses it."""

    def kernel(x, weight, bias):
        if when == "before":
            weight.data.mul_(1.5)
        out = llmlab.kernels.get("linear")(x, weight, bias)
        if when == "after":
            weight.data.mul_(1.5)
        return out

    return kernel


def keeping_state(op):
    """A right kernel for a recurrent op, and a list that gets each state that it fills."""
    right, left = llmlab.kernels.get(op), []

    def kernel(*args, **options):
        left.append(args[-1])
        return right(*args, **options)

    return kernel, left


@contextmanager
def spoiling(model, kept_at, written_at, write):
    """One hook keeps a site's tensor, and a later one passes that to `write`."""
    kept = []

    def later(x, site):
        write(kept.pop())

    with model.hook(kept_at, lambda x, site: kept.append(x)), model.hook(written_at, later):
        yield
