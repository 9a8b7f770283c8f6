"""Why one of PyTorch's ops gave a non-finite value. A cause needs evidence, or it is `unknown`."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.inspect.onsets.finding import Finding
from llmlab.inspect.watching import ops
from llmlab.inspect.watching.calls import CannotReplay, TorchCall
from llmlab.inspect.watching.following import Held
from llmlab.inspect.watching.labels import is_mask
from llmlab.inspect.watching.tensors import broadcasts, first_index, real
from llmlab.inspect.wording import spell

Index = tuple[int, ...]
Recent = Iterable[tuple[TorchCall, Tensor]]  # the last few calls with their results, oldest first

_DRAWS = 32  # of a random op, such as dropout, to find one that keeps the cell
_ATTENTION = ("multi_head_attention_forward", "scaled_dot_product_attention")


def explain(
    call: TorchCall, out: Tensor, index: Index, held: Held, origins: list[str], recent: Recent
) -> Finding:
    """The cause at `index` of `out`. `origins` says who made each mask, by label."""
    for constant in call.constants:
        is_operand = call.op.pointwise or call.name in ops.FILLS  # not a norm's order, say
        if is_operand and not math.isfinite(constant) and not call.name.startswith("cl"):
            return Finding("undefined", f"{call.name} was given the constant {spell(constant)}")
    if call.name in ops.CASTS or (call.name in ops.FILLS and not call.operands):
        return _conversion(call, out, index) or _unknown(call, "it read no floating-point tensor")
    try:
        exact = _exact(call, out, index)
    except CannotReplay as reason:
        return _unknown(call, str(reason), held)

    limit = torch.finfo(out.dtype).max
    if math.isfinite(exact) and abs(exact) > limit:
        return Finding.overflow(exact, _part_dtype(out))
    if not math.isfinite(exact):
        if finding := _from_mask(call, out, index, held, origins):
            return finding
        if math.isinf(exact) and _has_no_pole(call, out, index):
            return Finding("overflow", "the true value exceeds even float64")
        example = "0/0" if math.isnan(exact) else "1/0"
        words = f"{call.name} is undefined for these inputs, as {example} is"
        return _underflow(call, index, recent) or Finding("undefined", words)
    if finding := _narrowed(call, out, held):
        return finding
    if call.is_random:
        return _unknown(call, "it is random, so it cannot be repeated")
    try:
        if not call.replay()[index].isfinite():  # PyTorch's own kernel fails too
            return _on_the_way(call, out, exact)
    except CannotReplay as reason:
        return _unknown(call, f"the true value is {spell(exact)}, but {reason} in this dtype")
    if call.is_sharded:
        return _unknown(call, "this rank's shards do not give it, so a collective inside it may")
    if abs(exact) > limit / 2:  # the order of a sum decides
        return Finding.overflow(exact, _part_dtype(out))
    words = f"the {call.name} kernel is at fault, since the true value is {spell(exact)}"
    return Finding("kernel", words)


def _unknown(call: TorchCall, reason: str, held: Held | None = None) -> Finding:
    spoilt = any(not real(x).isfinite().all() for x in call.operands if id(x) in (held or {}))
    inputs = "inputs that are not finite elsewhere" if spoilt else "finite inputs"
    return Finding("unknown", f"{call.name} made it from {inputs}. The cause is unknown: {reason}")


def _part_dtype(out: Tensor) -> torch.dtype:
    return out.dtype.to_real() if out.is_complex() else out.dtype


def _exact(call: TorchCall, out: Tensor, index: Index) -> float:
    result = call.replay(wide=True)
    if result.shape != out.shape:
        raise CannotReplay("this rank's shards do not give it, so a collective inside it may")
    exact = float(result[index])
    with torch.random.fork_rng(devices=[]):
        for seed in range(_DRAWS if call.is_random else 0):
            if not abs(exact) <= torch.finfo(out.dtype).max:
                break
            torch.default_generator.manual_seed(seed)
            exact = float(call.replay(wide=True)[index])
    return exact


def _conversion(call: TorchCall, out: Tensor, index: Index) -> Finding | None:
    """A cast, a copy or a fill, whose true value is its source."""
    source = call.args[0] if call.args else None
    if call.name in ops.CASTS and isinstance(source, Tensor):
        source = call.operands[0] if call.operands else source
        if call.is_sharded and not broadcasts(source, out):
            return None
        true = float(real(source).broadcast_to(out.shape)[index])
    else:
        true = max(call.constants, key=abs, default=0.0)
    if abs(true) > torch.finfo(out.dtype).max:
        return Finding.overflow(true, _part_dtype(out))
    if call.name in ops.CASTS and call.operands:
        return Finding("transfer", f"the transfer changed it from {spell(true)}")
    return None


def _has_no_pole(call: TorchCall, out: Tensor, index: Index) -> bool:
    if call.name == "pow":
        return all(x.broadcast_to(out.shape)[index] != 0 for x in call.operands)
    return call.name in ops.GROWING


def _from_mask(
    call: TorchCall, out: Tensor, index: Index, held: Held, origins: list[str]
) -> Finding | None:
    """A mask's -inf has reached an op that has no answer for it."""
    every_key = "every key is masked for this query, so softmax has nothing to weigh"
    found = []
    for x in call.operands:
        if id(x) in held:
            labels = held[id(x)] * (is_mask(held[id(x)]) & real(x).isinf())
            if (call.op.pointwise or "softmax" in call.name) and broadcasts(x, out):
                labels = labels.broadcast_to(out.shape)[index]
            if label := int(labels.max()):
                found.append((x, origins[label]))
    if call.name in _ATTENTION:
        hidden = [real(x).isneginf() for x, _ in found]
        if call.name == _ATTENTION[0]:  # its boolean masks are true where a key is hidden
            hidden += [x for x in call.arguments if isinstance(x, Tensor) and x.dtype == torch.bool]
        if any(x.all(-1).any() for x in hidden):
            given = f"; it was given the -inf that {found[0][1]}" if found else ""
            return Finding("undefined", every_key + given)
    if not found:
        return None
    # A softmax that is written out subtracts each row's largest score.
    is_softmax = "softmax" in call.name or (call.name == "sub" and len(found) == 2)
    words = every_key if is_softmax else f"{call.name} is undefined for these inputs"
    return Finding("undefined", f"{words}; it was given the -inf that {found[0][1]}")


