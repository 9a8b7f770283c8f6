"""The passes that made a run's states, so that they can be made again after a node has failed."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from torch import Tensor

from llmlab.models.engine.engine import Engine
from llmlab.models.engine.private import Snapshot
from llmlab.models.forward.state import State
from llmlab.models.program.events import Batch
from llmlab.models.program.hooks import Hook
from llmlab.models.program.program import Program
from llmlab.models.program.settings import Settings
from llmlab.models.weights.sharing import Overlay
from llmlab.placement.units import Unit
from llmlab.progress import progress_line


class Made(NamedTuple):
    """A pass, and all that decided its numbers."""

    batch: Batch  # without its padding, which grows with every pass
    settings: Settings
    overlay: Overlay
    hooks: list[Hook]

    @staticmethod
    def now(engine: Engine, batch: Batch) -> "Made":
        about = engine.settings, engine.store.overlay, list(engine.hooks)
        return Made(replace(batch, padding=None), *about)


def make_again(
    engine: Engine,
    passes: list[Made],
    states: Mapping[Unit, State],
    padding: Callable[[int], Tensor | None],
) -> None:
    """Each as it was, but on today's devices. `padding` gives that of so many tokens.

    They run one by one, since a single pass over all the tokens would round differently.
    """

    @cache
    def program_of(settings: Settings) -> Program:
        moved = replace(settings, placement=engine.settings.placement)
        return engine.program if moved == engine.settings else Program(engine.spec, moved)

    with engine.locked(), progress_line("rebuilding", " passes", total=len(passes)) as tick:
        for batch, settings, overlay, hooks in passes:
            tick("")
            padded = replace(batch, padding=padding(batch.past + batch.ids.shape[1]))
            program = program_of(settings)
            if (
                program is engine.program
                and overlay is engine.store.overlay
                and hooks == engine.hooks
            ):
                engine.forward(padded, states, last_only=True)
            else:
                source = Snapshot(engine, live=True)
                source.hooks, source.store.overlay = hooks, overlay
                source.forward(program, padded, states)
