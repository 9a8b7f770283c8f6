"""The KL of a model under other settings, from runs that leave the live model as it is."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from llmlab.inspect.comparing.references import LiveReference
from llmlab.inspect.records.divergence import kl_by_token
from llmlab.models.engine.chunking import in_chunks
from llmlab.models.engine.private import Held
from llmlab.models.forward.state import new_states
from llmlab.models.program.events import Batch
from llmlab.models.program.hooks import hooks_by_site
from llmlab.placement.units import describe_unit
from llmlab.progress import Tick


def total_kl(
    run: LiveReference, reference: LiveReference, batches: Sequence[Batch], tick: Tick
) -> float:
    """The sum over all tokens. It is infinite if the run is not finite."""
    pairs = zip(_logits(run, batches, tick), _logits(reference, batches, tick), strict=True)
    return math.fsum(float(kl_by_token(ours, theirs).sum()) for ours, theirs in pairs)


def _logits(side: LiveReference, batches: Sequence[Batch], tick: Tick) -> Iterator[Tensor]:
    """Each unit's weights are read and rounded once for all of the prompts."""
    source, program = side.source, side.program
    hooked = hooks_by_site(source.hooks, program, strict=False)
    streams: dict[int, Tensor] = {}
    for unit in program.units:
        tick(f"measuring {describe_unit(unit)}")
        held = Held()
        for index, batch in enumerate(batches):
            own = in_chunks(program, batch, hooked, None) if side.plain else program
            states, x = new_states(source.spec, 0, [unit]), streams.pop(index, None)
            out = source.run(own, [unit], batch, x, states, None, held)
            if unit == "head":
                yield out
            else:
                streams[index] = out
