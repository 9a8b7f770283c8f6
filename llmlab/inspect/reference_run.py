"""Runs a prompt in float32 with `eager`, for `headroom` and `repair`."""

from dataclasses import replace

from torch import Tensor

from llmlab.inspect.reruns import passes_of
from llmlab.models.engine.chunking import Listener, in_chunks
from llmlab.models.engine.private import Snapshot, reference_settings
from llmlab.models.forward.state import new_states
from llmlab.models.generation.run import Run
from llmlab.models.program.events import Batch, Observer
from llmlab.models.program.hooks import hooks_by_site
from llmlab.models.program.program import Program
from llmlab.models.program.settings import Settings


def reference_run(
    source: Snapshot,
    run: Run,
    observer: Observer | None = None,
    listener: Listener | None = None,
    formats_of: Settings | None = None,
) -> tuple[list[Batch], list[Tensor]]:
    """The passes of `run`, and their logits. It may quantise weights as other settings do.

    A long prompt's attention scores are made in chunks, which go to `listener`, not to `observer`.
    """
    settings = reference_settings(source.spec.n_blocks)
    program = Program(source.spec, replace(settings, formats=(formats_of or settings).formats))
    states = new_states(source.spec, run.cache_limit)
    hooked = hooks_by_site(source.hooks, program, strict=False)

    def forward(batch: Batch) -> Tensor:
        return source.forward(in_chunks(program, batch, hooked, listener), batch, states, observer)

    passes = list(passes_of(run, forward))
    return [step.batch for step in passes], [step.logits for step in passes]
