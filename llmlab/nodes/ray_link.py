"""A `Link` through Ray: its calls, how a hang is noticed, and what becomes of a node's errors."""

import itertools
import pickle
import textwrap
import threading
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from llmlab.errors import LlmlabError, NodeError, NodeOutOfMemoryError, OutOfMemoryError
from llmlab.nodes import chores, versions
from llmlab.nodes.actor import Failure, Order, Reply, Worker
from llmlab.nodes.here import LONG_WORK
from llmlab.nodes.link import Done, Errand, Link, Node
from llmlab.nodes.parcels import DamagedError, NotebookPacker, Parcel, opened
from llmlab.nodes.patience import VARIABLE, patience

_POLL = 0.5  # seconds between two looks at a node that is at work
_LEAST_TO_START = 120  # seconds; a new actor has to import PyTorch
_DIED = "has died, or llmlab's process on it has"
_ADVICE = "Place its blocks elsewhere with model.place, and go on."

# Every actor must get the calls of two relays in the same order, or each could wait for the other.
_sending = threading.Lock()
_numbers = itertools.count(1)


class RayLink(Link):
    def __init__(self, node: Node) -> None:
        super().__init__(node, f"llmlab-{uuid.uuid4().hex}")
        self._end: str | None = None  # why it has ended
        self._dismissed: deque[int] = deque()
        self._connection = _connection()
        pinned = NodeAffinitySchedulingStrategy(node.id, soft=False)
        self._actor = Worker.options(name=self.actor_name, scheduling_strategy=pinned).remote()  # type: ignore[attr-defined]
        about = self.actor_name, node.name, node.cpus, node.memory
        self._greeting = self._actor.greet.remote(*about)
        chores.start()

    def wait_until_ready(self) -> None:
        greeting = self._greeting
        if greeting is None:
            return
        seconds = max(patience(), _LEAST_TO_START)
        advice = "Check that it is up, and that llmlab is installed there in Ray's environment."
        if not ray.wait([greeting], timeout=seconds)[0]:
            raise self._fail(f"did not start llmlab within {seconds:g} s", advice)
        try:
            self.differences, self._greeting = versions.differing(ray.get(greeting)), None
        except RayError as error:
            raise self._fail(f"could not start llmlab: {_gist(error)}", advice) from error
        if self.differences:
            warnings.warn(
                f"{versions.words(self.name, self.differences)}. That can change the numbers.",
                stacklevel=1,
            )

    @property
    def ended(self) -> bool:
        if self._end is None and _connection() != self._connection:
            self._end = "is out of reach, since the notebook has left its cluster"
        return self._end is not None

    def close(self, why: str = "was let go when its model was closed") -> None:
        if not self.ended:
            self._end = why
            ray.kill(self._actor)

    def start(self, errands: Sequence[Errand], *handed: object) -> Iterator[Done]:
        links = [cast(RayLink, link) for link, _, _ in errands]
        packers = [NotebookPacker(link) for link in links]
        calls = [
            link._packed(packer, (fn, args))
            for link, packer, (_, fn, args) in zip(links, packers, errands, strict=True)
        ]
        first = self._packed(NotebookPacker(self), *handed) if handed else None
        results = _results(links, packers, calls, first)
        next(results)
        return cast(Iterator[Done], results)

    def post(self, fn: Callable[..., object], *args: Any) -> None:
        if not self.ended:
            self._send(self._packed(NotebookPacker(self), (fn, args)), None)

    def forget(self, key: int) -> None:
        self._dismissed.append(key)
        chores.later(self._dismiss)

    def _send(self, call: Parcel, handed: Parcel | int | None, *onward: Any) -> Any:
        order = Order(call, self._take_dismissed(), handed, *onward)
        return self._actor.run.remote(pickle.dumps(order))

    def _dismiss(self) -> None:
        if (keys := self._take_dismissed()) and not self.ended:
            with suppress(RayError):  # the next call will tell
                self._actor.dismiss.remote(keys)

    def _take_dismissed(self) -> list[int]:
        keys = []
        with suppress(IndexError):
            while True:
                keys.append(self._dismissed.popleft())
        return keys

    def _packed(self, packer: NotebookPacker, value: object) -> Parcel:
        if self.ended:
            raise NodeError(f"The Ray node {self.name!r} {self._end}. {_ADVICE}", self.name)
        parcel = packer.pack(value)
        self.n_bytes += len(parcel)
        return parcel

    def _fail(self, problem: str, advice: str = _ADVICE) -> NodeError:
        """End the link, and give the error to raise."""
        self.close(problem)
        kind = NodeOutOfMemoryError if problem.startswith("ran out of memory") else NodeError
        return kind(f"The Ray node {self.name!r} {problem.rstrip('.')}. {advice}", self.name)

    def _died(self, error: RayError) -> NodeError:
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return self._fail("ran out of memory, and Ray ended llmlab's process there")
        return self._fail(_DIED)

    def _result_of(self, reply: Reply) -> Any:
        for category, words in reply.warned:
            warnings.warn(f"On the Ray node {self.name!r}: {words}", category, stacklevel=1)
        self.n_bytes += reply.handed_bytes
        try:
            if isinstance(reply.outcome, Failure):
                raise self._error_of(reply.outcome)
            self.n_bytes += len(reply.outcome)
            return opened(reply.outcome)
        except DamagedError:
            raise self._fail(
                "exchanged data that changed on the way, as its checksum shows",
                f"Its memory or the network may be faulty. {_ADVICE}",
            ) from None

    def _error_of(self, failure: Failure) -> BaseException:
        """The node's own exception, so that callers can treat it as they would one of here."""
        where = f"On the Ray node {self.name!r}"
        error = _exception_in(failure.error) or LlmlabError(failure.words)
        if isinstance(error, OutOfMemoryError | MemoryError):
            return NodeOutOfMemoryError(f"{where}: {error}", self.name)
        if isinstance(error, LlmlabError):
            error.args = (f"{where}: {error}", *error.args[1:])
        error.__cause__ = _exception_in(failure.cause)
        if error.__cause__ or not isinstance(error, LlmlabError):
            error.add_note(f"{where}:\n{failure.traceback.rstrip()}")
        return error


