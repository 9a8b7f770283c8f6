"""Which weights an op is judged on when the model, or its reference, has quantised ones.

An op is normally judged on the reference's weights. A format's own error is no fault, so where
that is all that the two differ by, it is judged on the weight as the model holds it.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmlab.inspect.comparing.calls import Side
from llmlab.inspect.comparing.checkpoints import Checkpoints
from llmlab.inspect.engines.formats import typical_error
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.formats import PACKABLE
from llmlab.kernels.formats.packed import Weight, dense
from llmlab.kernels.ops import OPS
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Site
from llmlab.models.engine.private import Snapshot
from llmlab.models.program.events import Batch
from llmlab.models.program.program import UnitProgram
from llmlab.models.weights.experts import gathered, numbers_in
from llmlab.models.weights.store import WeightStore
from llmlab.placement.memory import HOST


def model_side(source: Snapshot, unit: UnitProgram) -> Side:
    """With weights that are made afresh from the checkpoint, whatever has happened in memory."""
    side = Side(source, unit, unit.dtype, partial(_afresh, source.store, unit.dtype))
    return side._replace(adjust=lambda call, site, batch: _rounded(side, call, site))


def allowing_formats(theirs: Side, model: Side, checkpoints: Checkpoints) -> Side:
    """The reference's side, with the model's weights wherever only a format parts the two."""
    adjust = partial(_adjusted, theirs, model, checkpoints)
    return theirs._replace(adjust=adjust, damage=checkpoints.damage)


def usual_error(model: Side, theirs: Side, checkpoints: Checkpoints) -> float:
    """That of the coarsest format in the unit, of those that the two sides do not share."""
    ours, others = (side.source.store.held(side.unit) for side in (model, theirs))
    formats: list[Any] = []
    for role in ours.keys() & others.keys():
        if ours[role].format != others[role].format or not checkpoints.shared:
            formats += [ours[role].format, others[role].format]
    caches = {model.unit.cache_format, theirs.unit.cache_format}
    formats += [PACKABLE.get(name, name) for name in caches if name and len(caches) > 1]
    return max((typical_error(each) for each in formats if each), default=0.0)


def _adjusted(
    theirs: Side, model: Side, checkpoints: Checkpoints, call: OpCall, site: Site, batch: Batch
) -> OpCall:
    node, others = model.node(site), theirs.params(site)
    assert node is not None
    args, options = dict(zip(OPS[call.op].arguments, call.args, strict=True)), dict(call.options)
    for name, param in model.params(site).items():
        if name not in others or not checkpoints.may_differ(param, others[name]):
            continue
        numbers = numbers_in(args["chosen"]) if param.routed else []
        is_sound = partial(checkpoints.is_sound, model.unit, site, name)
        if not param.routed and not is_sound(None):
            continue
        if node.index:
            ids = getattr(batch, node.index)
            args["rows"] = model.source.rows(node.weights[name], ids, model.unit)
            continue
        weight = _afresh(model.source.store, torch.float32, param, numbers)
        if damaged := [number for number in numbers if not is_sound(number)]:
            weight = _with_experts(weight, args[name], numbers, damaged)
        (args if name in args else options)[name] = weight
    return _rounded(model, replace(call, args=tuple(args.values()), options=options), site)


def _rounded(model: Side, call: OpCall, site: Site) -> OpCall:
    """With the input that the model's kernel means to multiply by, if it rounds that."""
    weight = model.params(site).get("weight")
    if weight is None or weight.format is None or not OPS[call.op].packable:
        return call
    rounds = model.unit.kernel_at(site).rounds
    if rounds is None:
        return call
    return replace(call, args=(rounds(call.args[0], weight.format), *call.args[1:]))


def _afresh(
    store: WeightStore, dtype: torch.dtype, param: Param, experts: Iterable[int] = ()
) -> Weight:
    """If `experts` are given, the others are zeros. The store rounds a matrix only once."""
    if param.format is None and not experts:
        return store.load(param, HOST, dtype)
    store.verify()
    if param.routed:
        into = param.held_shape, HOST, param.held_dtype(dtype)
        held = gathered(partial(store.expert, param), experts or range(param.shape[0]), *into)
    else:
        held = HOST.take(store.view(param))
    store.unmap()
    return param.weight(held, dtype)


def _with_experts(weight: Weight, other: Weight, used: list[int], taken: list[int]) -> Tensor:
    """The experts that are `used`, widened. Those that are `taken` come from the `other` stack."""

    def expert(number: int) -> Tensor:
        return dense((other if number in taken else weight)[number])

    return gathered(expert, used, tuple(weight.shape), HOST, torch.float32)
