"""Runs a prompt in float32 with `eager`, for `headroom` and `repair`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from llmlab.inspect.reruns import passes_of
from llmlab.models.engine.chunking import Scores, in_chunks
from llmlab.models.engine.private import Held, Snapshot, reference_settings
from llmlab.models.forward.state import State, new_states
from llmlab.models.generation.run import Run
from llmlab.models.program.events import Batch, Observer
from llmlab.models.program.hooks import hooks_by_site
from llmlab.models.program.program import Program
from llmlab.models.program.settings import Settings
from llmlab.placement.units import Unit

Scored = Callable[[Any, Scores], None]  # a method of the observer's class


def reference_run(
    source: Snapshot,
    beside: Program,
    run: Run,
    observer: Observer | None = None,
    scored: Scored | None = None,
    formats_of: Settings | None = None,
) -> tuple[list[Batch], list[Tensor]]:
    """The passes of `run`, and their logits. It may quantise weights as other settings do.

    Each unit runs on the machine where `beside` has it. A long prompt's attention scores are made
    in chunks, which the observer is given through `scored`, and not as calls.
    """
    settings = reference_settings(source.spec.n_blocks)
    program = Program(source.spec, replace(settings, formats=(formats_of or settings).formats))
    states = new_states(source.spec, run.cache_limit)
    chunking = _Chunking(source, scored)
    chunking.stay_beside(beside)
    forward = partial(chunking.forward, program, states=states, observer=observer)
    passes = list(passes_of(run, forward))
    return [step.batch for step in passes], [step.logits for step in passes]


class _Chunking(Snapshot):
    def __init__(self, source: Snapshot, scored: Scored | None) -> None:
        vars(self).update(vars(source))
        self._scored = scored

    def run_here(
        self,
        program: Program,
        units: Sequence[Unit],
        batch: Batch,
        x: Tensor | None,
        states: Mapping[Unit, State],
        observer: Observer | None,
        held: Held | None,
    ) -> Tensor:
        hooked = hooks_by_site(self.hooks, program, strict=False)
        listener = partial(self._scored, observer) if self._scored else None
        chunked = in_chunks(program, batch, hooked, listener)
        return super().run_here(chunked, units, batch, x, states, observer, held)
