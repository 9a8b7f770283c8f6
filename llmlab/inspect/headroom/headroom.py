"""`llmlab.headroom`."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name, parse_dtype
from llmlab.errors import LlmlabError
from llmlab.inspect.records import stats
from llmlab.inspect.reruns import Reached, reference_run, unit_progress
from llmlab.inspect.tracing import keeping
from llmlab.inspect.tracing.tracing import check_model
from llmlab.models.engine.private import Snapshot
from llmlab.models.generation.prompts import PromptLike
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import Model, engine_of, start_run
from llmlab.models.program.events import Batch, Call, Observer
from llmlab.models.program.program import Program

if TYPE_CHECKING:
    from llmlab.inspect.headroom.result import Headroom


def headroom(
    model: Model,
    prompt: PromptLike,
    *,
    dtype: str | torch.dtype = "float16",
    max_new_tokens: int = 0,
) -> "Headroom":
    """Where `dtype` would overflow, and how close the rest comes, from one float32 run.

        room = llmlab.headroom(model, "Hello")
        room[room.used > 1], room.plot()

    It is a DataFrame of `site, block, absmax, used`, with the sites that fused attention hides.
    `used` is a share of the dtype's range, or of float32's where the family keeps a site in it.
    """
    from llmlab.inspect.headroom.result import Headroom

    check_model("headroom", model)
    target, engine = parse_dtype(dtype), engine_of(model)
    with (
        start_run(model, prompt, max_new_tokens, Sampling()) as run,
        unit_progress("headroom", engine.spec, run) as reached,
        engine.locked(),
    ):
        reference_run(Snapshot(engine, live=True), run, meter := _Meter(reached))

    rows = []
    for name, site in meter.program.sites.items():
        if site.part_of is None:
            holder = keeping.site_dtype(site, meter.program.units[site.unit], target)
            absmax = meter.absmax[name]
            rows.append((name, site.block, absmax, absmax / torch.finfo(holder).max))
    return Headroom.of(rows, model.name, dtype_name(target))


class _Meter(Observer):
    def __init__(self, reached: Reached) -> None:
        self._reached = reached
        self.absmax: dict[str, float] = {}

    def begin(self, program: Program, batch: Batch) -> None:
        self.program, self._batch = program, batch

    def computed(self, call: Call, hooked: bool) -> None:
        self._reached(call, self._batch)
        self.replaced(call, call.output)

    def replaced(self, call: Call, value: Tensor) -> None:
        name = call.site.shown_as
        absmax = stats.cells_of(value, call, self._batch).values.abs().max()
        if not absmax.isfinite():
            raise LlmlabError(
                f"{name} is not finite even in float32, so there is no headroom to measure. "
                "llmlab.trace says why, and llmlab.audit checks the weights."
            )
        self.absmax[name] = max(self.absmax.get(name, 0.0), float(absmax))
