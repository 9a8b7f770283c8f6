"""Why an op's output is wrong. Each cause is given on evidence, and otherwise it is "unknown"."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.comparing.calls import Logged, Side, UnitCalls
from llmlab.inspect.comparing.configs import differing_keys, op_at
from llmlab.inspect.comparing.log import Change
from llmlab.inspect.judging.errors import judge
from llmlab.inspect.judging.fault import FaultCause
from llmlab.inspect.judging.probing import run_again, writes_to_weights
from llmlab.inspect.wording import exceeds, percent, spell
from llmlab.kernels.contract.call import OpCall, same_bits
from llmlab.kernels.ops import OPS
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Site
from llmlab.models.weights.residency import Key


class Reason(NamedTuple):
    cause: FaultCause
    words: str
    explainable: bool = False  # a known misreading of the op may reproduce the values


def of_change(change: Change) -> Reason:
    if change.by == "cache":
        return Reason("cache", f"the KV cache gave back other {change.victim} than it was given")
    waiting = f"{change.victim}, which a later op had yet to read"
    if change.by == "hook":
        return Reason("hook", f"a hook here wrote over {waiting}")
    advice = "a kernel does that if it returns the same buffer twice"
    return Reason("kernel", f"the {change.site.op} kernel wrote over {waiting} ({advice})")


def written_over(model: Side, site: Site) -> list[Param]:
    """The site's weights that are no longer in memory as the checkpoint has them."""
    home = model.unit.device.home
    if home != model.unit.device.compute:  # a streamed weight is a new copy in every pass
        return []
    return [
        param
        for param in model.params(site).values()
        if not same_bits(
            model.source.weight(Key.of(param, home, model.dtype)).cpu(), model.weight(param)
        )
    ]


def of_written_weights(
    model: Side, site: Site, call: OpCall, params: list[Param], earlier: Collection[Param]
) -> Reason:
    """`earlier` are the weights that had been written over before this run began."""
    kernel, name = model.unit.kernel(call.op), params[0].name
    in_this_run = any(param not in earlier for param in params)
    if not kernel.ours and (in_this_run or writes_to_weights(model.unit, call)):
        words = f"the {call.op} kernel writes to its weight {name}. Load the model again"
        return Reason("kernel", words)
    words = f"{name} is not in memory as it is stored, so something has written over it"
    return Reason("weights", f"{words}. Load the model again")


def of_error(
    calls: UnitCalls,
    logged: Logged,
    at: tuple[int, int],
    model: Side,
    reference: Side,
    earlier: Collection[Param],
) -> Reason:
    """Clears the suspects one by one, for one row and token of a single pass."""
    site, computed = logged.site, logged.before_hooks
    theirs = calls.completed(logged, reference)
    if judge(theirs, computed).excess[at] <= 1:
        return Reason("hook", "a hook changed it")
    ours = calls.completed(logged, model)
    if params := written_over(model, site):
        return of_written_weights(model, site, ours, params, earlier)
    if judge(ours, computed).excess[at] <= 1:  # it is right for what it was given
        return _of_difference(site, ours, theirs, at, model, reference)

    op, dtype = OPS[ours.op], dtype_name(ours.dtype)
    one = op.row(ours, at[0])
    if judge(one, op.plain(one)).excess[0, at[1]] > 1:  # the definition is no better
        return _of_arithmetic(one, at[1])
    if ours.op == "copy":
        return Reason("transfer", "the transfer changed it")
    if ours.op == "":
        return Reason("unknown", "it changed after the unit before gave it, with no hook or kernel")
    if model.unit.kernel(ours.op).ours:  # it has no state, so it must be as wrong a second time
        again = run_again(model.unit, ours)
        if not judge(ours, again).excess[at] > 1:
            words = f"on the same inputs the {ours.op} kernel is right in {dtype} when run again"
            return Reason("unknown", f"{words}, so the cause is unknown: a race, or faulty memory")
    return Reason("kernel", f"the {ours.op} kernel is at fault", explainable=True)


