"""`llmlab.headroom`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from llmlab.dtypes import dtype_name, parse_dtype
from llmlab.errors import LlmlabError
from llmlab.inspect.headroom.meter import Meter
from llmlab.inspect.reference_run import reference_run
from llmlab.inspect.reruns import unit_progress
from llmlab.inspect.tracing import keeping
from llmlab.inspect.tracing.tracing import check_model
from llmlab.models.engine.private import Snapshot
from llmlab.models.generation.prompts import PromptLike
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import Model, engine_of, start_run
from llmlab.placement.memory import reporting_no_memory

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
    `.masked` has the same columns for the cells of `attn.qk` that the mask hides.
    """
    from llmlab.inspect.headroom.result import Headroom, Row

    check_model("headroom", model)
    target, engine = parse_dtype(dtype), engine_of(model)
    with (
        start_run(model, prompt, max_new_tokens, Sampling()) as run,
        unit_progress("headroom", engine.spec, run) as reached,
        engine.locked(),
        reporting_no_memory("headroom", "Use fewer tokens."),
    ):
        meter = Meter(reached)
        source = Snapshot(engine, live=True)
        reference_run(source, engine.program, run, meter, Meter.measure_scores, model.settings)
    if meter.not_finite:
        raise LlmlabError(
            f"{meter.not_finite} is not finite even in float32, so there is no headroom to "
            "measure. llmlab.trace says why, and llmlab.audit checks the weights."
        )

    def rows(absmax: dict[str, float]) -> Iterator[Row]:
        for name, site in meter.program.sites.items():
            if site.part_of is None and name in absmax:
                holder = keeping.site_dtype(site, meter.program.units[site.unit], target)
                yield name, site.block, absmax[name], absmax[name] / torch.finfo(holder).max

    return Headroom.of(rows(meter.absmax), rows(meter.masked), model.name, dtype_name(target))
