"""Keeps a group of views in step."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llmlab.errors import LlmlabError
from llmlab.widgets.live.notebook import Still, follow_cells, unattended
from llmlab.widgets.live.worker import Worker

_FRAME = 0.1  # the fewest seconds between two refreshes while tokens stream in
_QUIET = 1.5  # seconds without a change before the pictures for a saved notebook are drawn


@dataclass(frozen=True, eq=False, kw_only=True)
class Member:
    """A view, as its hub and the Lab see it."""

    needs_run: bool  # it shows a run, so the prompt must be traced
    needs_check: bool  # it shows the check of that run against float32
    sync: Callable[[], None]  # sends the present state to the page
    fail: Callable[[BaseException], None]  # shows an error in the view
    send: Callable[[Any], None]  # sends a message to the page
    close: Callable[[], None]
    still: Callable[[], str] | None  # draws the HTML that stands for it in a saved notebook


def error_words(error: BaseException) -> str:
    return str(error) if isinstance(error, LlmlabError) else f"{type(error).__name__}: {error}"


class Hub:
    """All of its state belongs to the worker's thread. Other threads submit jobs."""

    def __init__(self, model_name: str = "") -> None:
        self.model_name = model_name
        self.name = f"llmlab-still-{secrets.token_hex(4)}"
        self.views: list[Member] = []
        self.worker = Worker(self._failed)
        self._stills: list[tuple[Member, Callable[[], str], Still]] = []
        self._next_frame = 0.0
        self._gone: set[Member] = set()  # those whose outputs have all been cleared
        self._in_cell = self._hidden = False
        self._stop_following = follow_cells(self._cell)

    def join(self, view: Member) -> None:
        self.views = [*self.views, view]
        self.refresh()

    def leave(self, view: Member) -> None:
        self.views = [other for other in self.views if other is not view]
        self._gone.discard(view)
        self._stills = [each for each in self._stills if each[0] is not view]
        if not self.views and not self.worker.closed:
            self.close()

    def close(self) -> None:
        self._stop_following()
        self.worker.close()
        self._stills.clear()

    def wait(self, timeout: float | None = None, *, background: bool = True) -> bool:
        self.worker.submit("model", self.catch_up)
        return self.worker.wait(timeout, background=background)

    def catch_up(self) -> None:
        """Take in what has changed elsewhere, so that nothing acts on an earlier state."""

    def note_visible(self, view: Member, visible: bool) -> None:
        """A page started or stopped showing `view`. If it stopped, ask whether others still do."""
        if visible:
            self._gone.discard(view)
            self._hide(False)
            self.changed()
            return
        self._gone.add(view)
        view.send({"roll_call": True})
        # Not at once, since moving a cell takes its output away for a moment.
        self.worker.submit("hide", lambda: self._hide(not self._shown_views), delay=_QUIET)

    def refresh(self, *, throttled: bool = False) -> None:
        """Have every view show the present state."""
        if not throttled or time.monotonic() > self._next_frame:
            self.worker.submit("refresh", self._refresh)

    def changed(self) -> None:
        """Refresh, and bring the pictures in the saved notebook up to date."""
        self.refresh()
        if self._stills:  # the first at once, since a save before it would have none
            first = any(still.blank for view, _, still in self._stills if view not in self._gone)
            self.worker.submit(
                "stills", self._draw_stills, heavy=True, delay=0 if first else _QUIET
            )

    def show_still(self, view: Member, draw: Callable[[], str]) -> None:
        """Add an output that shows without a kernel. The page hides it while a view is live."""
        if unattended():
            self.wait()
            Still(self.name, self.model_name, draw(), view.send)
            return
        still = Still(self.name, self.model_name, None, view.send)
        self._stills = [*self._stills, (view, draw, still)]
        self.changed()

    @property
    def busy(self) -> bool:
        return False

    @property
    def moment(self) -> object:
        """A value that changes whenever pictures that were drawn earlier go out of date."""
        return None

    @property
    def _shown_views(self) -> list[Member]:
        return [view for view in self.views if view not in self._gone]

    def _draw_stills(self) -> None:
        for view, draw, still in self._stills:
            if not self.busy and view not in self._gone:
                still.update(draw(), self.moment)
                self.worker.breathe()

    def _refresh(self) -> None:
        start = time.monotonic()
        for _, _, still in self._stills:
            still.expire(self.moment)
        for view in self._shown_views:
            try:
                view.sync()
            except Exception as error:
                view.fail(error)
        end = time.monotonic()
        self._next_frame = end + max(_FRAME, 5 * (end - start))  # leave most time to the model

    def _cell(self, running: bool) -> None:
        self._in_cell = running
        self.worker.hold(running or self._hidden)
        if self.busy:
            self.refresh()

    def _hide(self, hidden: bool) -> None:
        self._hidden = hidden
        self.worker.hold(self._in_cell or hidden)

    def _failed(self, error: BaseException) -> None:
        for view in self._shown_views[-1:]:
            view.fail(error)
