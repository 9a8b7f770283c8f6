"""`llmlab.plan`, and the `"auto"` placement that is built on it."""

import os
import warnings
from collections import Counter
from dataclasses import replace

import torch

from llmlab.dtypes import DTYPES, is_auto
from llmlab.errors import LlmlabError, OutOfMemoryError, UnsupportedError, flag, whole_number
from llmlab.kernels import registry
from llmlab.models.architecture.param import Params
from llmlab.models.architecture.spec import Spec
from llmlab.models.checkpoint.opening import open_source
from llmlab.models.planning.needs import unit_needs
from llmlab.models.planning.request import PlanRequest
from llmlab.models.planning.workload import Workload, placement_of
from llmlab.models.program.settings import Settings, default_settings, mixtures_of
from llmlab.placement import planner
from llmlab.placement.devices import DISK
from llmlab.placement.memory import HOST, Memory
from llmlab.placement.placement import (
    Placement,
    all_devices,
    device_runs,
    preferring,
    updated_placement,
    with_mixtures,
)
from llmlab.placement.plan import Plan, machine_budgets, parse_budgets
from llmlab.placement.planner import Budgets
from llmlab.placement.simulated import SimulatedDevice

_CONTEXT = 2048


class _Default(str):
    """A default argument, which can be told from the same text given by the caller."""


class _DefaultNumber(int):
    """The same, for a number."""


_EAGER_IF_IT_FITS, _USUAL_CONTEXT = _Default("eager"), _DefaultNumber(_CONTEXT)


def plan(
    source: str | os.PathLike[str],
    *,
    memory: object,
    dtype: str | torch.dtype = "auto",
    context: int = _USUAL_CONTEXT,
    batch: int = 1,
    balance: bool = False,
    attention: str = _EAGER_IF_IT_FITS,
    placement: object = "auto",
    revision: str | None = None,
) -> Plan:
    """A placement that fits `memory`, from `config.json` or a GGUF header alone.

        plan = llmlab.plan(source, memory={"cuda:0": "16GiB", "cpu": "32GiB"}, context=4096)
        model = llmlab.load(source, placement=plan)

    Devices fill in the order given, and what is left stays on disk. Experts are the first to leave
    the GPUs, and then the CPU. With `balance`, GPUs that hold the whole model fill to the same
    share instead.

    `context` counts prompt and new tokens, up to the model's own limit. Working memory is counted
    for the `attention` backend; `eager` needs the most, so its plan survives any swap. If you name
    no backend and `eager` cannot fit, the plan is for fused attention, and says so. A `placement`
    of your own, by selector, is sized and checked in place of the planner's.
    """
    budgets, asked = parse_budgets(memory), context is not _USUAL_CONTEXT
    context, batch = whole_number("context", context, 1), whole_number("batch", batch, 1)
    fused = registry.candidates("attention", attention)[0].fused
    files = open_source(source, revision, outline=True)
    config = files.config()
    spec, _ = files.describe()
    if asked and spec.context_reason and spec.context and context > spec.context:
        raise LlmlabError(
            f"context={context:,} is more than the {spec.context:,} tokens that llmlab can run. "
            f"{spec.context_reason} Use context={spec.context} or less."
        )
    chosen, context = config.dtype(dtype), min(context, spec.context or context)
    settings = default_settings(spec.n_blocks, chosen, mixtures_of(spec))
    workload = Workload(spec, files.parameters(), settings, context, batch, fused)
    modules, balance = files.modules(), flag("balance", balance)

    def solve(workload: Workload) -> tuple[Plan, str]:
        given = None if is_auto(placement) else _given(placement, workload, budgets)
        request = PlanRequest(files.name, revision, modules, workload, budgets, balance, given)
        return request.plan(), request.arrangement.passed_over

    try:
        found, passed_over = solve(workload)
    except OutOfMemoryError as eager_error:
        if attention is not _EAGER_IF_IT_FITS:
            raise
        try:
            found, passed_over = solve(replace(workload, fused=True))
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error} These sizes are for fused attention.") from None
        except UnsupportedError:
            raise eager_error from None
        warnings.warn(
            "Eager attention does not fit, so this plan is for fused attention, such as sdpa, "
            'which kernels="auto" chooses. Pass attention="sdpa" to ask for that.',
            stacklevel=2,
        )
    if passed_over:
        warnings.warn(passed_over, stacklevel=2)
    return found


def _given(where: object, workload: Workload, budgets: Budgets) -> Placement:
    """A user's split, on the devices of `budgets`. It must fit them."""
    simulated = [memory for memory in budgets if isinstance(memory, SimulatedDevice)]
    given = updated_placement(workload.settings.placement, where, simulated)
    placement = preferring(with_mixtures(given, mixtures_of(workload.spec)), simulated)
    for device in all_devices(placement):
        if device.compute not in (HOST, *budgets):
            raise LlmlabError(f"placement uses {device.compute.label}. Give its size in memory.")
    if overflow := workload.overflow(placement, budgets):
        raise OutOfMemoryError(f"This placement does not fit: {overflow}")
    return placement


def usual_context(spec: Spec) -> int:
    return min(_CONTEXT, spec.context or _CONTEXT)


def place(
    settings: Settings, where: object, spec: Spec, params: Params, held: Counter[Memory]
) -> Settings:
    """The settings after `model.place(where)`. `held` is what the model takes up now."""
    if isinstance(where, Plan):
        larger = {
            name
            for name in settings.dtypes.values()
            if DTYPES[name].itemsize > DTYPES[where.dtype].itemsize
        }
        if larger:
            raise LlmlabError(
                f"This plan was made for {where.dtype}, and the model is in {larger.pop()}, which "
                "takes more room. Cast it first, or pass plan.placement to place it regardless."
            )
        return settings.with_placement(where.placement)
    if not is_auto(where):
        return settings.with_placement(where)

    choices = {settings.kernels["attention"][block] for block in range(spec.n_blocks)}
    fused = all(registry.candidates("attention", choice)[0].fused for choice in choices)
    needs = unit_needs(spec, params, settings, usual_context(spec), 1, fused=fused)
    placement = placement_of(planner.fit(needs, machine_budgets(held)), spec)
    if on_disk := [selector for selector, device in device_runs(placement) if device == DISK]:
        what = "all units" if on_disk == ["*"] else ",".join(on_disk)
        warnings.warn(
            f"The model does not fit in the free memory, so {what} stay on disk.",
            stacklevel=3,
        )
    return settings.with_placement(placement)
