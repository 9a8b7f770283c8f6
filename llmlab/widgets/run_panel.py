"""`llmlab.widgets.RunPanel`."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from llmlab.inspect.records.record import changed_at
from llmlab.models.architecture.spec import Spec
from llmlab.models.model import engine_of
from llmlab.widgets.live.request import LABELS
from llmlab.widgets.view import ModelView, clip, module
from llmlab.widgets.words import progress_words, run_error, step_change_words

_MOST_CHARACTERS, _MOST_MARKS = 50_000, 50


class RunPanel(ModelView):
    """The prompt, the length and the sampling, with Run, Stop and the text as it comes."""

    _esm = module("run")
    _needs_run = True
    _by_arguments = {"ask": ("typed",)}
    _labels = LABELS

    def _state(self) -> dict[str, Any]:
        model, runner = self._hub.model, self._hub.runner
        spec, request, trace = engine_of(model).spec, runner.request, runner.trace
        done = 0 if runner.stale or trace is None else len(runner.text_ends)
        return {
            "about": _about(spec),
            "takes_ids": model.tokenizer is None,
            "fields": {"prompt": clip(request.text, _MOST_CHARACTERS), **request.fields()},
            "too_long": len(request.text) > _MOST_CHARACTERS,
            "running": runner.running,
            "stale": runner.stale,
            "status": progress_words(self._hub) or self._outcome(),
            "share": done / max(request.max_new_tokens, 1),
            "error": clip(run_error(self._hub)),
            "given": "" if trace is None else clip(_prompt_text(trace.origin.prompt), 600),
            "pieces": self._pieces(),
        }

    def _outcome(self) -> str:
        runner = self._hub.runner
        if (runner.stopped and runner.stale) or runner.trace is None:
            return "Stopped" if runner.stopped else ""
        n = len(runner.trace.token_ids)
        seed = "" if runner.trace.seed is None else f", seed {runner.trace.seed}"
        tokens = f"{n:,} token{'s' * (n != 1)}" if n else "no token"
        if runner.error:
            return f"Failed after {tokens}{seed}"
        if runner.trace.steps[-1].worst.bad.values[-1].any():
            return f"Logits not finite after {tokens}{seed}" if n else "Logits not finite"
        return f"Stopped after {tokens}{seed}" if runner.stopped else f"{tokens.capitalize()}{seed}"

    def _pieces(self) -> list[dict[str, str]]:
        """The new text, cut wherever the settings changed."""
        runner = self._hub.runner
        if (trace := runner.trace) is None:
            return []
        steps, text, ends = trace.steps, str(trace.text), runner.text_ends
        if self._hub.model.tokenizer is None:
            ids = [f" {token_id}" for token_id in trace.token_ids]
            text, ends = "".join(ids), list(accumulate(map(len, ids)))
        changed = changed_at(steps)[-_MOST_MARKS:]
        cuts = pairwise([0, *(ends[step - 1] for step in changed), len(text)])
        words = ["", *(step_change_words(self._hub, steps, i) for i in changed)]
        return [
            {"text": clip(text[a:b], _MOST_CHARACTERS // len(words)), "change": clip(change, 200)}
            for (a, b), change in zip(cuts, words, strict=True)
        ]

    def _on_ask(self, typed: Mapping[str, str], now: bool) -> None:
        runner, numbers = self._hub.runner, dict(typed)
        request = replace(runner.request, text=numbers.pop("prompt", runner.request.text))
        try:
            request = request.with_fields(numbers)
        except Exception:
            self._hub.ask(request)  # a bad number must not cost the prompt that was typed
            raise
        self._hub.ask(request, now=now)

    def _receive(self, message: Mapping[str, Any]) -> None:
        super()._receive(message)
        if message.get("action") == "stop":  # its job must wait for the pass, so cut that short
            self._hub.runner.interrupt()

    def _on_stop(self) -> None:
        self._hub.runner.stop()

    def _still(self) -> str:
        trace = self._hub.runner.trace
        return "" if trace is None else trace.text_html()


def _about(spec: Spec) -> str:
    routers = (block.experts.router for block in spec.blocks if block.experts)
    experts = dict.fromkeys(f"{router.k} of {router.n_experts} experts" for router in routers)
    return ", ".join([spec.family, f"{spec.n_blocks} blocks", *experts])


def _prompt_text(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else " ".join(map(str, prompt[0]))
