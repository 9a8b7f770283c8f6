"""What the views need to know of the notebook that they are in, if they are in one."""

import secrets
import time
import traceback
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from llmlab import colours, markup

_NO_PICTURE = markup.text("This llmlab view had no picture yet. Run the cell again.")
_OUTDATED = markup.verdict(
    "This is of an earlier run. The notebook was saved before the next was drawn.", colours.ORANGE
)


def follow_cells(running: Callable[[bool], None]) -> Callable[[], None]:
    """Reports when a cell starts and ends, until the function that it returns is called."""
    shell: Any = get_ipython()
    if shell is None:
        return lambda: None
    events = {"pre_run_cell": lambda _: running(True), "post_run_cell": lambda _: running(False)}
    for name, callback in events.items():
        shell.events.register(name, callback)
    running(any(f.f_code is type(shell).run_code.__code__ for f, _ in traceback.walk_stack(None)))

    def stop() -> None:
        for name, callback in events.items():
            shell.events.unregister(name, callback)

    return stop


def unattended() -> bool:
    """Whether a program such as nbconvert runs the notebook. It reads no output after a cell."""
    kernel = getattr(get_ipython(), "kernel", None)
    return kernel is None or not kernel.get_parent().get("content", {}).get("allow_stdin", True)


class Still:
    """A plain output under a view, which is what a saved notebook has of it."""

    def __init__(
        self, name: str, title: str, html: str | None, tell_page: Callable[[Any], None]
    ) -> None:
        self._name, self._title, self._tell_page = name, title, tell_page
        self._html, self._drawn, self._outdated = html, time.localtime(), False
        self._moment: object = None
        self._handle = display(self._bundle(""), raw=True, display_id=True)

    @property
    def blank(self) -> bool:
        return self._html is None

    def update(self, html: str, moment: object) -> None:
        self._moment = moment
        if html != self._html or self._outdated:
            self._html, self._drawn, self._outdated = html, time.localtime(), False
            self._show()

    def expire(self, moment: object) -> None:
        """The picture stays until the next exists, under a warning."""
        if moment != self._moment and not self.blank and not self._outdated:
            self._outdated = True
            self._show()

    def _show(self) -> None:
        # A page that was reloaded gets no update. The stamp lets it notice, and say so.
        if self._handle is not None:
            stamp = f"llmlab-stamp-{secrets.token_hex(4)}"
            self._handle.update(self._bundle(stamp), raw=True)
            self._tell_page({"stamp": stamp})

    def _bundle(self, stamp: str) -> dict[str, str]:
        content = _NO_PICTURE
        if self._html is not None:
            when = time.strftime("as it was on %Y-%m-%d at %H:%M:%S %Z", self._drawn)
            content = self._html + markup.text("", f"{self._title or 'The view'}, {when}")
        if self._outdated:
            content = f'{_OUTDATED}<div style="opacity: .6">{content}</div>'
        return {"text/html": f'<div class="{self._name} {stamp}">{content}</div>', "text/plain": ""}
