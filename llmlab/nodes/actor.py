"""The Ray actor on a node. It calls what the notebook asks for, one function at a time.

Its methods take one argument of plain bytes, which Ray handles far faster than anything else.
"""

import pickle
import time
import traceback
import warnings
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import psutil
import ray
import torch

from llmlab.nodes import code, here, imports, travel, versions
from llmlab.nodes.mailbox import Mailbox
from llmlab.nodes.parcels import NodePacker, Parcel, opened


class Order(NamedTuple):
    """If something is `handed`, the function takes that first, and returns a pair.

    That is its result and what it hands on, which goes `onward`, or else to the notebook too.
    """

    call: Parcel  # a function and its arguments
    dismissed: list[int]  # the keys of guests to drop first
    handed: Parcel | int | None  # a number is that of the letter in which it will come
    onward: str | None = None  # the next actor's name
    number: int = 0  # of the letter to that actor


class Failure(NamedTuple):
    """An exception. Pickling loses its cause and its traceback, and may fail altogether."""

    error: Parcel | None
    cause: Parcel | None
    words: str
    traceback: str


class Reply(NamedTuple):
    opened: bool  # whether the call's guests have arrived
    outcome: Parcel | Failure
    warned: list[tuple[type[Warning], str]]
    seconds: float  # in the function
    handed_bytes: int  # that went on to the next node


@ray.remote(num_cpus=0, max_concurrency=1, concurrency_groups={"side": 1}, enable_task_events=False)
class Worker:
    def __init__(self) -> None:
        self._mailbox = Mailbox()

    def greet(self, actor: str, node: str, cpus: int, memory: int | None) -> dict[str, str]:
        """It sets the threads, since `__init__` would run on another thread than the work."""
        self._name, here.name, here.declared_memory = actor, node, memory
        torch.set_num_threads(max(1, min(cpus, psutil.cpu_count(logical=False) or cpus)))
        return versions.own()

    @ray.method(concurrency_group="side")  # type: ignore[untyped-decorator]
    def pulse(self) -> float | None:
        """The seconds without progress, or `None` while it waits for its neighbour."""
        return None if self._mailbox.waiting else here.seconds_stalled()

    @ray.method(concurrency_group="side")  # type: ignore[untyped-decorator]
    def deliver(self, mail: bytes) -> None:
        """It takes a letter's number and the letter, pickled."""
        self._mailbox.put(*pickle.loads(mail))

    def dismiss(self, keys: list[int]) -> None:
        travel.dismiss(keys)

    def run(self, order: bytes) -> bytes:
        """It takes a pickled `Order`, and gives a pickled `Reply`."""
        call, dismissed, handed, onward, number = pickle.loads(order)
        arrived, seconds, letter = False, 0.0, None
        outcome: Parcel | Failure
        with here.clock(), warnings.catch_warnings(record=True) as caught:
            try:
                try:
                    travel.dismiss(dismissed)
                    imports.forget_changed()
                    fn, args = opened(call)
                    arrived = True
                    given = self._received(handed)
                    start = time.perf_counter()
                    result = fn(*given, *args)
                    seconds = time.perf_counter() - start
                    if onward:
                        result, letter = (result[0], None), self._pack(result[1])
                finally:
                    if onward:
                        with suppress(ValueError):  # it has gone, which the notebook will report
                            _actor(onward).deliver.remote(pickle.dumps((number, letter)))
                outcome = self._pack(result)
            except BaseException as error:  # a hook's `sys.exit` must not end the actor
                outcome = self._failure(error)
            code.warn_of_changes()
        warned = [(_built_in(each.category), str(each.message)) for each in caught]
        return pickle.dumps(Reply(arrived, outcome, warned, seconds, len(letter or b"")))

    def _received(self, handed: Parcel | int | None) -> tuple[object, ...]:
        if isinstance(handed, int):
            handed = self._mailbox.take(handed)
            here.beat()
            if handed is None:
                raise RuntimeError("Called off, since an earlier node failed.")
        return () if handed is None else (opened(handed),)

    def _pack(self, value: object) -> Parcel:
        return NodePacker(self._name).pack(value)

    def _failure(self, error: BaseException) -> Failure:
        def packed(each: BaseException | None) -> Parcel | None:
            try:
                return self._pack(each)
            except Exception:  # a user's own kind of exception; `words` then stands in
                return None

        words, lines = f"{type(error).__name__}: {error}", traceback.format_exception(error)
        return Failure(packed(error), packed(error.__cause__), words, "".join(lines))


@cache
def _actor(name: str) -> Any:
    """Such a handle does not keep the actor alive."""
    return ray.get_actor(name)


def _built_in(category: type[Warning]) -> type[Warning]:
    return next(kind for kind in category.__mro__ if kind.__module__ == "builtins")
