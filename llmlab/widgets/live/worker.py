"""One background thread, which exists only while there is work."""

import atexit
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from llmlab.errors import LlmlabError, is_number

_AFTER_CELL = 0.03  # seconds, in which "Run all" starts its next cell


class Cancelled(BaseException):
    """Raised inside a long job whose result nobody wants. It passes the job's error handling."""


class _Job(NamedTuple):
    run: Callable[[], None]
    heavy: bool
    due: float
    background: bool


class Worker:
    """Jobs run in order, light ones first. A job replaces a waiting one with the same key.

    Heavy jobs run the model. They wait while the worker is `held`, unless someone waits for them.
    Background jobs are heavy ones that go last, and that `wait` can leave out.
    """

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self.closed = False
        self._on_error, self._held, self._resumed = on_error, False, 0.0
        self._waiters: list[bool] = []  # whether each waits for background jobs too
        self._running: list[_Job] = []  # more than one while a job breathes
        self._jobs: dict[Hashable, _Job] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    @property
    def held(self) -> bool:
        return self._held and not self._waiters

    def submit(
        self,
        key: Hashable,
        run: Callable[[], None],
        *,
        heavy: bool = False,
        background: bool = False,
        delay: float = 0.0,
    ) -> None:
        due = time.monotonic() + delay if delay else 0.0
        with self._changed:
            if not self.closed:
                self._jobs.pop(key, None)
                self._jobs[key] = _Job(run, heavy or background, due, background)
                self._wake()

    def cancel(self, key: Hashable) -> None:
        with self._changed:
            self._jobs.pop(key, None)

    def hold(self, held: bool) -> None:
        with self._changed:
            self._held, self._resumed = held, time.monotonic() + _AFTER_CELL
            self._wake()

    def breathe(self) -> None:
        """Called by a long job, so that light ones need not wait for its end."""
        while (job := self._take(light_only=True)) is not None:
            self._run(job)
        if self.closed:
            raise Cancelled

    def wait(self, timeout: float | None = None, *, background: bool = True) -> bool:
        """Whether all the work was done in time."""
        if timeout is not None:
            if not is_number(timeout) or math.isnan(timeout):
                raise LlmlabError(f"timeout is a number of seconds or None, not {timeout!r:.80}.")
            timeout = None if timeout > threading.TIMEOUT_MAX / 2 else float(timeout)

        def done() -> bool:
            left = [*self._jobs.values(), *self._running]
            return self._thread is None or (not background and all(j.background for j in left))

        if threading.current_thread() is self._thread:
            return False
        with self._changed:
            self._waiters.append(background)
            try:
                self._wake()
                return self._changed.wait_for(done, timeout)
            finally:
                self._waiters.remove(background)

    def close(self) -> None:
        """Drop the waiting jobs, and wait for the one that is running."""
        with self._changed:
            self.closed, thread = True, self._thread
            self._jobs.clear()
            self._changed.notify_all()
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _wake(self) -> None:
        if self._thread is None and self._pause() is not None:
            self._thread = threading.Thread(target=self._work, name="llmlab-widgets", daemon=True)
            atexit.register(self.close)  # PyTorch aborts if Python ends in the middle of an op
            self._thread.start()
        self._changed.notify_all()

    def _due(self, job: _Job) -> float | None:
        if any(self._waiters) or (self._waiters and not job.background):
            return 0.0
        if job.heavy:
            return None if self._held else max(job.due, self._resumed)
        return job.due

    def _pause(self) -> float | None:
        """The seconds until a job may start, if one ever will."""
        times = [due for job in self._jobs.values() if (due := self._due(job)) is not None]
        return max(0.0, min(times) - time.monotonic()) if times else None

    def _take(self, *, light_only: bool = False) -> _Job | None:
        with self._changed:
            now = time.monotonic()
            ready = [
                (key, job)
                for key, job in self._jobs.items()
                if (due := self._due(job)) is not None and due <= now
                if not (light_only and job.heavy)
            ]
            if not ready:
                return None
            key, job = min(ready, key=lambda e: (e[1].background, e[1].due > now, e[1].heavy))
            self._running.append(self._jobs.pop(key))
            return job

    def _work(self) -> None:
        while True:
            if (job := self._take()) is not None:
                self._run(job)
                continue
            with self._changed:
                if (pause := self._pause()) is None:
                    self._thread = None
                    atexit.unregister(self.close)
                    self._changed.notify_all()
                    return
                self._changed.wait(pause)

    def _run(self, job: _Job) -> None:
        try:
            job.run()
        except Cancelled:
            pass
        except BaseException as error:  # a user's kernel may raise anything, even SystemExit
            self._on_error(error)
        finally:
            with self._changed:
                self._running.pop()
                self._changed.notify_all()
