"""The one loop over units. Every pass, of the live model or of a tool's private run, goes here."""

from collections.abc import Sequence

from torch import Tensor

from llmlab.errors import KernelError
from llmlab.models.architecture import decoder
from llmlab.models.forward import tape
from llmlab.models.forward.dispatch import Pass
from llmlab.models.forward.head import run_head
from llmlab.models.program.events import Summariser
from llmlab.placement.units import Unit


def run_stage(
    whole: Pass, units: Sequence[Unit], x: Tensor | None = None, *, last_only: bool = False
) -> Tensor:
    """Run consecutive units on `x`, which `embed` does without, and then commit their state.

    `last_only` says that the caller reads only the last token's logits.
    """
    end = whole.observer.end if isinstance(whole.observer, Summariser) else lambda: None
    try:
        index = 0
        while index < len(units):
            done, x = _next_units(whole, units, index, x, last_only)
            index += done
    except KernelError:
        end()
        raise
    finally:
        whole.tables.clear()
    end()  # it may ask for the pass to be run again
    for unit in units:
        if unit in whole.states:
            whole.states[unit].commit()
    assert x is not None
    return x


def _next_units(
    whole: Pass, units: Sequence[Unit], index: int, x: Tensor | None, last_only: bool
) -> tuple[int, Tensor]:
    """One unit, or as many as the fused path takes together. Gives their number and output."""
    spec, unit = whole.spec, units[index]
    m = whole.enter(unit)
    if x is None:
        return 1, decoder.embed(m, spec)
    x = m.receive(x)
    if not isinstance(unit, int):
        return 1, run_head(m, x, last_only=last_only)
    return tape.replay(m, x) or (1, decoder.block(m, spec, spec.blocks[unit], x))
