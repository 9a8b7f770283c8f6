"""`llmlab.widgets.Verdict`."""

import statistics
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from llmlab import colours, markup
from llmlab.errors import LlmlabError
from llmlab.inspect.repairing.repair import find_repair
from llmlab.inspect.repairing.result import Repair
from llmlab.inspect.trace import Trace
from llmlab.models.sampling import Sampling
from llmlab.sizes import format_size
from llmlab.widgets.live.bench import Bench
from llmlab.widgets.live.hub import error_words
from llmlab.widgets.live.worker import Cancelled
from llmlab.widgets.view import ModelView, clip, module
from llmlab.widgets.words import change_words, progress_words

_CAUSES = {
    "overflow": "Overflow",
    "weights": "Bad weight",
    "hook": "Bad hook",
    "transfer": "Bad transfer",
    "undefined": "Undefined op",
    "kernel": "Kernel fault",
}


class Verdict(ModelView):
    """Where the run goes wrong and why, with Repair, Pin and Undo."""

    _esm = module("verdict")
    _needs_run = True
    _by_arguments = {"undo": ("click",)}  # two clicks undo two changes
    _fix: Repair | None = None
    _search: str | None = None  # what is being tried
    _version = -1  # of the bench, when the search began

    def _state(self) -> dict[str, Any]:
        bench, runner = self._hub, self._hub.runner
        if self._version != bench.version:
            self._fix = self._search = None
        undo = change_words(bench.model.settings, bench.history[-1]) if bench.history else None
        return {
            **self._judgement(),
            "stale": runner.stale,
            "ready": runner.current is not None and not runner.running,
            "can_repair": runner.trace is not None and not runner.running,
            "pinned": bench.pinned,
            "against": self._against(),
            "undo": undo and clip(undo, 300),
            "search": self._search and clip(self._search, 200),
            "fix": self._proposal(),
        }

    def _judgement(self) -> dict[str, Any]:
        runner, trace = self._hub.runner, self._hub.runner.current
        if runner.running and runner.stale:
            return _said("none", "Running", f"{progress_words(self._hub)}…")
        if trace is None:
            if runner.error:
                return _said("doubt", "No verdict", runner.error)
            return _said("none", "No verdict", "Nothing has run under these settings. Press Run.")
        notes = trace._notes() + [runner.error] * bool(runner.error)
        if trace.onset is not None:
            return _said("bad", _CAUSES.get(trace.onset.cause, "Onset"), trace._verdict(), notes)
        if trace._mood() == "doubt":
            label = "Absorbed" if trace._complete else "No verdict"
            return _said("doubt", label, trace._verdict(), notes)
        label = "Finite so far" if trace._planned else "All finite"
        return _said("good", label, notes[0] if notes else "", notes[1:])

    def _against(self) -> dict[str, Any] | None:
        bench, trace = self._hub, self._hub.runner.trace
        if (difference := bench.difference) is None or trace is None or bench.baseline is None:
            return None
        pair = bench.baseline, trace
        texts = [str(t.text) if bench.model.tokenizer else str(t.token_ids) for t in pair]
        same = len(list(takewhile(lambda ab: ab[0] == ab[1], zip(*texts, strict=False))))
        changes = change_words(*(each._steps[-1].settings for each in pair))
        return {
            "kl": difference.words(),
            "changes": clip(changes, 300),
            "shared": clip(texts[0][:same], 300),
            "rests": [clip(text[same:], 300) for text in texts],
            "rows": [_figures(each) for each in pair],
        }

    def _proposal(self) -> dict[str, Any] | None:
        if (fix := self._fix) is None:
            return None
        summary, *calls = repr(fix).removeprefix("# ").split("\n")
        trace = self._hub.runner.trace
        if fix.found and not fix.changes and trace is not None and trace.onset is not None:
            summary = (
                f"No proposal. Run again under the present settings, this is finite and close to "
                f"float32 (KL {fix.kl:.2g}), so the search has nothing to go by."
            )
        return {"summary": clip(summary), "calls": [clip(call, 600) for call in calls[:40]]}

    def _on_repair(self) -> None:
        trace = self._hub.runner.trace
        if trace is None:
            raise LlmlabError("There is no run to repair. Press Run.")
        self._fix, self._search, self._version = None, "Starting", self._hub.version
        job = partial(self._repair, trace)
        self._hub.worker.submit((id(self), "search"), job, heavy=True)

    def _repair(self, trace: Trace) -> None:
        bench, tried = self._hub, 0

        def tick(words: str) -> None:
            nonlocal tried
            bench.worker.breathe()
            if self._search is None or self._version != bench.version:
                raise Cancelled
            tried += 1
            self._search = f"Run {tried}: {words}"
            self._sync()

        # As one prompt, the run's tokens take each candidate a single pass.
        model, request = bench.model, bench.runner.request
        ids = torch.cat([step.ids for step in trace._steps], 1)
        try:
            again = request.prompt(model), request.max_new_tokens, bench.runner.sampling
            judged = partial(model._run, ids, 0, Sampling())
            self._fix = find_repair(model, judged, partial(model._run, *again), tick)
        except Exception as error:
            self._notice = error_words(error)
        self._search = None
        bench.refresh()

    def _on_apply(self) -> None:
        fix, self._fix = self._fix, None
        if fix is None or fix.settings is None or self._version != self._hub.version:
            raise LlmlabError("The model has changed since that proposal. Press Repair again.")
        self._hub.model.apply(fix.settings)

    def _on_discard(self) -> None:
        self._fix = self._search = None

    def _on_pin(self) -> None:
        if self._hub.runner.running:
            raise LlmlabError("A run can be pinned once it has ended. Wait, or press Stop.")
        self._hub.pin(self._require_trace())

    def _on_unpin(self) -> None:
        self._hub.pin(None)

    def _on_undo(self, click: object = None) -> None:
        self._hub.undo()

    def _still(self) -> str:
        return still_of_run(self._hub) or self._require_trace()._verdict_html()


def still_of_run(bench: Bench) -> str:
    """What a saved notebook says in place of a run, if there is none to show."""
    runner = bench.runner
    if runner.current is not None:
        return ""
    return markup.verdict(runner.error or "Nothing has run under these settings", colours.GREY)


def _said(mood: str, label: str, sentence: str, notes: list[str] | None = None) -> dict[str, Any]:
    notes = [clip(note) for note in notes or []]
    return {"mood": mood, "label": label, "sentence": clip(sentence), "notes": notes}


def _figures(trace: Trace) -> dict[str, str]:
    seconds = [sum(times.total for times in step.times.values()) for step in trace._steps]
    devices = trace._steps[-1].settings.placement._devices
    held = sum(n.cache + n.weights * bool(devices[u].home) for u, n in trace._sizes.items())
    onset = trace.onset
    outcome = "finite so far" if trace._planned else "finite" if trace._complete else "kernel error"
    return {
        "verdict": f"{onset.kind} at {onset.site}" if onset else outcome,
        "prompt": f"{1e3 * seconds[0]:,.0f} ms",
        "token": f"{1e3 * statistics.median(seconds[1:]):,.1f} ms" if seconds[1:] else "none",
        "memory": format_size(held),
    }
