"""The ways in which an object can reach a node, other than as a copy in every call.

| A class that is | Has | For |
|---|---|---|
| `Twinned` | A twin on each node, sent once and freed with the original | Programs, stages |
| `Roaming` | Its contents in one process at a time | KV caches, logs of activations |
| `Staying` | Its contents in the process that made it, behind a `Left` | Copies of failing calls |

A class may also define `_portable_`, which is its `__reduce__` between processes of a cluster.
"""

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from llmlab.errors import NodeError
from llmlab.nodes import here
from llmlab.nodes.link import Link, by_actor

T = TypeVar("T")
Contents = dict[str, Any]


class Twinned:
    """What the original does after it was sent does not reach its twins, unless it has a stamp."""

    def twin_contents(self) -> Contents:
        return vars(self)

    def become_twin(self, contents: Contents) -> None:
        """On a node, in place of `__init__`."""
        vars(self).update(contents)

    def stamp(self) -> object:
        """Whenever this has changed, the contents are sent again."""
        return None

    def stamped_parts(self) -> Iterable["Twinned"]:
        """Those among its contents that have a stamp, which is checked at every call."""
        return ()


class Roaming:
    """A call takes its contents to the node, and they stay there until `recall`."""

    def pack_up(self) -> None:
        """It is about to leave this process."""

    def vacate(self) -> None:
        """The contents have arrived on a node, so the notebook lets go of them."""
        vars(self).clear()


class Staying:
    """It is too large to send unasked. Other processes get a `Left` in its place."""


@dataclass
class Passport:
    """What the notebook knows of an object that it has sent."""

    key: int
    sent_to: set[Link] = field(default_factory=set)
    stamps: dict[Link, object] = field(default_factory=dict)  # of the twins known to exist
    away: Link | None = None  # where a roaming object's contents are


_passports: dict[int, Passport] = {}  # by `id`, so that a copy of an object has none
_keys = itertools.count(1)
guests: dict[int, Any] = {}  # on a node: all that it keeps for the notebook, by key
guest_stamps: dict[int, object] = {}  # of those that are twins, once they are whole


def passport_of(thing: Twinned | Roaming | Staying) -> Passport:
    if id(thing) not in _passports:
        _passports[id(thing)] = Passport(next(_keys))
        weakref.finalize(thing, _expire, id(thing)).atexit = False
    return _passports[id(thing)]


def _expire(address: int) -> None:
    passport = _passports.pop(address)
    for link in list(passport.sent_to):
        link.forget(passport.key)


def reissue(thing: Twinned, link: Link) -> None:
    """Drop a node's twin, which nothing else there may refer to. The next call makes another."""
    passport = passport_of(thing)
    passport.stamps.pop(link, None)
    link.call(dismiss, [passport.key])


def dismiss(keys: Iterable[int]) -> None:
    """On a node: the notebook has no more use for these."""
    for key in keys:
        guests.pop(key, None)
        guest_stamps.pop(key, None)


def whereabouts(thing: object) -> Link | None:
    """The link to a roaming object's contents, unless they are in this process."""
    passport = _passports.get(id(thing))
    return passport.away if passport else None


def any_lost(things: Iterable[object]) -> bool:
    """Whether a roaming object's contents went with a node."""
    return any(link and link.ended for link in set(map(whereabouts, things)))


def recall(thing: object) -> None:
    """Bring a roaming object's contents into the notebook. Anything else is left as it is."""
    if (link := whereabouts(thing)) is not None:
        passport = _passports[id(thing)]
        vars(thing).update(link.call(_packed_contents, passport.key))
        passport.away, old = None, passport.key
        passport.key, passport.sent_to = next(_keys), set()
        link.forget(old)


def _packed_contents(key: int) -> Contents:
    guests[key].pack_up()
    return dict(vars(guests[key]))


class Left(Generic[T]):
    """Stands for a `Staying` thing in another process, which keeps it for as long as this lives."""

    def __init__(self, actor: str, node: str, key: int) -> None:
        self._actor, self._node, self._key = actor, node, key

    def fetch(self) -> T:
        link = by_actor.get(self._actor)
        if link is None or link.ended:
            raise NodeError(
                f"The Ray node {self._node!r} held these values, and has failed or been let go "
                "since. Run the model again, and save them before you close it.",
                self._node,
            )
        return _made(*link.call(_kind_and_contents, self._key))  # type: ignore[no-any-return]

    def _portable_(self) -> tuple[Any, ...]:
        return left, (self._actor, self._node, self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        """A user's pickle or copy has the thing itself, if it can still be had."""
        try:
            thing = self.fetch()
        except NodeError:
            return self._portable_()
        return _made, (type(thing), vars(thing))


_left: weakref.WeakValueDictionary[tuple[str, int], Any] = weakref.WeakValueDictionary()


def keep(thing: Staying) -> int:
    """The key under which this process has it, for a `Left`. The notebook's actor is "".

    A node keeps the thing until it is dismissed. In the notebook, that is up to its owner.
    """
    key = -passport_of(thing).key  # so that none is the key of something that the notebook sent
    if here.name:
        guests[key] = thing
    else:
        _left["", key] = thing
    return key


def left(actor: str, node: str, key: int) -> Any:
    """The notebook has one `Left` for a thing, however often it is told of it."""
    found = _left.get((actor, key))
    if found is None:
        found = _left[actor, key] = Left(actor, node, key)
        if not here.name and (link := by_actor.get(actor)):
            link.lent.add(found)
            weakref.finalize(found, link.forget, key).atexit = False
    return found


def _made(kind: Any, contents: Contents) -> Any:
    thing = kind.__new__(kind)
    vars(thing).update(contents)
    return thing


def fetched(thing: T | Left[T]) -> T:
    return thing.fetch() if isinstance(thing, Left) else thing


def _kind_and_contents(key: int) -> tuple[Any, Contents]:
    return type(guests[key]), vars(guests[key])
