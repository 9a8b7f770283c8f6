"""The search for a repair of the run on display, and its proposal."""

from collections.abc import Sequence
from functools import partial

import torch

from llmlab.errors import LlmlabError
from llmlab.inspect.judging.fault import Fault
from llmlab.inspect.records.repair import Repair
from llmlab.inspect.repairing.repair import Aim, find_repair
from llmlab.models.model import Model
from llmlab.widgets.live.hub import Hub, error_words
from llmlab.widgets.live.runner import Runner
from llmlab.widgets.live.worker import Cancelled


class Repairer:
    def __init__(self, model: Model, hub: Hub, runner: Runner) -> None:
        self.proposal: Repair | None = None
        self.trying: str | None = None  # a few words, while a search goes on
        self.error = ""
        self._model, self._hub, self._runner = model, hub, runner
        self._aim: Aim | None = None

    def start(self, faults: Sequence[Fault]) -> None:
        """`faults` are those that the run's check has found so far."""
        runner = self._runner
        if runner.trace is None:
            raise LlmlabError("There is no run to repair. Press Run.")
        self.discard()
        # As one prompt, the run's tokens take each candidate a single pass.
        tokens = torch.cat([step.ids for step in runner.trace.steps], 1)
        self._aim = Aim(
            runner.request.prompt(self._model),
            runner.request.max_new_tokens,
            runner.sampling,
            tokens=None if runner.stale else tokens,
            faults=list(faults),
        )
        self.trying = "the reference"
        self._hub.worker.submit("search", partial(self._search, self._aim), heavy=True)

    def apply(self) -> None:
        if self.proposal is None or self.proposal.settings is None:
            raise LlmlabError("The model has changed since that proposal. Press Repair again.")
        settings = self.proposal.settings
        self.discard()
        self._model.apply(settings)

    def discard(self) -> None:
        """Drop the proposal, or cancel the search for one."""
        self.proposal = self.trying = self._aim = None
        self.error = ""

    def _search(self, aim: Aim) -> None:
        def tick(words: str) -> None:
            self._hub.worker.breathe()
            if self._aim is not aim:
                raise Cancelled
            self.trying = words
            self._hub.refresh(throttled=True)

        try:
            self.proposal = find_repair(self._model, aim, tick)
        except Exception as error:
            self.error = error_words(error)
        self.trying = None
        self._hub.refresh()
