"""A progress line for long work."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

Tick = Callable[[str], None]

_DELAY = 1.0  # seconds; anything quicker shows nothing
_inside = ContextVar("inside a progress line", default=False)


@contextmanager
def progress_line(
    label: str, unit: str, show: bool | None = None, total: int | None = None
) -> Iterator[Tick]:
    """Gives a function to call with a few words as each piece of work starts.

    Unless `show` says otherwise, it appears in a notebook or a terminal, and not in a log. Another
    thread's work shows nothing, since it would land in the output of whichever cell is running.
    Nor does work that is part of another line's.
    """
    wanted = show is not False and not _inside.get()
    wanted = wanted and threading.current_thread() is threading.main_thread()
    due, started = time.monotonic() + _DELAY, 0
    bar: Any = None

    def tick(words: str) -> None:
        nonlocal bar, started
        if bar is None and wanted and time.monotonic() > due:
            from tqdm import tqdm

            options: dict[str, Any] = {"leave": False, "disable": False if show else None}
            options |= _cell_options() if _in_notebook() else {}
            bar = tqdm(desc=label, unit=unit, total=total, initial=started, **options)
            stack.enter_context(bar)
        started += 1
        if bar is not None:
            bar.set_postfix_str(words[:70], refresh=False)
            bar.update()

    with ExitStack() as stack:
        stack.callback(_inside.reset, _inside.set(True))
        yield tick


def download_options() -> dict[str, Any]:
    """For `hf_hub_download`, so that in a notebook its bars are lines of text like ours."""
    if not _in_notebook():
        return {}
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled
    from tqdm import tqdm

    def start(bar: Any, name: str | None = None, **options: Any) -> None:
        hidden = are_progress_bars_disabled(name)
        tqdm.__init__(bar, **options | ({"disable": True} if hidden else _cell_options()))

    return {"tqdm_class": type("Bar", (tqdm,), {"__init__": start})}


def _cell_options() -> dict[str, Any]:
    """tqdm's, for a line of its own in the running cell's output."""
    return {"file": _CellOutput(), "disable": False, "leave": False, "position": 0, "ncols": 120}


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class _CellOutput:
    """A file whose last line is an output of the running cell. A blank line leaves nothing.

    tqdm's own notebook bar is a widget. Once closed, it stays in the saved notebook, and shows as
    "Error displaying widget" when that is opened again.
    """

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import display

        self._handle: Any = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        line = text.rpartition("\r")[2].rstrip()
        self._handle.update({"text/plain": line}, raw=True)

    def flush(self) -> None:
        pass
