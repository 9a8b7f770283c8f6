"""What the views need to know of the notebook that they are in, if they are in one."""

import secrets
import time
import traceback
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from llmlab import markup

_NO_PICTURE = markup.text("This llmlab view had just changed, and has no picture yet.")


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

    def __init__(self, name: str, html: str | None, tell_page: Callable[[Any], None]) -> None:
        self._name, self._tell_page = name, tell_page
        self._html: str | None = None
        self._moment: object = None
        self._handle = display(self._bundle(html, ""), raw=True, display_id=True)

    def update(self, html: str | None, moment: object) -> None:
        # A page that was reloaded gets no update. The stamp lets it notice, and say so.
        self._moment = moment
        if self._handle is not None and html != self._html:
            self._html, stamp = html, f"llmlab-stamp-{secrets.token_hex(4)}"
            self._handle.update(self._bundle(html, stamp), raw=True)
            self._tell_page({"stamp": stamp})

    def expire(self, moment: object) -> None:
        if moment != self._moment:
            self.update(None, moment)

    def _bundle(self, html: str | None, stamp: str) -> dict[str, str]:
        when = markup.text("", time.strftime("As it was on %Y-%m-%d at %H:%M:%S %Z"))
        content = _NO_PICTURE if html is None else html + when
        return {"text/html": f'<div class="{self._name} {stamp}">{content}</div>', "text/plain": ""}
