"""What is known of an engine besides its activations: how it rounds, and what its weights are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from llmlab.models.architecture.spec import Spec
from llmlab.placement.units import Unit


@dataclass(frozen=True, kw_only=True)
class Arithmetic:
    """The roundings that an engine makes on purpose. `verify` allows for each, and gives its cost.

    A rounding is a name that `roundings.rounded` knows, and a format one that
    `formats.typical_error` knows. Sites go by their full names, such as `"blocks.0.attn.q"`.
    """

    dtype: str | None = None  # that it computes in; None leaves it to the arrays
    attention_dtype: str | None = None  # inside attention, if that is coarser
    weights: Mapping[str, str] = field(default_factory=dict)  # by site: its matrix's format
    inputs: Mapping[str, str] = field(default_factory=dict)  # by site: its product's input rounding
    queries: str | None = None  # rounded before the product with the keys
    keys: str | None = None  # as the KV cache holds them
    values: str | None = None
    gelu_table: bool = False  # every GELU is the tanh formula, looked up in float16


class Stored(NamedTuple):
    """One of an engine's parameters."""

    tensor: Tensor  # on the CPU, widened to float32, with the shape and row order of `Param.shape`
    name: str  # the engine's own
    format: str  # such as "Q4_K", "NF4" or "bfloat16"
    update: Tensor | None = None  # the part of `tensor` that an adapter adds


class Mismatch(NamedTuple):
    """A setting of the engine that is not the reference's, and changes the mathematics."""

    site: str  # the first that it affects
    words: str  # a clause, such as "the file's rotary base is 10,000, and the config says 100,000"


class Parameters(Protocol):
    """An engine's weights and settings, where they can be read."""

    def get(self, unit: Unit, role: str) -> Stored | None:
        """A parameter by role, such as `"attn.q.weight"`. `None` if it cannot be read."""

    def mismatches(self, reference: Spec) -> Sequence[Mismatch]: ...
