"""What the notebook can ask of a node. `ray_link.py` does it through Ray."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
Errand = tuple["Link", Callable[..., Any], tuple[Any, ...]]  # a node, a function and its arguments


class Node(NamedTuple):
    """With the resources that it offers to Ray."""

    name: str
    id: str
    cpus: int
    gpus: int
    memory: int | None


class Done(NamedTuple):
    result: Any
    seconds: float  # that the function took on its node


class Link(ABC):
    """To one actor. Once it has `ended`, all that the actor held is gone, and a call is an error.

    A call raises what its function raised, or a `NodeError` if the node fails.
    """

    def __init__(self, node: Node, actor_name: str) -> None:
        self.node, self.name, self.actor_name = node, node.name, actor_name
        self.n_bytes = 0  # of all the parcels to and from the node
        self.differences: dict[str, str] = {}  # its versions, where they are not the notebook's
        self.lent: weakref.WeakSet[Any] = weakref.WeakSet()  # what stands for things that it keeps
        self._answers: dict[Hashable, Any] = {}
        by_actor[actor_name] = self

    @property
    @abstractmethod
    def ended(self) -> bool: ...

    @abstractmethod
    def wait_until_ready(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def start(self, errands: Sequence[Errand], *handed: object) -> Iterator[Done]:
        """Start the first errand, which is this link's. Iterating waits for the results."""

    @abstractmethod
    def post(self, fn: Callable[..., object], *args: Any) -> None:
        """`call`, without waiting or learning how it went. Later calls run after it."""

    @abstractmethod
    def forget(self, key: int) -> None:
        """Have the node drop something that it keeps. It is safe in a finaliser."""

    def call(self, fn: Callable[..., T], *args: Any) -> T:
        """`fn(*args)` on the node."""
        [done] = self.start([(self, fn, args)])
        result: T = done.result
        return result

    def ask(self, question: Hashable, fn: Callable[..., T], *args: Any) -> T:
        """`call`, for an answer that does not change."""
        if question not in self._answers:
            self._answers[question] = self.call(fn, *args)
        answer: T = self._answers[question]
        return answer


by_actor: weakref.WeakValueDictionary[str, Link] = weakref.WeakValueDictionary()


def relay(errands: Sequence[Errand], first: object) -> Iterator[Done]:
    """Call each function on its node in turn, and give each result as it comes.

    A function takes what the one before it handed on, and then its own arguments. It returns its
    result and what to hand on, which goes straight to the next node. The results here are those
    pairs, and only the last has what was handed on.
    """
    return errands[0][0].start(errands, first)


def gather(errands: Sequence[Errand]) -> list[Any]:
    """Call each function on its node, all at the same time."""
    started = [errand[0].start([errand]) for errand in errands]
    return [done.result for each in started for done in each]
