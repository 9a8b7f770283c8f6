"""Measures an output against the truth and a reference, one token at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.rounding import Precision, Truth
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.attention import align_scores

_CELLS = 2**22  # judged at a time, in float64
_SCORE_COPIES = 4  # attention's rule holds so many times the working tensors of the other ops


class Errors(NamedTuple):
    """Each is `[batch, tokens]`: a difference's 2-norm as a share of that token's own.

    `own` is the op against a float64 replay of its inputs, and `limit` the most that rounding
    explains. `inherited` is that replay against the reference, and `total` the op against the
    reference. NaN means not known, as at padding or where the inputs were not finite.

    For a choice of experts, each is the share of the token's experts that differ, and `own` is 0
    where rounding can have led to the choice.
    """

    own: Tensor
    limit: Tensor
    inherited: Tensor
    total: Tensor

    @property
    def excess(self) -> Tensor:
        """Above 1 where rounding does not explain the own error."""
        return (self.own / self.limit).nan_to_num(0.0, torch.inf)

    def without(self, idle: Tensor | None) -> "Errors":
        """Unknown at these tokens, which are padding or come after a row's end."""
        return self if idle is None else Errors(*(x.masked_fill(idle, torch.nan) for x in self))

    def at_last_of(self, n_tokens: int) -> "Errors":
        """A state has one value for a whole pass, so its errors count for the pass's last token."""
        return Errors(*(functional.pad(x, (n_tokens - 1, 0), value=torch.nan) for x in self))

    def worse(self, other: "Errors") -> "Errors":
        """With the other's `own` and `limit` at the tokens where those are worse."""
        take = other.excess > self.excess
        return self._replace(
            own=other.own.where(take, self.own), limit=other.limit.where(take, self.limit)
        )


def truth(call: OpCall, tokens: slice, *, underflow: bool = True) -> Truth:
    """With `underflow`, the loss of values that are too small for the dtype counts as rounding."""
    precision = Precision.of(call.dtype)
    precision = precision if underflow else precision._replace(tiny=0.0)
    found = OPS[call.op].rule(call, tokens, precision)
    return found._replace(slack=found.slack + precision.tiny)


def expected(call: OpCall, like: Tensor) -> Tensor:
    """The float64 result of a call whose output has the shape of `like`."""
    return torch.cat([truth(call, tokens).value for tokens in chunks(call, like)], -2)


def judge(
    call: OpCall,
    output: Tensor,
    reference: Tensor | None = None,
    *,
    underflow: bool = True,
    routed: bool = False,
) -> Errors:
    return joined(
        measure(
            call,
            truth(call, tokens, underflow=underflow),
            output[..., tokens, :],
            None if reference is None else reference[..., tokens, :],
            routed=routed,
        )
        for tokens in chunks(call, output)
    )


def joined(parts: Iterable[Errors]) -> Errors:
    """Errors of consecutive runs of tokens, as one."""
    return Errors(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))


def total_only(output: Tensor, reference: Tensor, counted: Tensor | None) -> Errors:
    total = _relative(by_head(output.float()), by_head(reference.float()), counted)
    unknown = torch.full_like(total, torch.nan)
    return Errors(unknown, unknown, unknown, total)


def relative_error(got: Tensor, wanted: Tensor) -> Tensor:
    """The 2-norm of each token's difference, as a share of that of `wanted`: `[batch, tokens]`."""
    wide = torch.promote_types(torch.promote_types(got.dtype, wanted.dtype), torch.float32)
    return _relative(by_head(got.to(wide)), by_head(wanted.to(wide)), None)


def other_experts(got: Tensor, wanted: Tensor) -> Tensor:
    """Of two choices `[batch, tokens, k]`: the share of each token's experts that only one has."""
    shared = (wanted[..., None] == got[..., None, :]).any(-1).sum(-1)
    return 1 - shared.double() / max(got.shape[-1], wanted.shape[-1])


