"""Runs the head. Generation needs only the last token's logits, which a long prompt's would dwarf.

A product's bits depend on how many rows it has. So that a trace, which shows every token, samples
from the same bits as `generate`, a large head computes its last token separately in every pass.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmlab.models.architecture import decoder
from llmlab.models.forward.dispatch import UnitPass
from llmlab.models.program.program import Binding

MANY_LOGITS = 2**22  # for fewer, reading the head's weights twice would cost more than it saves


def run_head(m: UnitPass, x: Tensor, *, last_only: bool) -> Tensor:
    """With `last_only`, the result may be `[batch, 1, vocab]`."""
    whole, unit = m.whole, m.program
    rows, tokens, _ = x.shape
    kernels = {s.op: unit.kernel(s.op) for s in unit.sites.values() if s.op and s.op != "copy"}
    large = tokens > 1 and rows * tokens * whole.spec.vocab_size > MANY_LOGITS
    # A user's kernel is under test, so it gets the one call that a saved call can repeat.
    if large and all(kernel.ours for kernel in kernels.values()):
        if last_only and whole.observer is None and unit.unit not in whole.hooked_units:
            x = m.memory.take(x[:, -1:])
        else:
            apart = {
                op: Binding(replace(kernel, fn=partial(_last_token_apart, kernel.fn)), ())
                for op, kernel in kernels.items()
            }
            m.program = replace(unit, bindings={**unit.bindings, **apart})
    return decoder.head(m, whole.spec, x)


def _last_token_apart(fn: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any) -> Tensor:
    out = fn(x, *args, **options)
    # A fresh copy is aligned as in a pass over that token alone, and the BLAS's bits depend on it.
    out[:, -1:] = fn(x[:, -1:].clone(memory_format=torch.contiguous_format), *args, **options)
    return out
