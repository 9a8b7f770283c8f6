"""One forward pass of llama.cpp, as the graph that the child recorded."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

_VIEWS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
_COPY = re.compile(r"[^#]+#(?P<name>.+)#\d+")  # what llama.cpp calls a copy on another device


@dataclass(frozen=True, eq=False)
class Node:
    op: str  # "NONE" for a weight or an input
    name: str
    type: str
    partner: str  # what a product with this as its matrix converts the activations to
    width: int
    size: int
    view_offset: int  # in bytes
    sources: tuple["Node", ...]
    start: int | None = None  # of its values in the child's file, if they were recorded

    def behind(self, *ops: str) -> "Node":
        """The node that this one comes from through views, and through any of `ops`."""
        node = self
        while node.op in _VIEWS or node.op in ops:
            node = node.sources[0]
        return node

    def values(self) -> "Node":
        """The node that computed these same values, in this order."""
        node = self
        # The last block picks the rows that need logits, and all of them do.
        while node.op in ("RESHAPE", "GET_ROWS") and node.sources[0].op != "NONE":
            if node.sources[0].size != node.size:
                break
            node = node.sources[0]
        return node


class Graph:
    """Finds nodes by the weight that they read, since their names vary with the architecture."""

    def __init__(self, entries: list[dict[str, Any]], weights: Collection[str]) -> None:
        self._weights = weights
        self._readers: dict[str, Node] = {}
        self._consumers: dict[Node, list[Node]] = {}
        self.nodes: list[Node] = []
        latest: dict[str, Node] = {}
        for entry in entries:
            sources = tuple(self.nodes[index] for index in entry.pop("sources"))
            node = Node(**entry, sources=sources)
            if node.op == "NONE" and (copy := _COPY.fullmatch(node.name)):
                node = latest.get(copy["name"], node)
            latest[node.name] = node
            self.nodes.append(node)
            for source in node.sources if node.op not in _VIEWS else ():
                self._consumers.setdefault(source.behind(), []).append(node)
            for source in node.sources:
                if self.is_weight(source):
                    self._readers[source.name] = node

    def is_weight(self, node: Node) -> bool:
        return node.op == "NONE" and node.name in self._weights

    def reader(self, weight: str, op: str) -> Node | None:
        """The last node that reads a tensor of the file, if that is such an op."""
        node = self._readers.get(weight)
        return node if node and node.op == op else None

    def consumers(self, node: Node | None, op: str) -> list[Node]:
        """The nodes of this op that read a node, or a view of it."""
        readers = self._consumers.get(node, []) if node else []
        return [each for each in readers if each.op == op]

    def consumer(self, node: Node | None, op: str) -> Node | None:
        """The first of those."""
        return next(iter(self.consumers(node, op)), None)

    def of_op(self, *ops: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.op in ops)
