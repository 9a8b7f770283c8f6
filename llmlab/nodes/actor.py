"""The Ray actor on a node. It calls what the notebook asks for, one function at a time."""

import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import psutil
import ray
import torch

from llmlab.nodes import code, here, imports, travel, versions
from llmlab.nodes.parcels import NodePacker, Parcel


class Order(NamedTuple):
    actor: str  # the name of the one that it is for
    call: Parcel  # a function and its arguments


class Failure(NamedTuple):
    """An exception. Pickling loses its cause and its traceback, and may fail altogether."""

    error: Parcel | None
    cause: Parcel | None
    words: str
    traceback: str


class Reply(NamedTuple):
    opened: bool  # whether the order's guests have arrived
    outcome: Parcel | Failure
    warned: list[tuple[type[Warning], str]]
    seconds: float  # in the function
    handed_bytes: int = 0  # that went on to the next node
    onward: Any = None  # a reference to that node's reply


@ray.remote(num_cpus=0, max_concurrency=1, concurrency_groups={"side": 1})
class Worker:
    def greet(self, actor: str, node: str, cpus: int, memory: int | None) -> dict[str, str]:
        """It sets the threads, since `__init__` would run on another thread than the work."""
        self._name, here.name, here.declared_memory = actor, node, memory
        torch.set_num_threads(max(1, min(cpus, psutil.cpu_count(logical=False) or cpus)))
        return versions.own()

    @ray.method(concurrency_group="side")  # type: ignore[untyped-decorator]
    def pulse(self) -> float:
        return here.seconds_stalled()

    def dismiss(self, keys: list[int]) -> None:
        travel.dismiss(keys)

    def run(
        self, orders: Sequence[Order], handed: Parcel | None, dismissed: Sequence[int] = ()
    ) -> Reply:
        """Drop the `dismissed` guests, carry out the first order, and pass the others on.

        With `handed`, the function takes that as its first argument, and returns a pair: its
        result, and what to hand to the next function. The last one's goes to the notebook.
        """
        order, *rest = orders
        opened, seconds, passed_on = False, 0.0, None
        outcome: Parcel | Failure
        with here.clock(), warnings.catch_warnings(record=True) as caught:
            try:
                travel.dismiss(dismissed)
                imports.forget_changed()
                fn, args = order.call.open()
                opened, given = True, () if handed is None else (handed.open(),)
                start = time.perf_counter()
                result = fn(*given, *args)
                seconds = time.perf_counter() - start
                if rest:
                    result, passed_on = (result[0], None), self._pack(result[1])
                outcome = self._pack(result)
            except BaseException as error:  # a hook's `sys.exit` must not end the actor
                outcome, passed_on = self._failure(error), None
            code.warn_of_changes()
        warned = [(_built_in(each.category), str(each.message)) for each in caught]
        if passed_on is None:
            return Reply(opened, outcome, warned, seconds)
        onward = None
        with suppress(ValueError):  # the next actor has gone, which the notebook will report
            onward = _actor(rest[0].actor).run.remote(rest, passed_on)
        return Reply(opened, outcome, warned, seconds, len(passed_on.data), onward)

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
