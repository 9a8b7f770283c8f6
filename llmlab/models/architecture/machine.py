"""All that the decoder can do. Three machines run it, and each has its own kind of value `V`.

| Machine | A value is | It gives |
|---|---|---|
| `outline.py` | A shape, and the site that it came from | The sites, their graph, the weights |
| `forward/dispatch.py` | A tensor | The numbers, one op at a time |
| `forward/recording.py` | A buffer | The instructions of the fused path |
"""

from typing import Any, Literal, NamedTuple, NoReturn, Protocol, TypeVar

from llmlab.errors import LlmlabError
from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.sites import Holds

V = TypeVar("V")
Index = Literal["ids", "positions"]  # what picks a table's row for each token


class At(NamedTuple):
    """The site at which an op's output is shown, and what that output means."""

    name: str  # within its unit
    holds: Holds | None = None  # None is what the op's first input holds
    heads: int | None = None  # the output is split into so many
    # For a step on the way to a site, which users know only by that site's name: that site,
    # and what to call the step in a verdict.
    part_of: str | None = None
    words: str = ""
    routed: bool = False  # the chosen experts compute it


class Machine(Protocol[V]):
    def run(self, at: At, op: str, *args: V | float | None, **options: Any) -> V:
        """One op of `kernels/ops`. This, `attend` and `carry` are all the arithmetic there is."""

    def attend(self, at: At, inner: tuple[At, ...], q: V, k: V, v: V, **options: Any) -> V:
        """Attention, whose `inner` results are sites too unless its kernel is fused."""

    def carry(self, at: At, state: At, op: str, *args: V | None, **options: Any) -> V:
        """A recurrent op, which gets its last two arguments from the block's state.

        Padding is zeroed in its inputs. The state that it leaves is shown at a site too.
        """

    def show(self, at: At, x: V) -> V:
        """A site for a value that is passed on as it is."""

    def remember(self, k: V, v: V) -> tuple[V, V]:
        """Add keys and values to the block's KV cache, and give all that its queries can see.

        If `v` is `k`, they are stored once.
        """

    def weight(self, role: str, *shape: int) -> V | None:
        """A parameter, such as `"attn.q.weight"`. A bias that the model lacks is `None`."""

    def experts(self, role: str, chosen: V, *shape: int) -> V | None:
        """A parameter whose first axis is the experts. Only those in `chosen` will be read."""

    def rows(self, role: str, index: Index, *shape: int) -> V:
        """Each token's row of an embedding table."""

    def rotary_tables(self, rotary: Rotary) -> tuple[V, V]:
        """The cosines and sines for this pass's tokens."""

    def rounded(self, number: float) -> float:
        """The nearest number in the unit's dtype."""

    def join_heads(self, x: V) -> V:
        """`[batch, heads, tokens, n]` as `[batch, tokens, heads * n]`."""

    def width(self, x: V) -> int:
        """The size of the last axis."""


class UnrecordableError(LlmlabError):
    """The decoder did something that the fused path would not repeat."""


class Opaque:
    """A value that refuses all arithmetic, which would otherwise be lost without a word."""

    def _refuse(self, *_: object) -> NoReturn:
        raise UnrecordableError(
            "The decoder computes outside an op, which can be neither traced nor recorded. Use "
            'm.run with an op of llmlab/kernels/ops, such as "scale" for a product with a number.'
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _refuse
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __rmatmul__ = _refuse
    __getitem__ = __setitem__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # Python asks for these itself
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        Opaque()._refuse()
