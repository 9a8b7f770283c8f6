"""`llmlab.widgets.Verdict`."""

import statistics
from itertools import takewhile
from typing import Any

from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.check import Check
from llmlab.inspect.records.repair import notes_of, summary_of
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.placement.placement import devices_of, experts_device
from llmlab.sizes import format_size
from llmlab.widgets.judgement import Judgement, judgement, outcome
from llmlab.widgets.view import ModelView, clip, module
from llmlab.widgets.words import change_words


class Verdict(ModelView):
    """Whether the run's numbers are right, or else where and why not, with Repair, Pin and Undo."""

    _esm = module("verdict")
    _needs_run = _needs_check = True
    _by_arguments = {"undo": ("click",)}  # two clicks undo two changes

    def _state(self) -> dict[str, Any]:
        bench, runner, repairer = self._hub, self._hub.runner, self._hub.repairer
        undo = (
            change_words(bench, bench.model.settings, bench.history[-1]) if bench.history else None
        )
        said = judgement(bench)
        return {
            "mood": said.mood,
            "label": said.label,
            "sentence": clip(said.sentence),
            "notes": [clip(note) for note in said.notes],
            "checks": bench.checker.on,
            "checking": bench.checker.progress,
            "stale": runner.stale,
            "ready": runner.current is not None and not runner.running,
            "can_repair": runner.trace is not None and not runner.running,
            "pinned": bench.pinned,
            "against": self._against(),
            "undo": undo and clip(undo, 300),
            "search": repairer.trying and clip(repairer.trying, 200),
            "fix": self._proposal(said),
        }

    def _against(self) -> dict[str, Any] | None:
        bench, trace = self._hub, self._hub.runner.trace
        if (difference := bench.difference) is None or trace is None or bench.baseline is None:
            return None
        pair = bench.baseline, trace
        texts = [str(t.text) if bench.model.tokenizer else str(t.token_ids) for t in pair]
        same = len(list(takewhile(lambda ab: ab[0] == ab[1], zip(*texts, strict=False))))
        changes = change_words(bench, *(each.steps[-1].settings for each in pair))
        return {
            "kl": difference.words(),
            "changes": clip(changes, 300),
            "shared": clip(texts[0][:same], 300),
            "rests": [clip(text[same:], 300) for text in texts],
            "rows": [_figures(each, bench.checker.of(each)) for each in pair],
        }

    def _proposal(self, said: Judgement) -> dict[str, Any] | None:
        repairer = self._hub.repairer
        if repairer.error:
            return {
                "summary": clip(f"The search failed. {repairer.error}"),
                "notes": [],
                "calls": [],
            }
        if (fix := repairer.proposal) is None:
            return None
        summary, notes = summary_of(fix), notes_of(fix)
        if fix.found and not fix.changes and said.mood in ("bad", "doubt"):
            notes = []
            summary = (
                f"No proposal. Run again under the present settings, this is finite and close to "
                f"float32 (KL {fix.kl:.2g}) and no kernel is at fault, so the search has nothing "
                "to go by. The verdict stands."
            )
        return {
            "summary": clip(summary),
            "notes": [clip(note) for note in notes],
            "calls": [clip(repr(change), 600) for change in fix.changes[:40]],
        }

    def _on_check(self, on: bool) -> None:
        self._hub.checker.switch(on)

    def _on_repair(self) -> None:
        check = self._hub.checker.of(self._hub.runner.current)
        self._hub.repairer.start(check.faults if check else ())

    def _on_apply(self) -> None:
        self._hub.repairer.apply()

    def _on_discard(self) -> None:
        self._hub.repairer.discard()

    def _on_pin(self) -> None:
        if self._hub.runner.running:
            raise LlmlabError("A run can be pinned once it has ended. Wait, or press Stop.")
        self._hub.pin(self._require_trace())

    def _on_unpin(self) -> None:
        self._hub.pin(None)

    def _on_undo(self, click: object = None) -> None:
        self._hub.undo()

    def _still(self) -> str:
        return judgement(self._hub).html()


def _figures(trace: TraceRecord, check: Check | None) -> dict[str, str]:
    seconds = [sum(times.total for times in step.times.values()) for step in trace.steps]
    placement, held = trace.steps[-1].settings.placement, 0
    for unit, size in trace.sizes.items():  # what rests on disk has no home, and is not counted
        held += size.cache + (size.weights - size.experts) * bool(devices_of(placement)[unit].home)
        held += size.experts * bool(experts_device(placement, unit).home)
    return {
        "verdict": outcome(trace, check),
        "prompt": f"{1e3 * seconds[0]:,.0f} ms",
        "token": f"{1e3 * statistics.median(seconds[1:]):,.1f} ms" if seconds[1:] else "none",
        "memory": format_size(held),
    }
