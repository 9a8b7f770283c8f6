"""Why an op turned finite inputs into a non-finite output."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from llmlab.inspect.judging.errors import chunks, truth
from llmlab.inspect.judging.opcall import op_call
from llmlab.inspect.judging.probing import kernel_of
from llmlab.inspect.onsets import recurrent
from llmlab.inspect.onsets.bad_weights import bad_weights, blame_weight
from llmlab.inspect.onsets.finding import Finding, first_beyond
from llmlab.inspect.onsets.onset import first_cell
from llmlab.inspect.wording import spell
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.attention import visibility
from llmlab.kernels.registry import is_ours
from llmlab.models.program.events import Batch, Call
from llmlab.models.weights.store import WeightStore

# These backends set masked scores to -inf, or compute them in float32, so a product that overflows
# in a masked cell cannot hurt them.
_SELECT_OR_WIDEN = ("eager", "sdpa", "numba", "triton")


def by_cause(
    call: Call, batch: Batch, bad: Tensor, store: WeightStore
) -> list[tuple[Tensor, Finding]]:
    """Splits the non-finite outputs that `bad` marks by their causes, since one may be harmless.

    Weights come first, then what fails in the op's definition too, and last the kernel.
    """
    node = call.unit.outline.nodes.get(call.site.local)
    if node is not None and node.weights and node.index:  # an embedding lookup
        cell = first_cell(bad)
        index = int(getattr(batch, node.index)[cell.row, cell.token]), cell.column
        value = float(call.output[cell.row, cell.token, cell.column])
        return [(bad, blame_weight(call, "weight", index, value, store))]

    plain = None if is_definition(call) else _by_definition(call, bad)
    # An infinite weight does not explain a NaN where the definition gives an infinity, if the
    # kernel too gives one for other tokens.
    worse, got = torch.zeros_like(bad), call.output.reshape(bad.shape)
    if plain is not None and not is_ours(call.backend or ""):
        worse = plain.isinf() & got.isnan() & (bad & got.isinf()).any((0, 2), keepdim=True)
    parts = []
    for found in bad_weights(call, bad):
        if (own := bad & found.reached & ~worse).any():
            at = found.index_at(first_cell(own))
            finding = blame_weight(call, found.argument, at, found.value_at(at), store)
            parts.append((own, finding))
            bad = bad & ~own
    parts.sort(key=lambda part: ((cell := first_cell(part[0])).token, cell))

    # Near the dtype's limit, rounding decides which kernels overflow.
    avoidable = worse
    if plain is not None:
        avoidable = worse | (plain.abs() <= torch.finfo(call.output.dtype).max / 2)
    rest = [(own, explain(call, own)) for own in (bad & ~avoidable, bad & avoidable) if own.any()]
    if len(rest) == 2 and rest[0][1].cause == rest[1][1].cause:
        rest = [(bad, explain(call, bad))]
    return parts + rest


def is_definition(call: Call) -> bool:
    return call.backend == "eager" and call.output.device.type == "cpu"


def _by_definition(call: Call, bad: Tensor) -> Tensor:
    """What `eager` gives on the CPU, in the shape of `bad`. Tokens that it skips are zero."""
    made, out = _as_meant(call), torch.zeros(bad.shape, dtype=call.output.dtype, device="cpu")
    for tokens in chunks(made, out):
        if bad[:, :, tokens].any():
            found = OPS[made.op].plain(made, tokens)
            if found.ndim == 3:  # a projection has not been split into heads
                found = found.unflatten(2, (bad.shape[1], -1)).transpose(1, 2)
            out[:, :, tokens] = found
    return out.to(bad.device)


def explain(call: Call, bad: Tensor) -> Finding:
    """The cause, other than a weight, of the first of the non-finite outputs that `bad` marks."""
    cell = first_cell(bad)

    def at_cell(x: Tensor) -> Tensor:
        """From one token's values, those of the cell's head, whether or not they are split."""
        return x.reshape(call.site.heads, -1)[cell.head]

    here, dtype = bad[cell.row, cell.head, cell.token].cpu(), call.output.dtype
    made, token = op_call(call), slice(cell.token, cell.token + 1)
    made = OPS[made.op].row(made, cell.row)
    if recurrent.is_scan(call):
        at = recurrent.failing_token(call, cell) if made.result == "state" else cell.token
        if finding := recurrent.state_overflow(made, cell.head, at):
            return finding
    if finding := _rounding_overflow(call, made, token):
        return finding
    op, exact = OPS[made.op], truth(made, token)
    true = exact.value
    if made.result in ("qk", "scores"):  # a masked cell has no true value
        true = true.masked_fill(~visibility(made, token)[1], 0)
    true = at_cell(true).masked_fill(~here, 0)
    if (value := first_beyond(true, dtype)) is not None:
        return Finding.overflow(value, dtype, _subject(call))
    if made.result == "z" and made.options.get("silu"):  # a convolution's, which makes -inf NaN
        total = at_cell(truth(replace(made, options={}), token).value).masked_fill(~here, 0)
        if (value := first_beyond(total, dtype)) is not None:
            return Finding.overflow(value, dtype, "in the sum before its SiLU, ")
    for words, values, holder, masked in op.intermediates(made, token):
        values = values[0, cell.head] if values.ndim == 4 else values
        harmless = masked and call.backend in _SELECT_OR_WIDEN
        if not harmless and (value := first_beyond(values, holder)) is not None:
            return Finding.overflow(value, holder, f"in {words}, ")

    value = float(true[cell.column])
    plain = at_cell(op.plain(made, token))[cell.column]
    got = at_cell(call.output[cell.row, ..., cell.token, :])[cell.column]
    is_worse = float(plain) == value and bool(got.isnan())  # NaN, where an infinity is right
    if not (math.isfinite(value) or is_worse):
        return _spoiled_input(made, token, _crosses(call)) or Finding(
            "undefined", f"{call.site.op} is undefined for these inputs, as 0/0 is"
        )
    is_masked = made.result == "scores" and plain == -math.inf and value == 0
    if is_definition(call) or not (plain.isfinite() or is_masked or is_worse):
        # The op's own definition fails too, so the backend is not to blame.
        if abs(value) > torch.finfo(dtype).max / 2:
            return Finding.overflow(value, dtype)
        return Finding.overflow_on_the_way(value)
    return Finding("kernel", f"this kernel is at fault, since the true value is {spell(value)}")


def _as_meant(call: Call) -> OpCall:
    """With the input rounded, if the kernel does that on purpose."""
    made = op_call(call)
    return replace(made, args=kernel_of(call.unit, call.site, made).rounded(made.args))


def _rounding_overflow(call: Call, made: OpCall, token: slice) -> Finding | None:
    """A kernel that rounds its input to integers keeps a float16 scale for each block of them."""
    kernel = kernel_of(call.unit, call.site, made)
    if kernel.rounds is None:
        return None
    x, rounded = (args[0][..., token, :] for args in (made.args, kernel.rounded(made.args)))
    if not x.isfinite().all() or rounded.isfinite().all():
        return None
    value = float(x.flatten()[x.abs().argmax()])
    words = f"an input of about {spell(value)} is too large to be rounded to {kernel.backend}"
    return Finding("overflow", words, value)


def _spoiled_input(call: OpCall, token: slice, crossed: bool) -> Finding | None:
    """An input that is not finite, although no onset has reached it."""
    op = OPS[call.op]
    if any(not call.args[index].isfinite().all() for index in op.places("state")):
        return Finding(
            "cache", "the KV cache gave back a value that is not finite, and was given none"
        )
    if any(not call.args[index].isfinite().all() for index in op.places("carried")):
        words = "the recurrent state is not finite, although it was when the step before ended"
        return Finding("cache", words)
    inputs = (call.args[index] for index in op.places("activation", "table"))
    token = slice(None) if op.state_shape else token  # a recurrent op also reads earlier ones
    if any(x is not None and not x[..., token, :].isfinite().all() for x in inputs):
        if crossed:
            words = "an input was finite until it was copied between the block and its experts"
            return Finding("transfer", words)
        words = "an input is no longer finite, as it was when it was made, so the cause is unknown"
        return Finding("unknown", words)
    return None


def _crosses(call: Call) -> bool:
    """Whether its first input was computed on another device. Only experts' inputs can be."""
    unit = call.unit
    sources = (site for site in unit.sites.values() if site.name in call.site.reads[:1])
    return any(unit.device_of(site).compute != call.memory for site in sources)


def _subject(call: Call) -> str:
    """Names the value where the site's name does not."""
    if call.site.op == "scale":
        return f"in the scaling by {spell(call.args[1])}, "
    return f"in {call.site.words}, " if call.site.words and call.site.axes != "state" else ""
