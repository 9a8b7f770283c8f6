"""Work that a finaliser asks for. It may run inside any call, Ray's too, so it must not block."""

import threading
import time
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

_DELAY = 0.2  # seconds, in which more chores gather, and the next call to a node may do them
_waiting: SimpleQueue[Callable[[], None]] = SimpleQueue()

later = _waiting.put  # safe in a finaliser


@cache
def start() -> None:
    threading.Thread(target=_work, name="llmlab-nodes", daemon=True).start()


def _work() -> None:
    while True:
        _waiting.get()()
        if _waiting.empty():
            time.sleep(_DELAY)
