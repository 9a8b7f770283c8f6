"""Why an op's output is wrong. Each cause is given on evidence, and otherwise it is "unknown"."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.comparing.calls import Logged, Side, UnitCalls
from llmlab.inspect.comparing.configs import differing_keys, op_at
from llmlab.inspect.comparing.log import Change
from llmlab.inspect.comparing.recurrence import errors_of
from llmlab.inspect.judging.errors import judge
from llmlab.inspect.judging.fault import FaultCause
from llmlab.inspect.judging.probing import as_held, kernel_of, run_again, writes_to_weights
from llmlab.inspect.wording import exceeds, percent, spell
from llmlab.kernels.contract.call import OpCall, same_bits
from llmlab.kernels.formats.packed import Weight, dense
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.softmax import with_sinks
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Site
from llmlab.models.weights.residency import Key


class Reason(NamedTuple):
    cause: FaultCause
    words: str
    explainable: bool = False  # a known misreading of the op may reproduce the values
    culprit: OpCall | None = None  # the wrong call, if it is one within the call that was judged


def of_change(change: Change) -> Reason:
    if change.by == "cache":
        return Reason("cache", f"the KV cache gave back other {change.victim} than it was given")
    if change.by == "state":
        return Reason("cache", f"it was given {change.victim} that the pass before did not leave")
    if change.by == "transfer":
        return Reason("transfer", f"{change.victim} changed on its way from the other device")
    waiting = f"{change.victim}, which a later op had yet to read"
    if change.by == "hook":
        return Reason("hook", f"a hook here wrote over {waiting}")
    advice = "a kernel does that if it returns the same buffer twice"
    return Reason("kernel", f"the {change.site.op} kernel wrote over {waiting} ({advice})")


def written_over(model: Side, site: Site, expert: int | None = None) -> list[Param]:
    """The site's weights, or one expert's, that are no longer as the checkpoint has them."""
    device = model.unit.device_of(site)
    if device.home != device.compute:  # a streamed weight is a new copy in every pass
        return []

    def differs(param: Param) -> bool:
        held = model.source.weight(Key.of(param, device.compute, model.dtype))
        now, stored = (_share(x, param, expert) for x in (held, as_held(model.weight(param))))
        return not same_bits(now.cpu(), stored)

    return [param for param in model.params(site).values() if differs(param)]


def of_written_weights(
    model: Side,
    site: Site,
    call: OpCall,
    params: list[Param],
    earlier: Collection[Param],
    expert: int | None = None,
) -> Reason:
    """`earlier` are the weights that had been written over before this run began."""
    kernel, name = kernel_of(model.unit, site, call), _name(params[0], expert)
    in_this_run = any(param not in earlier for param in params)
    if not kernel.ours and (in_this_run or writes_to_weights(model.unit, site, call)):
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
    expert: int | None,
) -> Reason:
    """Clears the suspects one by one, for one row and token of a single pass.

    At a routed site only `expert`'s weights are suspects.
    """
    site, computed = logged.site, logged.before_hooks
    theirs = calls.completed(logged, reference)
    if errors_of(theirs, computed).excess[at] <= 1:
        return Reason("hook", "a hook changed it")
    ours = calls.completed(logged, model)
    if params := written_over(model, site, expert):
        return of_written_weights(
            model, site, calls.as_given(logged, model), params, earlier, expert
        )
    if errors_of(ours, computed).excess[at] <= 1:  # it is right for what it was given
        return _of_difference(site, ours, theirs, at, model, reference, expert)

    op, dtype = OPS[ours.op], dtype_name(ours.dtype)
    one = op.row(ours, at[0])
    if errors_of(one, op.plain(one)).excess[0, at[1]] > 1:  # the definition is no better
        return _of_arithmetic(one, at[1])
    if ours.op == "copy":
        return Reason("transfer", "the transfer changed it")
    if ours.op == "":
        return Reason("unknown", "it changed after the unit before gave it, with no hook or kernel")
    if softmax := _softmax_with_sinks(calls, logged, ours, at[0]):
        return Reason("kernel", "the softmax kernel is at fault", culprit=softmax)
    if kernel_of(
        model.unit, site, ours
    ).ours:  # it has no state, so it must be as wrong a second time
        again = run_again(model.unit, site, calls.as_given(logged, model))
        if not errors_of(ours, again).excess[at] > 1:
            words = f"on the same inputs the {ours.op} kernel is right in {dtype} when run again"
            return Reason("unknown", f"{words}, so the cause is unknown: a race, or faulty memory")
    return Reason("kernel", f"the {ours.op} kernel is at fault", explainable=True)


def _softmax_with_sinks(calls: UnitCalls, logged: Logged, call: OpCall, row: int) -> OpCall | None:
    """For a wrong pattern of attention with sinks: the softmax's call, if that kernel is at fault.

    The attention kernel hands the sinks to the softmax, so either can have spoilt the pattern.
    """
    unit, site, sinks = calls.unit, logged.site, call.options.get("sinks")
    if site.op != "softmax" or sinks is None or "scores" not in call.reported:
        return None
    kernel, entry = unit.kernel("softmax"), calls.log.passes[logged.passes.start][site.name]
    if kernel.ours or entry.backend != kernel.backend:
        return None
    softmax = OpCall("softmax", (with_sinks(call.reported["scores"], sinks),), {}, call.dtype)
    if unit.kernel("attention").ours:
        return softmax
    again = judge(softmax, run_again(unit, site, softmax))
    return softmax if again.excess[row].max() > 1 else None


def _of_difference(
    site: Site,
    ours: OpCall,
    theirs: OpCall,
    at: tuple[int, int],
    model: Side,
    reference: Side,
    expert: int | None,
) -> Reason:
    params, differing = reference.params(site) | model.params(site), []
    for name, param in params.items():
        x, y = (_weight_at(call, name, param, at, expert) for call in (ours, theirs))
        dtype = param.dtype_in(ours.dtype)
        if y is not None and (over := y[y.isfinite() & y.to(dtype).isinf()]).numel():
            beyond = exceeds(float(over[0]), dtype)
            return Reason("overflow", f"in the weight {_name(param, expert)}, {beyond}")
        if not _alike(x, y, dtype):
            differing.append(_name(param, expert))
    specs = model.source.spec, reference.source.spec
    if op_at(site)(specs[0]) != op_at(site)(specs[1]):
        # Where both differ, the config is the cause only if the reference's weights do not mend it.
        plain = OPS[ours.op].plain(_with_weights(ours, theirs, params)) if differing else None
        if plain is None or errors_of(theirs, plain).excess[at] > 1:
            words = differing_keys(*specs, op_at(site))
            return Reason(
                "config", words or "its tables or options differ from the reference's", True
            )
    if differing:
        words = f"its weight {differing[0]} differs from the reference's"
        damage = reference.damage.get(differing[0])
        return Reason("weights", f"{words}: {damage}" if damage else words, True)
    words = "it is right for its own weights and options, which seem to be the reference's"
    return Reason("unknown", f"{words}, so the cause is unknown")


def _named(call: OpCall) -> dict[str, Any]:
    """Its arguments and options, by name."""
    return {**dict(zip(OPS[call.op].arguments, call.args, strict=True)), **call.options}


def _with_weights(call: OpCall, other: OpCall, names: Collection[str]) -> OpCall:
    mixed = {name: _named(other)[name] if name in names else x for name, x in _named(call).items()}
    args = tuple(mixed.pop(name) for name in OPS[call.op].arguments)
    return replace(call, args=args, options=mixed)


def _weight_at(
    call: OpCall, name: str, param: Param, at: tuple[int, int], expert: int | None
) -> Tensor | None:
    """As much of a weight as one token reads."""
    named = _named(call)
    weight: Weight | None = named["rows"][at] if "rows" in named else named[name]
    return None if weight is None else _share(weight, param, expert)


def _share(weight: Weight, param: Param, expert: int | None) -> Tensor:
    return dense(weight[expert] if param.routed and expert is not None else weight)


def _name(param: Param, expert: int | None) -> str:
    return param.names[expert] if param.scattered and expert is not None else param.name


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
    if not errors_of(call, op.plain(call)).own[0, token].isfinite():
        return Reason("overflow", f"it overflows {dtype}, as eager does")
    words = (
        f"eager is as wrong in {dtype} on the same inputs, and nothing on the way is out of range"
    )
    return Reason("unknown", f"{words}, so the cause is unknown")


def of_underflow(logged: Logged, call: OpCall, model: Side, expert: int | None) -> Reason:
    """`call` has the reference's weights, in float32."""
    dtype, args = dtype_name(call.dtype), _named(call)
    for name, param in model.params(logged.site).items():
        weight = args["rows" if "rows" in args else name]
        if weight is None or param.wide:
            continue
        weight = _share(weight, param, expert)
        narrowed = weight.to(call.dtype)
        if (narrowed - weight).norm() > torch.finfo(call.dtype).eps * weight.norm():
            zeros = float(((narrowed == 0) & (weight != 0)).float().mean())
            fate = f"{percent(zeros)} of it becomes zero" if zeros > 0.01 else "it loses its digits"
            return Reason("underflow", f"{_name(param, expert)} is too small for {dtype}: {fate}")
    smallest = spell(torch.finfo(call.dtype).tiny)
    return Reason(
        "underflow", f"its values are too small for {dtype}, which fades below {smallest}"
    )
