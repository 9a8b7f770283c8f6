"""What the views need to know of the notebook that they are in, if they are in one."""

import traceback
from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython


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
