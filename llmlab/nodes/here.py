"""What a process knows of itself as a node. In the notebook, none of this has any effect."""

import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

LONG_WORK = 60  # it may take so many times as long as an op


class Holder(Protocol):
    def ram_bytes(self) -> int: ...


name = ""  # of the node, as the notebook calls it. It is empty in the notebook
declared_memory: int | None = None  # the bytes that the node offers to Ray
holders: weakref.WeakSet[Holder] = weakref.WeakSet()  # whose weights count against that

_last_beat = 0.0
_rate = 0.0


def declared_room() -> list[int]:
    """The bytes that are left of `declared_memory`, if there is such a limit."""
    if declared_memory is None:
        return []
    return [declared_memory - sum(holder.ram_bytes() for holder in holders)]


def beat() -> None:
    """The work has moved on. A node that goes too long without this is taken to hang."""
    global _last_beat
    _last_beat = time.monotonic()


@contextmanager
def clock(rate: float = 1.0) -> Iterator[None]:
    """Inside, the time since the latest beat counts at this rate. Outside any, it does not."""
    global _rate
    before = _rate
    beat()
    _rate = rate
    try:
        yield
    finally:
        beat()
        _rate = before


# For work that may rightly take long in one piece, such as a download or a compilation.
patiently = partial(clock, 1 / LONG_WORK)


def seconds_stalled() -> float:
    return (time.monotonic() - _last_beat) * _rate
