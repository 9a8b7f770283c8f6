"""The ways in which code is known to misread each op."""

from collections.abc import Iterator

from llmlab.inspect.replaying.misreadings import attention, positions, tokenwise
from llmlab.inspect.replaying.misreadings.common import Clues, Misreading
from llmlab.inspect.replaying.operation import NORMS, Operation

_OF_OP = {
    "rope": positions.of_rope,
    "embedding": positions.of_embedding,
    "attention": attention.of_attention,
    "linear": tokenwise.of_linear,
    "activation": tokenwise.of_activation,
    "softcap": tokenwise.of_softcap,
    "add": tokenwise.of_add,
    **dict.fromkeys(NORMS, tokenwise.of_norm),
}


def misreadings(operation: Operation, clues: Clues) -> Iterator[Misreading]:
    if operation.op in _OF_OP:
        yield from _OF_OP[operation.op](operation, clues)
