"""The result of `llmlab.shrink`."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from llmlab import colours, markup
from llmlab.errors import LlmlabError
from llmlab.inspect.shrinking.calls import Quantize
from llmlab.inspect.shrinking.llama_quantize import Recipe
from llmlab.models.program.settings import Settings
from llmlab.placement.units import Unit
from llmlab.sizes import format_size

if TYPE_CHECKING:
    import pandas as pd


class Row(NamedTuple):
    tensor: str
    unit: Unit
    format: str
    bytes: int
    estimated_kl: float
    estimated_kl_q4_0: float  # NaN if it cannot take that format, or would be no smaller in it


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Shrunk:
    """A format for each matrix. It prints as the calls that apply it.

    `settings` are the model's with those formats, and `bytes` is the size of all weights under
    them. `kl` was measured with them on the prompts, against float32 with `eager`, as `scan` does.
    """

    settings: Settings
    bytes: int
    kl: float
    _calls: Sequence[Quantize]
    _rows: Sequence[Row]
    _recipe: Recipe
    _size: int  # that was asked for
    _tokens: int
    _notes: Sequence[str]

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each matrix: `unit`, `format`, `bytes`, and two estimates of its share of KL.

        `estimated_kl` is for its format, and `estimated_kl_q4_0` shows how fragile it is. They
        leave out what is lost when rounding sends a token to other experts, which `kl` includes.
        """
        import pandas as pd

        return pd.DataFrame(self._rows, columns=list(Row._fields)).set_index("tensor")

    @property
    def llama_quantize(self) -> list[str]:
        """The command that makes these formats with llama.cpp, from `in.gguf` to `out.gguf`."""
        options, kind, obstacle = self._recipe
        if obstacle:
            raise LlmlabError(f"llama-quantize has no options for this result: {obstacle}.")
        return ["llama-quantize", *options, "in.gguf", "out.gguf", kind]

    def _headline(self) -> str:
        size = f"{format_size(self.bytes)} ({self.bytes:,} bytes of the {self._size:,} allowed)"
        if math.isfinite(self.kl):
            return f"KL {self.kl:.2g} in {size}"
        return f"The run is not finite in {size}. Apply it, and llmlab.scan finds where"

    def _scope(self) -> list[str]:
        seen = f"It was measured on the {self._tokens:,} tokens that the search saw."
        return [f"{seen} Check it on other text with llmlab.scan.", *self._notes]

    def _command(self) -> list[str]:
        """Lines for a shell, with an option on each."""
        options, kind, obstacle = self._recipe
        if obstacle:
            return [f"llama-quantize cannot do the same: {obstacle}."]
        first, *rest = shlex.join(options).replace(" --", "\n--").splitlines()
        lines = [f"llama-quantize {first} \\", *(f"  {line} \\" for line in rest)]
        return [*lines, f"  in.gguf out.gguf {kind}"]

    def __repr__(self) -> str:
        above = [f"# {line}" for line in (self._headline(), *self._scope())]
        below = [f"# {line}" for line in self._command()]
        return "\n".join([*above, *map(str, self._calls), "", *below])

    def _repr_html_(self) -> str:
        by_format: dict[str, list[Row]] = {}
        for row in sorted(self._rows, key=lambda row: row.format):
            by_format.setdefault(row.format, []).append(row)
        summary = [
            (format, len(rows), format_size(sum(row.bytes for row in rows)))
            for format, rows in by_format.items()
        ]
        colour = colours.GREY if math.isfinite(self.kl) else colours.RED
        command = markup.text("\n".join(self._command()))
        return (
            markup.verdict(self._headline(), colour, " ".join(self._scope()))
            + markup.table(["format", "matrices", "size"], summary)
            + markup.text("\n".join(map(str, self._calls)))
            + f"<details><summary>With llama.cpp</summary>{command}</details>"
        )
