"""Keeps a group of views in step."""

import secrets
import time
from collections.abc import Callable
from typing import Any, Protocol

from IPython.display import display

from llmlab import markup
from llmlab.errors import LlmlabError
from llmlab.widgets.live.notebook import follow_cells, unattended
from llmlab.widgets.live.worker import Worker

_FRAME = 0.1  # seconds between two pictures of a stream, at least
_QUIET = 1.5  # seconds without a change before the pictures for a saved notebook are drawn


class Member(Protocol):
    _needs_run: bool

    def _sync(self) -> None: ...

    def _fail(self, error: BaseException) -> None: ...

    def close(self) -> None: ...


def error_words(error: BaseException) -> str:
    return str(error) if isinstance(error, LlmlabError) else f"{type(error).__name__}: {error}"


class Hub:
    """All of its state belongs to the worker's thread. Other threads submit jobs."""

    def __init__(self) -> None:
        self.name = f"llmlab-still-{secrets.token_hex(4)}"
        self.views: list[Member] = []
        self.worker = Worker(self._failed)
        self._stills: dict[object, tuple[Callable[[], str], list[Any]]] = {}
        self._next_frame = 0.0
        self._pages: set[str] = set()  # the places in a browser where a view is on display
        self._in_cell = self._hidden = False
        self._stop_following = follow_cells(self._cell)

    def join(self, view: Member) -> None:
        self.views = [*self.views, view]
        self.refresh()

    def leave(self, view: Member) -> None:
        self.views = [other for other in self.views if other is not view]
        self.forget_still(view)
        if not self.views and not self.worker.closed:
            self.close()

    def close(self) -> None:
        self._stop_following()
        self.worker.close()
        self._stills.clear()

    def note_page(self, page: str, visible: bool) -> None:
        self._pages = self._pages | {page} if visible else self._pages - {page}
        if visible:
            self.worker.cancel("hide")
            self._hide(False)
        elif not self._pages:  # moving a cell takes its output away for a moment
            self.worker.submit("hide", lambda: self._hide(not self._pages), delay=_QUIET)

    def refresh(self, *, throttled: bool = False) -> None:
        """Have every view show the present state."""
        if not throttled or time.monotonic() > self._next_frame:
            self.worker.submit("refresh", self._refresh)

    def changed(self) -> None:
        """Refresh, and bring the pictures in the saved notebook up to date."""
        self.refresh()
        if self._stills:
            self.worker.submit("stills", self._draw_stills, heavy=True, delay=_QUIET)

    def show_still(self, owner: object, draw: Callable[[], str]) -> None:
        """Add an output that shows without a kernel. The page hides it while a view is live."""
        if unattended():
            self.worker.wait()
            display(self._bundle(draw()), raw=True)
            return
        bundle = self._bundle(markup.text("This llmlab view ended before it had a picture."))
        handle = display(bundle, raw=True, display_id=True)
        self._stills.setdefault(owner, (draw, []))[1].append(handle)
        self.changed()

    def forget_still(self, owner: object) -> None:
        self._stills.pop(owner, None)

    @property
    def busy(self) -> bool:
        return False

    def _bundle(self, html: str) -> dict[str, str]:
        return {"text/html": f'<div class="{self.name}">{html}</div>', "text/plain": ""}

    def _draw_stills(self) -> None:
        for draw, handles in [] if self.busy else list(self._stills.values()):
            bundle = self._bundle(draw())
            for handle in handles:
                handle.update(bundle, raw=True)
            self.worker.breathe()

    def _refresh(self) -> None:
        start = time.monotonic()
        for view in self.views:
            try:
                view._sync()
            except Exception as error:
                view._fail(error)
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
        for view in self.views[:1]:
            view._fail(error)
