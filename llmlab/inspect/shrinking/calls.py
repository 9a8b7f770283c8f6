"""Writes a format for each tensor as a few calls of `model.quantize`."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from llmlab.inspect.shrinking.matrices import Choice, Matrix, Use
from llmlab.models.weights.packing import matches
from llmlab.placement.units import Unit, selector_for


class Quantize(NamedTuple):
    format: str | None
    blocks: str = "*"
    tensors: str = "*"

    def __str__(self) -> str:
        arguments = [json.dumps(self.format) if self.format else "None"]
        arguments += [json.dumps(self.blocks)] * (self.blocks != "*")
        arguments += [f"tensors={json.dumps(self.tensors)}"] * (self.tensors != "*")
        return f"model.quantize({', '.join(arguments)})"


def calls_for(matrices: Sequence[Matrix], choice: Choice, units: Sequence[Unit]) -> list[Quantize]:
    """The first covers the whole model, and so also replaces the formats that it has now."""
    # A format that some matrix cannot take would warn, or be undone again for most of them.
    everywhere = (f for f in choice.values() if all(f in matrix.sizes for matrix in matrices))
    base = next(iter(Counter(everywhere).most_common(1)), (None,))[0]
    by_unit: dict[Unit, list[Use]] = {unit: [] for unit in units}
    for matrix in matrices:
        for use in matrix.uses:
            by_unit[use.unit].append(use)

    exceptions: dict[str, dict[str | None, list[Unit]]] = {}  # by glob, then by format
    for unit, uses in by_unit.items():
        for name in dict.fromkeys(use.param.name for use in uses):
            if (format := choice[name]) != base:
                exceptions.setdefault(_glob(name, uses), {}).setdefault(format, []).append(unit)
    return [
        Quantize(base),
        *(
            Quantize(format, selector_for(chosen), glob)
            for glob, by_format in exceptions.items()
            for format, chosen in sorted(by_format.items(), key=lambda pair: pair[0] or "")
        ),
    ]


def _glob(name: str, unit: Sequence[Use]) -> str:
    """The shortest ending of a name that no other matrix of its unit has."""
    parts, others = name.split("."), [use for use in unit if use.param.name != name]
    endings = (".".join(["*", *parts[start:]]) for start in range(len(parts) - 2, 0, -1))
    for glob in ("*", *endings):
        if not any(matches(glob, use.role, use.param) for use in others):
            return glob
    return name