def _of_difference(
    site: Site, ours: OpCall, theirs: OpCall, at: tuple[int, int], model: Side, reference: Side
) -> Reason:
    pairs = {
        name: (x, y)
        for name, x, y in zip(OPS[ours.op].arguments, ours.args, theirs.args, strict=True)
    }
    if "rows" in pairs:
        pairs["weight"] = pairs["rows"][0][at], pairs["rows"][1][at]
    params = reference.params(site) | model.params(site)
    for name in params:
        y = pairs[name][1]
        if y is not None and (over := y[y.isfinite() & y.to(ours.dtype).isinf()]).numel():
            beyond = exceeds(float(over[0]), ours.dtype)
            return Reason("overflow", f"in the weight {params[name].name}, {beyond}")
    specs = model.source.spec, reference.source.spec
    differing = [params[name].name for name in params if not _alike(*pairs[name], ours.dtype)]
    if op_at(site)(specs[0]) != op_at(site)(specs[1]):
        # Where both differ, the config is the cause only if the reference's weights do not mend it.
        mended = [pairs[name][name in params] for name in OPS[ours.op].arguments]
        plain = OPS[ours.op].plain(replace(ours, args=tuple(mended))) if differing else None
        if plain is None or judge(theirs, plain).excess[at] > 1:
            words = differing_keys(*specs, op_at(site))
            return Reason(
                "config", words or "its tables or options differ from the reference's", True
            )
    if differing:
        return Reason("weights", f"its weight {differing[0]} differs from the reference's", True)
    words = "it is right for its own weights and options, which seem to be the reference's"
    return Reason("unknown", f"{words}, so the cause is unknown")


def _alike(ours: Tensor | None, theirs: Tensor | None, dtype: torch.dtype) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    return ours.shape == theirs.shape and same_bits(ours.to(dtype), theirs.to(dtype))


def _of_arithmetic(call: OpCall, token: int) -> Reason:
    """For a call of one row, on which `eager` fails too."""
    op, tokens, dtype = OPS[call.op], slice(token, token + 1), dtype_name(call.dtype)
    for words, values, holder, masked in op.intermediates(call, tokens):
        sizes, info = values.abs(), torch.finfo(holder)
        if not masked and (over := values[sizes.isfinite() & (sizes > info.max)]).numel():
            return Reason("overflow", f"in {words}, {exceeds(float(over[0]), holder)}")
        if not masked and 0 < sizes.max() < info.tiny:
            small = f"about {spell(float(sizes.max()))} is too small for {dtype_name(holder)}"
            return Reason("underflow", f"in {words}, {small}")
    if not judge(call, op.plain(call)).own[0, token].isfinite():
        return Reason("overflow", f"it overflows {dtype}, as eager does")
    words = (
        f"eager is as wrong in {dtype} on the same inputs, and nothing on the way is out of range"
    )
    return Reason("unknown", f"{words}, so the cause is unknown")


def of_underflow(logged: Logged, call: OpCall, model: Side) -> Reason:
    """`call` has the reference's weights, in float32."""
    dtype, args = dtype_name(call.dtype), dict(zip(OPS[call.op].arguments, call.args, strict=True))
    for name, param in model.params(logged.site).items():
        weight = args["rows" if "rows" in args else name]
        if weight is None:
            continue
        narrowed = weight.to(call.dtype)
        if (narrowed - weight).norm() > torch.finfo(call.dtype).eps * weight.norm():
            zeros = float(((narrowed == 0) & (weight != 0)).float().mean())
            fate = f"{percent(zeros)} of it becomes zero" if zeros > 0.01 else "it loses its digits"
            return Reason("underflow", f"{param.name} is too small for {dtype}: {fate}")
    smallest = spell(torch.finfo(call.dtype).tiny)
    return Reason(
        "underflow", f"its values are too small for {dtype}, which fades below {smallest}"
    )