def _narrowed(call: TorchCall, out: Tensor, held: Held) -> Finding | None:
    """Autocast narrows the operands inside the op."""
    for x in call.operands:
        if x.itemsize > out.itemsize:
            values = real(x) if id(x) not in held else real(x).masked_fill(held[id(x)] > 0, 0)
            if (largest := float(values.abs().max())) > torch.finfo(out.dtype).max:
                return Finding.overflow(largest, out.dtype, "in an input, ")
    return None


def _on_the_way(call: TorchCall, out: Tensor, exact: float) -> Finding:
    """The op's own definition fails in this dtype, and not in float64."""
    tiny = torch.finfo(out.dtype).tiny
    largest = max(
        (float(real(x).nan_to_num(0, 0, 0).abs().max()) for x in call.operands), default=0
    )
    lost = [c for c in call.constants if c and not torch.tensor(c).to(out.dtype)]
    is_normalising = "norm" in call.name or call.name == "cosine_similarity"
    if (lost and is_normalising) or 0 < largest**2 < tiny:
        what = f"its {spell(lost[0])}" if lost else "a step on the way to it"
        words = f"the true value is {spell(exact)}, but {what} is 0 in {dtype_name(out.dtype)}"
        return Finding("underflow", words, exact)
    return Finding.overflow_on_the_way(exact)


def _underflow(call: TorchCall, index: Index, recent: Recent) -> Finding | None:
    """Whether the op is defined once the few before it are computed in float64 too.

    If so, and one of those rounded a value to zero, that is the cause: the 1e-8 that float16 Adam
    adds to its divisor, say.
    """
    makers = {_identity(out): (maker, out) for maker, out in recent if maker is not call}
    losses: list[tuple[str, float, torch.dtype]] = []

    def widened(x: Tensor) -> Tensor:
        maker, out = makers.pop(_identity(x), (None, x))
        if maker is None or x.is_complex():
            return x
        try:
            own = maker.replay(wide=True)
            if maker.is_random or own.shape != x.shape:
                return x
            if (lost := (real(out).cpu() == 0) & (own != 0)).any():
                losses.append((maker.name, float(own[first_index(lost)]), x.dtype))
            return maker.replay(widened, wide=True)
        except CannotReplay:
            return x

    true = float(call.replay(widened, wide=True)[index])
    if not losses or not math.isfinite(true):
        return None
    name, value, dtype = losses[0]
    words = f"{call.name} was given a 0 that is not truly one: the {name} before it gives values "
    return Finding("underflow", f"{words}such as {value:.3g}, which is 0 in {dtype_name(dtype)}")


def _identity(x: Tensor) -> tuple[object, ...]:
    return x.data_ptr(), x.shape, x.stride(), x.dtype
