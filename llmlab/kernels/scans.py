"""The recurrence behind the delta rule and Mamba-2, and how far rounding can move it.

Each head has a state S of `[d_key, d_value]`. At each token it decays, takes in a key and an
update, and is read by a query:

    S = exp(decay) * S;   S = S + outer(k, u);   output = q @ S

The update `u` is the value, or with the delta rule `beta * (v - k @ S)`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.kernels.contract.op import WIDE
from llmlab.kernels.contract.rounding import U32, Precision, Truth, summing

CHUNK = 64  # tokens that are taken in one set of matrix products
_LONGEST_CHUNK = 256  # that published kernels use


class Scan(NamedTuple):
    """The inputs, all of one dtype, with a head for each of the values' heads."""

    q: Tensor  # [batch, heads, tokens, d_key]
    k: Tensor
    v: Tensor  # [batch, heads, tokens, d_value]
    decay: Tensor  # [batch, heads, tokens, 1], a logarithm
    beta: Tensor | None = None  # likewise, for the delta rule

    @staticmethod
    def of(
        q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None, dtype: torch.dtype
    ) -> "Scan":
        """Neighbouring heads of `v` share `q` and `k`. The rest is `[batch, tokens, heads]`."""
        q, k = (x.to(dtype).repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
        beta = None if beta is None else by_head(beta).to(dtype)
        return Scan(q, k, v.to(dtype), by_head(decay).to(dtype), beta)

    def part(self, tokens: slice) -> "Scan":
        q, k, v, decay = (x[:, :, tokens] for x in (self.q, self.k, self.v, self.decay))
        return Scan(q, k, v, decay, None if self.beta is None else self.beta[:, :, tokens])


class Scanned(NamedTuple):
    output: Tensor
    state: Tensor
    updates: Tensor


def by_head(x: Tensor) -> Tensor:
    """`[batch, tokens, heads]` as `[batch, heads, tokens, 1]`."""
    return x.mT[..., None]


def run(scan: Scan, state: Tensor | None) -> Scanned:
    """From `state`, or from zeros. No token's output depends on a later token, NaN included."""
    batch, heads, tokens, d_key = scan.q.shape
    start = scan.v.new_zeros((batch, heads, d_key, scan.v.shape[-1])) if state is None else state
    if tokens == 1:
        return _one_token(scan, start)
    found = _in_pieces(scan, start, CHUNK)
    if found.output.isfinite().all() & found.state.isfinite().all():
        return found
    # A chunk's products multiply a later NaN by zero, which spreads it to the tokens before.
    return _in_pieces(scan, start, 1)


def _in_pieces(scan: Scan, state: Tensor, size: int) -> Scanned:
    output, updates = scan.v.new_empty(scan.v.shape), scan.v.new_empty(scan.v.shape)
    for first in range(0, scan.q.shape[2], size):
        tokens = slice(first, first + size)
        piece = (_one_token if size == 1 else _one_chunk)(scan.part(tokens), state)
        output[:, :, tokens], state, updates[:, :, tokens] = piece
    return Scanned(output, state, updates)


def _one_token(scan: Scan, state: Tensor) -> Scanned:
    q, k, v, decay, beta = scan
    state = state * decay.exp()
    update = v if beta is None else beta * (v - k @ state)
    state = state + k.mT * update
    return Scanned(q @ state, state, update)


def _one_chunk(scan: Scan, state: Tensor) -> Scanned:
    q, k, v, decay, beta = scan
    # left[i, j] is what remains at token i of what token j wrote. Each entry has its own sum of
    # decays, since a difference of two running sums would lose the small ones.
    left = decay.expand(-1, -1, -1, q.shape[2]).tril(-1).cumsum(2).exp().tril()
    of_start = decay.cumsum(2).exp()
    updates = v
    if beta is not None:  # each update depends on those before it, which is a triangular system
        overlap, wanted = beta * left * (k @ k.mT), beta * (v - of_start * (k @ state))
        updates = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
    output = of_start * (q @ state) + (left * (q @ k.mT)) @ updates
    state = of_start[:, :, -1:] * state + (k.mT * left[:, :, -1:]) @ updates
    return Scanned(output, state, updates)


def truths(scan: Scan, state: Tensor | None, p: Precision) -> tuple[Truth, Truth]:
    """Of the output and the state, from inputs in float64.

    The same recurrence over squares gives the 2-norm of the terms that each cell is a sum of.
    """
    found, (q, k, v, decay, beta) = run(scan, state), scan
    written = found.updates.square() + (0 if beta is None else (beta * v).square())
    q, k = ((x.abs() + p.tiny / p.u).square() for x in (q, k))
    squares = run(Scan(q, k, written, 2 * decay), None if state is None else state.square())
    # Most kernels take differences of a chunk's running sum of decays, in float32.
    running = functional.pad(decay.abs().nan_to_num(0, 0).cumsum(2), (0, 0, _LONGEST_CHUNK, 0))
    in_chunk = running[:, :, _LONGEST_CHUNK:] - running[:, :, :-_LONGEST_CHUNK]
    # Others round the decay at every token. For a repeated token those errors all have one sign,
    # and so add up over as many tokens as the state remembers.
    kept = decay.nan_to_num(0, 0).clamp(-50, 0).cumsum(2)
    remembered = (kept + (-kept).logcumsumexp(2)).exp()
    share = p.chain + summing(q.shape[2] + q.shape[3]) + U32 * (2 * in_chunk + remembered)
    # Such a token's terms have one sign too, so the state that a query reads outgrows their 2-norm.
    # The last state stands in for each token's own, up to the most that its terms could add up to.
    read = q @ found.state.nan_to_num(0, 0, 0).square()
    terms = read.clamp(squares.output, remembered * squares.output).sqrt()
    return (
        Truth(found.output, share * (terms + found.output.abs())),
        Truth(found.state, share[:, :, -1:] * (squares.state.sqrt() + found.state.abs())),
    )


def scratch(batch: int, heads: int, tokens: int, d_key: int, d_value: int) -> int:
    """The bytes of widened inputs and results, and of one chunk's temporaries."""
    chunk = min(tokens, CHUNK)
    in_chunk = 6 * chunk * (chunk + d_value) + chunk * d_key + 5 * d_key * d_value
    return WIDE * batch * heads * (tokens * (3 * d_key + 7 * d_value + 4) + in_chunk)
