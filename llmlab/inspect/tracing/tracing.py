"""`llmlab.trace`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from functools import cache, partial
from typing import Any

from torch import nn

from llmlab.errors import KernelError, LlmlabError, NodeError, unknown
from llmlab.inspect.archive import library_versions
from llmlab.inspect.records.record import Origin, UnitBytes
from llmlab.inspect.tracing import keeping
from llmlab.inspect.tracing.recorder import Recorder
from llmlab.inspect.tracing.trace import Trace
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.models.checkpoint.hub.repository import commit_of
from llmlab.models.generation.prompts import PromptLike, plain
from llmlab.models.generation.run import Run
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import Model, engine_of, internals_of, start_run, token_text_of
from llmlab.models.program.events import Call
from llmlab.models.program.hooks import Selection
from llmlab.nodes.cluster import differing_versions
from llmlab.placement.placement import nodes_of
from llmlab.placement.units import Unit
from llmlab.progress import progress_line

# What the Lab and the command line run, unless they are told otherwise.
USUAL_PROMPT, USUAL_LENGTH = "This is a description of what a banana is:", 16
_FOR_MODULES = (
    " To judge a transformers model, also one that is adapted or quantised, use "
    "llmlab.verify(module, checkpoint, prompt). For any module, llmlab.diff(module, reference, "
    "inputs) finds where two versions differ, and llmlab.watch finds a NaN."
)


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
    with start_run(model, prompt, max_new_tokens, sampling_of(sampling, "keep")) as run:
        tracing = Tracing(model, prompt, run, keep)
        with progress_line("trace", " tokens", total=run.max_new_tokens) as tick:
            while not tracing.ended:
                tick("")
                tracing.advance()
        return tracing.result()


def check_model(call: str, model: object) -> None:
    if not isinstance(model, Model):
        hint = _FOR_MODULES if isinstance(model, nn.Module) else ""
        raise LlmlabError(
            f"{call} takes a model from llmlab.load, not a {type(model).__name__}.{hint}"
        )


def sampling_of(given: Mapping[str, Any], other_option: str) -> Sampling:
    """From a call's spare keywords. A misspelt one may have been meant for `other_option`."""
    options = [field.name for field in fields(Sampling)]
    for name in given.keys() - set(options):
        raise unknown("option", name, ["max_new_tokens", other_option, *options])
    return Sampling(**given)


class _Interruptible(Recorder):
    """Calls `between_units`, which may raise, at the first site of each unit."""

    between_units: Callable[[], None]

    def computed(self, call: Call, hooked: bool) -> None:
        if call.opens_unit:
            self.between_units()
        super().computed(call, hooked)

    def deputy(self, units: Sequence[Unit]) -> Recorder:
        self.between_units()
        return super().deputy(units)


class Tracing:
    """A trace in the making, one pass at a time. `between_units` may raise to cut a pass short."""

    def __init__(
        self,
        model: Model,
        prompt: PromptLike,
        run: Run,
        keep: str | Sequence[str] | None,
        between_units: Callable[[], None] = lambda: None,
    ) -> None:
        self.ended = False
        self._model, self._prompt, self._run = model, prompt, run
        self._selection, kept_bytes = None, 0
        engine = engine_of(model)
        if keep is not None and (not isinstance(keep, list | tuple) or keep):
            self._selection = Selection(keep, engine.program)
            names, passes = self._selection.resolve(engine.program), max(run.max_new_tokens, 1)
            kept_bytes = keeping.check_room(names, engine.program, *extent(run), passes)
        self._text = cache(token_text_of(model))
        self._recorder = _Interruptible(engine.store, self._text, self._selection, kept_bytes)
        self._recorder.between_units = between_units
        tracker = self._recorder.tracker
        forward = partial(
            run.forward, observer=self._recorder, selection=self._selection, last_only=True
        )
        self._passes = run.steps(forward, lambda *_: not tracker.spoiled)

    def advance(self) -> None:
        """One pass. After an error no other may follow, but `result` has the earlier ones."""
        run, recorder = self._run, self._recorder
        n_steps, onsets = len(recorder.steps), list(recorder.tracker.onsets)
        try:
            next(self._passes)
        except (KernelError, NodeError) as error:
            self.ended = True
            if recorder.steps:
                recorder.flush()
                error.trace = self.result(complete=False)
            raise
        except BaseException:
            del recorder.steps[n_steps:]
            recorder.tracker.onsets[:] = onsets
            raise
        self.ended = run.ended

    def result(self, *, complete: bool = True) -> Trace:
        """The passes so far. Before the end, that is the trace of a shorter run."""
        model, run, recorder = self._model, self._run, self._recorder
        ids = {i for step in recorder.steps for row in step.ids.tolist() for i in row}
        engine, units = engine_of(model), recorder.program.units
        weights = engine.weight_bytes(units.values())
        states = {unit: state.nbytes for unit, state in run.states.items()}
        length = run.max_new_tokens if self.ended else len(recorder.steps)
        options = {"max_new_tokens": length, **asdict(run.sampling)}
        if not self.ended:
            options["planned"] = run.max_new_tokens
        record = TraceRecord(
            name=model.name,
            origin=origin_of(model, self._prompt, options),
            steps=list(recorder.steps),
            sites=dict(recorder.sites),
            onsets=list(recorder.tracker.onsets),
            generations=run.generations() if self.ended else run.so_far(),
            seed=run.sampling.seed,
            token_texts={i: self._text(i) if model.tokenizer else f"#{i}" for i in ids},
            sizes={
                unit: UnitBytes(n, states.get(unit, 0), engine.expert_bytes(units[unit]))
                for unit, n in weights.items()
            },
            complete=complete,
        )
        return Trace(record)


def extent(run: Run) -> tuple[int, int]:
    """The rows of a run, and the most tokens that each takes in."""
    return len(run.prompt.rows), run.prompt.length + max(run.max_new_tokens - 1, 0)


def origin_of(model: Model, prompt: PromptLike, options: dict[str, Any]) -> Origin:
    checkpoint = {
        "name": model.name,
        "family": engine_of(model).spec.family,
        "revision": commit_of(model.path),
        "edited": ", ".join(engine_of(model).store.overlay) or None,
    } | internals_of(model).made_from
    if engine_of(model).hooks:
        options = options | {"hooked": True}
    on_nodes = {
        f"{name} on node {node}": version
        for node, differing in differing_versions(nodes_of(model.placement)).items()
        for name, version in differing.items()
    }
    return Origin(plain(prompt), checkpoint, library_versions() | on_nodes, options)
