"""`llmlab.repair`."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from torch import Tensor

from llmlab.errors import KernelError, LlmlabError, is_number
from llmlab.inspect.audit import audit
from llmlab.inspect.divergence import NOTABLE_KL
from llmlab.inspect.repairing.result import Repair
from llmlab.inspect.repairing.search import Search
from llmlab.inspect.tracing import check_model
from llmlab.inspect.trials import Trials, is_finite, passes_of, reference_run
from llmlab.inspect.words import spell_kl
from llmlab.models.cache import new_caches
from llmlab.models.engine import Engine
from llmlab.models.events import Batch
from llmlab.models.generation import Run
from llmlab.models.model import Model
from llmlab.models.private import Snapshot
from llmlab.models.program import Program
from llmlab.models.prompts import PromptLike
from llmlab.models.sampling import Sampling
from llmlab.models.settings import Settings
from llmlab.progress import Tick, progress_line


def repair(
    model: Model,
    prompt: PromptLike,
    *,
    max_kl: float = NOTABLE_KL,
    max_new_tokens: int = 0,
    progress: bool = True,
) -> Repair:
    """Find a cheap change of kernels and dtypes that makes the run finite and close to float32.

        fix = llmlab.repair(model, "Hello")
        model.apply(fix.settings)

    Every candidate is run, on the prompt and on the reference's next `max_new_tokens`. The result
    is also finite on the tokens that it generates itself, and no part of it can be left out. The
    model stays as it was, also after an interrupt.
    """
    check_model("repair", model)
    if not is_number(max_kl) or not 0 <= max_kl < math.inf:
        raise LlmlabError(f"max_kl must be a finite number of 0 or more, not {max_kl!r}.")
    with progress_line("repair", " runs", progress) as tick:
        start = partial(model._run, prompt, max_new_tokens, Sampling())
        return find_repair(model, start, start, tick, float(max_kl))


def find_repair(
    model: Model,
    judged: Callable[[], Run],
    generated: Callable[[], Run],
    tick: Tick,
    max_kl: float = NOTABLE_KL,
) -> Repair:
    """Each starts a run: the one whose KL is `judged`, and the one that must then be finite."""
    engine = model._engine
    tick("the reference")
    with judged() as run, engine.locked():
        batches, wanted = reference_run(Snapshot(engine, live=False), run)
        if not is_finite(wanted, batches):
            return _failure(math.inf, _why_not_finite(model))
        trials = Trials(Snapshot(engine, live=True), batches, wanted)
        search = Search(engine, trials, max_kl, tick)
    edits = search.run(partial(_own_tokens, engine, generated, tick))

    before = search.tried[frozenset()]
    if edits is None:
        best = min(search.tried.values())
        reason = (
            f"the best of {len(search.tried)} runs was {spell_kl(best)}, and the aim is {max_kl:g}."
        )
        if engine.hooks:
            reason += " A hook is attached, and the reference runs without it."
        if search.obstacle:
            reason += f" Some settings were ruled out. {search.obstacle}"
        return _failure(before, reason)
    return Repair(
        settings=search.settings(edits),
        changes=search.changes(edits),
        kl=search.tried[edits],
        kl_before=before,
        extra_bytes=search.extra_bytes(edits),
    )


def _own_tokens(
    engine: Engine, start: Callable[[], Run], tick: Tick, settings: Settings
) -> Trials | None:
    """The passes of a run under `settings`, if they fail. Its tokens are not the reference's."""
    source, program = Snapshot(engine, live=True), Program(engine.spec, settings)
    batches: list[Batch] = []
    with start() as run:
        if run.max_new_tokens < 2:  # it takes in no token of its own
            return None
        caches = new_caches(engine.spec.n_blocks, run.cache_limit)

        def forward(batch: Batch) -> Tensor:
            batches.append(batch)
            tick(f"its own text, step {batch.step}")
            with engine.locked():
                return source.forward(program, batch, caches)

        with suppress(KernelError):
            if all(is_finite([logits], [batch]) for batch, logits in passes_of(run, forward)):
                return None
    return Trials(source, batches, None)


def _failure(kl: float, reason: str) -> Repair:
    return Repair(settings=None, changes=[], kl=kl, kl_before=kl, extra_bytes=0, reason=reason)


def _why_not_finite(model: Model) -> str:
    words = "the run is not finite even in float32 with eager."
    for problem in audit(model, dtype="float32").problems:
        if problem.problem != "all zero":
            return f"{words} The weight {problem}. Restore the checkpoint, or set model.weights."
    return f"{words} llmlab.trace says where that starts."
