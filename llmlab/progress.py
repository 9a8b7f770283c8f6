"""A progress line for long work."""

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
            from tqdm.auto import tqdm  # in a notebook it makes widgets, which takes time

            options: dict[str, Any] = {"leave": False, "disable": False if show else None}
            bar = tqdm(desc=label, unit=unit, total=total, initial=started, **options)
            stack.enter_context(bar)
        started += 1
        if bar is not None:
            bar.set_postfix_str(words[:70], refresh=False)
            bar.update()

    with ExitStack() as stack:
        stack.callback(_inside.reset, _inside.set(True))
        yield tick
