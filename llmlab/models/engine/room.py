"""Refuses a pass whose scores or logits cannot fit in RAM.

Under a container's limit an allocation succeeds, and the process is killed when it writes there. So
the two kinds of tensor that can dwarf the rest are sized before anything runs.
"""

from collections.abc import Iterable

from llmlab.errors import OutOfMemoryError
from llmlab.models.program.program import UnitProgram
from llmlab.placement.memory import HOST
from llmlab.placement.units import describe_unit
from llmlab.sizes import format_size

_SMALL = 2**26  # bytes; not worth asking the system about


def check_room(units: Iterable[UnitProgram], rows: int, tokens: int, past: int = 0) -> None:
    needs = [(_least_bytes(unit, past + tokens) * rows * tokens, unit) for unit in units]
    n_bytes, unit = max(needs, key=lambda need: need[0])
    if n_bytes > _SMALL and n_bytes > (available := HOST.available()):
        what, advice = "logits", ""
        if unit.unit != "head":
            what = "scores of eager attention"
            advice = ", or a fused kernel such as sdpa and no hook on the scores"
        raise OutOfMemoryError(
            f"The {what} in {describe_unit(unit.unit)} would take {format_size(n_bytes)} for "
            f"{rows} × {tokens:,} tokens, and {format_size(available)} of memory is free. Use "
            f"fewer tokens{advice}."
        )


def _least_bytes(unit: UnitProgram, keys: int) -> int:
    """For one token. It is a lower bound, so nothing that would fit is refused."""
    if unit.device.compute != HOST:
        return 0
    sites = unit.sites.values()
    cells = sum(site.width for site in sites if site.holds == "logits")
    if binding := unit.bindings.get("attention"):
        kernel = binding.kernel
        if kernel.ours and not kernel.fused:  # it holds qk, scores and pattern at once
            cells += sum(site.heads * keys for site in sites if site.axes == "scores")
    return cells * unit.dtype.itemsize