def _results(
    links: list[RayLink], packers: list[NotebookPacker], calls: list[Parcel], first: Parcel | None
) -> Iterator[Done | None]:
    """It gives `None` once every node has its call. All but the first then wait for a letter."""
    numbers, replies, n_done = list[int](), [], 0
    try:
        with _sending:
            numbers = [next(_numbers) for _ in range(len(links) + 1)]
            onward = [*(link.actor_name for link in links[1:]), None]
            for index, (link, call) in enumerate(zip(links, calls, strict=True)):
                handed = numbers[index] if index else first
                replies.append(link._send(call, handed, onward[index], numbers[index + 1]))
        yield None
        for index, (link, packer) in enumerate(zip(links, packers, strict=True)):
            reply = _wait(replies[index], link, links[index - 1] if index else None)
            if reply.opened:
                packer.delivered()
            n_done += 1
            yield Done(link._result_of(reply), reply.seconds)
    finally:
        for link, number in list(zip(links, numbers, strict=False))[max(n_done, 1) :]:
            if not link.ended:
                link._actor.deliver.remote(pickle.dumps((number, None)))


def _wait(awaited: Any, link: RayLink, sender: RayLink | None) -> Reply:
    """`sender` has finished, and mailed its output."""
    pulses = [_Pulse(link, sender), *([_Pulse(sender, None)] if sender else [])]
    while True:
        try:
            reply: Reply = pickle.loads(ray.get(awaited, timeout=_POLL))
        except ray.exceptions.GetTimeoutError:
            pass
        except RayError as error:
            raise link._died(error) from error
        else:
            return reply
        for pulse in pulses:
            pulse.check()


class _Pulse:
    """Tells a node that is slow from one that hangs."""

    def __init__(self, link: RayLink, sender: RayLink | None) -> None:
        self._link, self._sender, self._patience = link, sender, patience()
        self._began = time.monotonic()
        self._asked: tuple[Any, float] | None = None  # the question that is out, and since when

    def check(self) -> None:
        link, most = self._link, self._patience
        advice = f"{_ADVICE} If it is only slow, set {VARIABLE} to more seconds."
        if self._asked is not None:
            answer, since = self._asked
            if not ray.wait([answer], timeout=0)[0]:
                if time.monotonic() - since > most:
                    raise link._fail(f"hangs: it has not answered for {most:g} s", advice)
                return
            try:
                stalled = ray.get(answer)
            except RayError as error:
                raise link._died(error) from error
            if stalled is None:  # it waits for a letter, which may be for another thread's call
                if self._sender and time.monotonic() - self._began > most:
                    problem = f"has waited {most:g} s for the output of {self._sender.name!r}"
                    raise link._fail(problem, f"Check that nodes can reach each other. {advice}")
            elif stalled > most:
                raise link._fail(
                    f"hangs: one op, hook or read has taken over {most:g} s, or a download or "
                    f"compilation {LONG_WORK} times that",
                    advice,
                )
        self._asked = link._actor.pulse.remote(), time.monotonic()


def _exception_in(parcel: Parcel | None) -> BaseException | None:
    try:
        error: BaseException | None = opened(parcel) if parcel else None
    except Exception:  # such as an exception whose `__init__` takes other arguments
        return None
    return error


def _connection() -> str | None:
    """It differs after each `ray.init`. Most of Ray's calls would start a cluster if none is up."""
    return str(ray.get_runtime_context().get_worker_id()) if ray.is_initialized() else None


def _gist(error: RayError) -> str:
    """Ray's messages list the actor's particulars before they give the reason."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return textwrap.shorten(lines[-1], 300) if lines else type(error).__name__
