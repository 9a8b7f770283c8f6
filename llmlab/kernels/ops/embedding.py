"""A lookup in the table of tokens or of learned positions.

Only the rows that a pass uses are fetched, which may be from disk, so those are its argument.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from llmlab.kernels.contract.misreading import (
    BoundOp,
    Clues,
    Misreading,
    position_offsets,
)
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import exact_but_for_a_cast


def _rows(op: BoundOp) -> Sequence[Tensor]:
    """The weight is the whole table of positions, or the rows for the run's tokens."""
    weight, positions = op.constants["weight"], op.tokens.positions
    if weight.ndim == 2:
        return [weight[positions.clamp(0, len(weight) - 1)]]
    return [weight[:, : positions.shape[1]]]


def _misreadings(op: BoundOp, clues: Clues) -> Iterator[Misreading]:
    if op.constants["weight"].ndim == 2:
        yield from position_offsets(op, clues)


OP = Op(
    name="embedding",
    arguments={"rows": "table"},
    swappable=False,
    definition=lambda rows: rows,
    elementwise=True,
    rule=exact_but_for_a_cast,
    tables=_rows,
    misreadings=_misreadings,
)
