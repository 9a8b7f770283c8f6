"""Checks the numbers of each run once it has ended, in the time that other work leaves."""

from weakref import WeakKeyDictionary

from llmlab.inspect.comparing.check import Check
from llmlab.inspect.comparing.checking import Checking
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.models.model import Model
from llmlab.widgets.live.hub import Hub, error_words
from llmlab.widgets.live.runner import Runner
from llmlab.widgets.live.worker import Cancelled


class Checker:
    """A check belongs to one trace, so none can pass for the check of a later run."""

    def __init__(self, model: Model, hub: Hub, runner: Runner) -> None:
        self.on = True
        self._model, self._hub, self._runner = model, hub, runner
        self._checks: WeakKeyDictionary[TraceRecord, Check] = WeakKeyDictionary()
        self._work: Checking | None = None

    def of(self, trace: TraceRecord | None) -> Check | None:
        """Also one that was cancelled, or that is still going."""
        return None if trace is None else self._checks.get(trace)

    @property
    def progress(self) -> float | None:
        """From 0 to 1, while a check is due or under way."""
        if (trace := self._wanted) is None:
            return None
        if (check := self.of(trace)) is not None and (check.done or check.failure):
            return None
        return 0.0 if self._work is None else self._work.progress

    def switch(self, on: bool) -> None:
        self.on = on
        if on and (trace := self._wanted) and (check := self.of(trace)) and check.failure:
            del self._checks[trace]  # so that it is tried again
        self.update()

    def update(self) -> None:
        """Start, go on or cancel, as the run on display now requires."""
        if self._work is not None and self._work.check is not self.of(self._wanted):
            self._work = None
        if self._wanted is not None:
            self._hub.worker.submit("check", self._advance, background=True)

    @property
    def _wanted(self) -> TraceRecord | None:
        shown = any(view.needs_check for view in self._hub.views)
        return self._runner.current if self.on and shown and not self._runner.running else None

    def _advance(self) -> None:
        trace = self._wanted
        check = self.of(trace)
        if self._work is not None and self._work.check is not check:
            self._work = None
        if trace is None or (check is not None and (check.done or check.failure)):
            return
        known = 0 if check is None else len(check.faults)
        try:
            if self._work is None:
                self._work = Checking.of(self._model, trace, self._breathe)
            check = self._checks[trace] = self._work.check
            self._work.advance()
        except Cancelled:
            self._work = None
            return
        except BaseException as error:  # a user's kernel may raise anything
            check = self._checks.setdefault(trace, Check(0))
            check.failure = error_words(error)
        ended = check.done or bool(check.failure)
        if ended:
            self._work = None
        else:
            self.update()
        if ended or (check.faults and not known):
            self._hub.changed()
        else:
            self._hub.refresh(throttled=True)

    def _breathe(self) -> None:
        self._hub.worker.breathe()
        if self._work is None or self.of(self._wanted) is not self._work.check:
            raise Cancelled
