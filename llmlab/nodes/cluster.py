"""The nodes of the cluster that the user has connected to, and the links to those in use."""

import math
import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from llmlab.errors import LlmlabError, NodeError
from llmlab.nodes import chores, versions
from llmlab.nodes.link import Link, Node
from llmlab.nodes.patience import patience

NAME = r"[\w.:-]*\w"  # of a node
CONNECTING = 'import ray; ray.init(address="auto", ignore_reinit_error=True)'
_SHORT_ID = 8  # digits

_links: dict[str, Link] = {}  # by the node's name
_tenancies: weakref.WeakSet["Tenancy"] = weakref.WeakSet()
_lock = threading.RLock()


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def nodes() -> list[Node]:
    """Those that are alive, by name. A node whose name is not its alone goes by its id's start."""
    if not is_connected():
        raise NodeError(
            "This process is not connected to a Ray cluster, and llmlab never starts one. Install "
            'Ray with pip install "llmlab[ray]", start it on each machine as docs/machines.md '
            f"shows, and then run: {CONNECTING}"
        )
    alive = [each for each in sys.modules["ray"].nodes() if each["Alive"]]
    uses = Counter(each["NodeName"] for each in alive)

    def described(each: dict[str, Any]) -> Node:
        name, node_id, has = each["NodeName"], each["NodeID"], each["Resources"]
        own = name if uses[name] == 1 and re.fullmatch(NAME, name) else node_id[:_SHORT_ID]
        cpus, gpus = (math.ceil(has.get(kind, 0)) for kind in ("CPU", "GPU"))
        return Node(own, node_id, cpus, gpus, int(has.get("memory", 0)) or None)

    return sorted(map(described, alive))


def as_known(node: Node) -> Node:
    """Under the name that models already use for it, if they do."""
    links = (link for link in list(_links.values()) if link.node.id == node.id and not link.ended)
    return next((link.node for link in links), node)


def _find(name: str) -> Node:
    alive = nodes()
    known = _links[name].node.id if name in _links else None  # its name may be shared by now
    found = [node for node in alive if node.id == known or node.name == name]
    found = found or [n for n in alive if len(name) >= _SHORT_ID and n.id.startswith(name)]
    if not found:
        raise NodeError(
            f"The Ray cluster has no live node {name!r}. It has "
            f"{', '.join(repr(node.name) for node in alive)}; llmlab.ray_devices() lists their "
            "devices. If that node has died, place its blocks elsewhere with model.place.",
            name,
        )
    return found[0]._replace(name=name)


def open_link(name: str) -> Link:
    """The link to a node. If there is none, or it has ended, a new actor begins to start."""
    with _lock:
        if name not in _links or _links[name].ended:
            patience()  # a bad value is refused now, and not when a node is first slow
            node = _find(name)
            from llmlab.nodes.ray_link import RayLink

            _links[name] = RayLink(node)
        return _links[name]


def link_to(name: str) -> Link:
    link = open_link(name)
    link.wait_until_ready()
    return link


def live_link(name: str) -> Link | None:
    """Without starting an actor."""
    link = _links.get(name)
    return None if link is None or link.ended else link


def has_failed(name: str) -> bool:
    return name in _links and _links[name].ended


def differing_versions(names: Iterable[str]) -> dict[str, dict[str, str]]:
    """By node, for those of these that have any."""
    links = (_links[name] for name in names if name in _links)
    return {link.name: link.differences for link in links if link.differences}


def version_notes(names: Iterable[str]) -> list[str]:
    return [versions.words(*each) for each in differing_versions(names).items()]


class Tenancy:
    """Keeps the actors that it has used alive, until it is ended or collected."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.ended = False

    def include(self, names: Iterable[str]) -> None:
        """Start the actors of these nodes, all at once."""
        for name in names:
            self.require_open()
            with _lock:
                if not self.names:
                    _tenancies.add(self)
                    weakref.finalize(self, chores.later, _close_unused).atexit = False
                self.names.add(name)
            open_link(name)

    def link(self, name: str) -> Link:
        if self.ended or name not in self.names:
            self.include([name])
        return link_to(name)

    def require_open(self) -> None:
        if self.ended:
            raise LlmlabError("This model has been closed. Load it again.")

    def end(self, *, at_once: bool = False) -> None:
        """An actor that keeps a result's values outlives that result, unless it ends `at_once`."""
        self.ended = True
        _close_unused(self.names if at_once else ())


def _close_unused(at_once: Collection[str] = ()) -> None:
    with _lock:
        used = {name for each in _tenancies if not each.ended for name in each.names}
        for name in _links.keys() - used:
            if name in at_once or not (lent := list(_links[name].lent)):
                _links.pop(name).close()
            else:
                weakref.finalize(lent[0], chores.later, _close_unused).atexit = False
