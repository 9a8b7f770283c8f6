"""`llmlab.repair`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from llmlab.errors import LlmlabError, flag, is_number
from llmlab.inspect.auditing.audit import audit
from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.records.divergence import NOTABLE_KL
from llmlab.inspect.records.repair import Repair
from llmlab.inspect.records.scope import edited_weights_note
from llmlab.inspect.reference_run import reference_run
from llmlab.inspect.repairing.proof import Proof, prove
from llmlab.inspect.repairing.search import Search
from llmlab.inspect.reruns import Trials, is_finite
from llmlab.inspect.tracing.reproduce import literal
from llmlab.inspect.tracing.tracing import check_model
from llmlab.inspect.wording import spell_kl
from llmlab.models.engine.private import Snapshot
from llmlab.models.engine.room import check_room
from llmlab.models.generation.prompts import PromptLike
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import Model, engine_of, start_run
from llmlab.placement.memory import reporting_no_memory
from llmlab.progress import Tick, progress_line

_MOST_QUOTED = 60  # characters of the prompt


def repair(
    model: Model,
    prompt: PromptLike,
    *,
    max_kl: float = NOTABLE_KL,
    max_new_tokens: int = 0,
    progress: bool = True,
) -> Repair:
    """Find cheap kernels, dtypes and formats that make the run finite and close to float32.

        fix = llmlab.repair(model, "Hello")
        model.apply(fix.settings)

    Every candidate is run, on the prompt and on the reference's next `max_new_tokens`. The result
    is also finite on the tokens that it generates itself, no kernel in it is at fault there, and no
    part of it can be left out. The model stays as it was, also after an interrupt.
    """
    check_model("repair", model)
    if not is_number(max_kl) or not 0 <= max_kl < math.inf:
        raise LlmlabError(f"max_kl must be a finite number of 0 or more, not {max_kl!r}.")
    with progress_line("repair", " tasks", flag("progress", progress)) as tick:
        return find_repair(model, Aim(prompt, max_new_tokens, max_kl=float(max_kl)), tick)


class Aim(NamedTuple):
    """The run that a repair is for."""

    prompt: PromptLike
    max_new_tokens: int
    sampling: Sampling = Sampling()
    max_kl: float = NOTABLE_KL
    tokens: Tensor | None = None  # on which to measure KL, in place of the reference's own
    faults: Sequence[Fault] = ()  # that are known already


@reporting_no_memory("repair", "Use fewer tokens.")
def find_repair(model: Model, aim: Aim, tick: Tick) -> Repair:
    engine = engine_of(model)
    start = partial(start_run, model, aim.prompt, aim.max_new_tokens, aim.sampling)
    tick("the reference")
    judged = start if aim.tokens is None else partial(start_run, model, aim.tokens, 0, Sampling())
    with judged() as run, engine.locked():
        check_room(engine.program.units.values(), len(run.prompt.rows), run.prompt.length)
        batches, wanted = reference_run(Snapshot(engine, live=False), engine.program, run)
        if not is_finite(wanted, batches):
            return _failure(math.inf, _why_not_finite(model))
        trials = Trials(Snapshot(engine, live=True), batches, wanted)
        search = Search(engine, trials, aim.max_kl, tick)
    search.rule_out(aim.faults)
    found = search.run(partial(prove, model, start, tick))

    before = search.kl(frozenset())
    if found is None:
        return _failure(before, _why_not_found(search, aim.max_kl, bool(engine.hooks)))
    edits, proof = found
    return Repair(
        settings=search.settings(edits),
        changes=search.changes(edits),
        kl=search.kl(edits),
        kl_before=before,
        extra_bytes=search.extra_bytes(edits),
        holds_for=_scope(aim, proof),
        _tightest=proof.tightest,
        _faults=[str(fault) for fault in search.faults_in(frozenset())],
        _unmeasured=edited_weights_note(model),
    )


def _scope(aim: Aim, proof: Proof) -> str:
    """`"Hello" (2 tokens) and 16 new tokens`."""
    rows, length = proof.batches[0].ids.shape
    if isinstance(aim.prompt, str):
        words = literal(aim.prompt[:_MOST_QUOTED] + "…" * (len(aim.prompt) > _MOST_QUOTED))
    else:
        words = "the given prompt" if rows == 1 else f"the {rows} given prompts"
    words += f" ({'up to ' * (rows > 1)}{length:,} token{'s' * (length > 1)})"
    if not aim.max_new_tokens:
        return f"{words}, with no new tokens"
    count = len(proof.batches)
    seed = f", sampled with seed {aim.sampling.seed}" if aim.sampling.temperature else ""
    return f"{words} and {count:,} new token{'s' * (count > 1)}{seed}"


def _why_not_found(search: Search, max_kl: float, hooked: bool) -> str:
    best = min(search.tried, key=search.kl)
    if search.kl(best) <= max_kl:
        reason = (
            f"all that come close to float32 keep a faulty kernel. {search.faults_in(best)[0]}."
        )
    else:
        reason = (
            f"the best of {len(search.tried)} runs was {spell_kl(search.kl(best))}, and the aim is "
            f"{max_kl:g}."
        )
    if hooked:
        reason += " A hook is attached, and the reference runs without it."
    if search.obstacle:
        reason += f" Some settings were ruled out. {search.obstacle}"
    return reason


def _failure(kl: float, reason: str) -> Repair:
    return Repair(settings=None, changes=[], kl=kl, kl_before=kl, extra_bytes=0, reason=reason)


def _why_not_finite(model: Model) -> str:
    words = "the run is not finite even in float32 with eager."
    for problem in audit(model, dtype="float32").problems:
        if problem.problem != "all zero":
            return f"{words} The weight {problem}. Restore the checkpoint, or set model.weights."
    return f"{words} llmlab.trace says where that starts."
