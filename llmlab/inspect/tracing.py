"""`llmlab.trace`."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor, nn

from llmlab.errors import KernelError, LlmlabError, unknown
from llmlab.inspect import keeping
from llmlab.inspect.files.archive import library_versions
from llmlab.inspect.record import Origin, UnitBytes
from llmlab.inspect.recorder import Recorder
from llmlab.inspect.trace import Trace
from llmlab.models.generation import Run
from llmlab.models.hooks import Selection
from llmlab.models.model import Model
from llmlab.models.prompts import PromptLike
from llmlab.models.sampling import Sampling


def trace(
    model: Model,
    prompt: PromptLike,
    *,
    max_new_tokens: int = 0,
    keep: str | Sequence[str] | None = None,
    **sampling: Any,
) -> Trace:
    """Run the model as `generate` would, with statistics at every site.

        run = llmlab.trace(model, "Hello", max_new_tokens=16, keep="blocks.*.resid_post")
        run.onset, run["blocks.3.resid_post"]

    It does not raise on NaN: it finishes that pass and stops. `keep` names the sites whose values
    to store, and `sampling` takes `generate`'s options.
    """
    check_model("trace", model)
    options = [field.name for field in fields(Sampling)]
    for name in sampling.keys() - set(options):
        raise unknown("option", name, ["max_new_tokens", "keep", *options])

    engine, tokenizer = model._engine, model.tokenizer
    with model._run(prompt, max_new_tokens, Sampling(**sampling)) as run:
        selection, kept_bytes = None, 0
        if keep is not None and (isinstance(keep, str) or keep not in ([], ())):
            program = engine.program
            selection = Selection(keep, program)
            tokens = run.prompt.length + max(run.max_new_tokens - 1, 0)
            kept_bytes = keeping.check_room(
                selection.resolve(program), program, len(run.prompt.rows), tokens
            )
        recorder = Recorder(
            engine.store,
            lambda i: tokenizer.decode([i]) if tokenizer else "",
            selection,
            kept_bytes,
        )
        try:
            while _advance(run, recorder, selection):
                pass
        except KernelError as error:
            recorder.flush()
            error.trace = _result(model, prompt, run, recorder, complete=False)
            raise
        return _result(model, prompt, run, recorder, complete=True)


def check_model(call: str, model: object) -> None:
    if not isinstance(model, Model):
        hint = " For any other module, use llmlab.watch." if isinstance(model, nn.Module) else ""
        raise LlmlabError(
            f"{call} takes a model from llmlab.load, not a {type(model).__name__}.{hint}"
        )


def _advance(run: Run, recorder: Recorder, selection: Selection | None) -> bool:
    logits = run.forward(recorder, selection)
    if run.finished or recorder.tracker.spoiled:
        return False
    run.sample(logits)
    return not run.finished


def _result(
    model: Model, prompt: PromptLike, run: Run, recorder: Recorder, *, complete: bool
) -> Trace:
    steps, tokenizer = recorder.steps, model.tokenizer
    ids = {token_id for step in steps for token_id in step.ids.flatten().tolist()}
    weights = model._engine.weight_bytes(recorder.program.units.values())
    return Trace(
        name=model.name,
        origin=_origin(model, prompt),
        steps=steps,
        sites=recorder.sites,
        onsets=recorder.tracker.onsets,
        generations=run.generations(),
        seed=run.sampling.seed,
        token_texts={i: tokenizer.decode([i]) if tokenizer else f"#{i}" for i in ids},
        sizes={
            unit: UnitBytes(n, run.caches[unit].nbytes if unit in run.caches else 0)
            for unit, n in weights.items()
        },
        complete=complete,
    )


def _origin(model: Model, prompt: PromptLike) -> Origin:
    checkpoint = {
        "name": model.name,
        "family": model._engine.spec.family,
        "revision": model.path.name if model.path.parent.name == "snapshots" else None,  # the hub's
        "edited": ", ".join(model._engine.store.overlay) or None,
    }
    if isinstance(prompt, Tensor):
        return Origin(prompt.tolist(), checkpoint, library_versions())
    return Origin(
        prompt if isinstance(prompt, str) else list(prompt), checkpoint, library_versions()
    )
