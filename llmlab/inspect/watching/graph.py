"""The autograd graph: its nodes, and which module and op made each."""

import re
from bisect import bisect_right
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from llmlab.inspect.watching.record import Place, Step

Node = Any  # of the autograd graph


def in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


class Maker(NamedTuple):
    """What made a node of the autograd graph."""

    step: Step
    place: Place
    op: str


class Timeline:
    """Finds a node's maker without touching the graph: each thread numbers its nodes in order."""

    def __init__(self) -> None:
        self._starts: list[int] = []  # the number of each maker's first node
        self._makers: list[Maker | None] = []

    def note(self, maker: Maker | None) -> None:
        number = torch._C._autograd._get_sequence_nr()
        while self._starts and self._starts[-1] >= number:  # it made no node
            self._starts.pop()
            self._makers.pop()
        self._starts.append(number)
        self._makers.append(maker)

    def maker(self, node: Node) -> Maker | None:
        if hasattr(node, "variable"):  # a leaf's node has no number
            return None
        at = bisect_right(self._starts, node._sequence_nr()) - 1
        return self._makers[at] if at >= 0 else None


def nodes_of(roots: Any) -> list[Node]:
    """Every node that a backward pass from these tensors or gradient edges can reach."""
    pending = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen: dict[Node, None] = {}
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [following for following, _ in node.next_functions]
    return list(seen)


def op_of(node: Node) -> str:
    """`log_softmax` for `LogSoftmaxBackward0`. A function written in Python keeps its name."""
    name = re.sub(r"Backward\d*$", "", node.name().split("::")[-1])
    is_python = isinstance(node, BackwardCFunction)
    return name if is_python else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