def chunks(call: OpCall, output: Tensor) -> Iterator[slice]:
    """Runs of tokens that are few enough to judge at once."""
    n_tokens = output.shape[-2]
    if OPS[call.op].state_shape:  # each token needs all those before it
        return iter([slice(0, n_tokens)])
    width = _SCORE_COPIES * call.args[1].shape[2] if call.op == "attention" else output.shape[-1]
    size = max(1, _CELLS // (output.shape[:-2].numel() * width))
    return (slice(start, start + size) for start in range(0, n_tokens, size))


def measure(
    call: OpCall,
    true: Truth,
    output: Tensor,
    reference: Tensor | None = None,
    *,
    routed: bool = False,
) -> Errors:
    """`output` against a truth that has been worked out for the same tokens.

    If it is `routed`, `own` and `limit` are those of each token's worst expert.
    """
    if true.accepts is not None:
        return _measure_choice(true, output.double(), reference)
    got = by_head(output.double())
    inherited = total = torch.full((len(got), got.shape[2]), torch.nan, dtype=torch.float64)
    if reference is not None:
        wanted = by_head(reference.double())
        visible = true.counted if call.result in ("qk", "scores") else None
        inherited = _relative(by_head(true.value), wanted, visible)
        total = _relative(got, wanted, visible)
    if call.result == "scores":
        got, true = align_scores(got, true, call)

    value, slack = by_head(true.value), by_head(true.slack)
    if true.counted is not None:
        got, value, slack = (torch.where(true.counted, x, 0) for x in (got, value, slack))
    # Where the truth is not finite, the inputs were not, and the op cannot be blamed. Nor can it
    # for spreading such a value along that token, but the token's finite cells are still judged.
    bound = value.abs() + slack
    sound = bound.amax(-1, keepdim=True) < torch.inf  # [batch, heads, tokens, 1]
    if OPS[call.op].non_finite == "head":  # a chunked scan spreads it to earlier tokens too
        sound = sound.all(2, keepdim=True).expand_as(sound)
    if not sound.all():
        finite = bound.isfinite() & got.isfinite()
        sound = sound | (finite if true.counted is None else finite & true.counted)
    if true.counted is not None:
        sound = sound & true.counted.any(-1, keepdim=True)
    error = (got - value).abs().nan_to_num(torch.inf, torch.inf)
    if not sound.all():
        error, value, slack = (torch.where(sound, x, 0) for x in (error, value, slack))

    # Each head is judged apart, so an ill-conditioned one does not cover for the others, and by
    # its worst cell too, so the width does not dilute one bad channel.
    errors, slacks = error.norm(dim=-1), slack.norm(dim=-1)
    ratios = torch.maximum(errors / slacks, error.amax(-1) / (1.5 * slack.amax(-1)))
    excess, worst = ratios.nan_to_num(0.0, torch.inf).max(1)
    if routed:
        errors, slacks = (x.take_along_dim(worst[:, None], 1) for x in (errors, slacks))
        value = value.take_along_dim(worst[:, None, :, None], 1)
    allowed = slacks.norm(dim=1)
    size = torch.maximum(_norm(value), allowed).clamp(min=1e-300)
    own = errors.norm(dim=1) / size
    limit = torch.where(excess.isfinite() & (excess > 0), own / excess, allowed / size)
    judged = sound.any(-1).any(1)
    own, limit = (x.masked_fill(~judged, torch.nan) for x in (own, limit))
    return Errors(own, limit, inherited, total)


def _measure_choice(true: Truth, chosen: Tensor, reference: Tensor | None) -> Errors:
    settled = true.settled(chosen) if chosen.shape == true.value.shape else chosen
    own = other_experts(settled, true.value)
    inherited = total = torch.full_like(own, torch.nan)
    if reference is not None:
        inherited, total = other_experts(true.value, reference), other_experts(chosen, reference)
    return Errors(own, torch.zeros_like(own), inherited, total)


def by_head(x: Tensor) -> Tensor:
    """`[batch, heads or 1, tokens, width]`."""
    return x if x.ndim == 4 else x[:, None]


def _norm(x: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=(1, 3), dtype=torch.float64)
    return norm


def _relative(got: Tensor, wanted: Tensor, counted: Tensor | None) -> Tensor:
    """Infinite where only `got` is non-finite, and NaN where `wanted` is."""
    if counted is not None:
        got, wanted = torch.where(counted, got, 0), torch.where(counted, wanted, 0)
    size = _norm(wanted)
    difference = _norm(got - wanted).nan_to_num(torch.inf, torch.inf)
    return (difference / size.clamp(min=1e-300)).masked_fill(~size.isfinite(), torch.nan)
