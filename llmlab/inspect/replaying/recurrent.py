"""Misreadings of a recurrent mixer that go beyond one op: its state, and the place of its gate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.replaying.wiring import computing
from llmlab.kernels.contract.misreading import Clues, Misreading, fixed
from llmlab.kernels.ops import OPS
from llmlab.kernels.ops.normalize import normalize

_FORGETS = -100.0  # the logarithm of a decay that leaves nothing of a state


def lost_state(op: Operation, chain: Sequence[Operation], clues: Clues) -> Iterator[Misreading]:
    """The state of the convolutions, of the scan or of both is empty when decoding starts."""
    if not op.is_recurrent:
        return
    whose = ["convolution's" if op.op == "conv" else "scan's"]
    if len({each.op for each in chain if each.is_recurrent}) > 1:
        whose.append("convolution's and the scan's")
    n_tokens, prompt = op.tokens.positions.shape[1], op.tokens.prompt_length
    for each in whose:
        lost = f"it matches a mixer that loses the {each} state"
        if clues.past and op.constants.get("state") is not None:  # a later pass on its own
            yield fixed("state_lost", lost, op.with_constants(state=None))
            continue
        if op.op == "conv" and op.site.axes == "state":
            continue
        starts = [prompt] if prompt else range(max(1, clues.token - 1), clues.token + 1)
        for start in (start for start in starts if start < n_tokens):
            ways = {f"{lost} before token {start}": [start]}
            if start + 1 < n_tokens:
                ways[f"{lost} before each token from {start} on"] = [*range(start, n_tokens)]
            for words, tokens in ways.items():
                yield fixed("state_lost", words, _restarted(op, tokens))._replace(together=True)


def _restarted(op: Operation, tokens: Sequence[int]) -> Operation:
    """With an empty state before each of these tokens."""
    marked = torch.zeros(op.tokens.positions.shape[1], dtype=torch.bool)
    marked[list(tokens)] = True
    if op.op != "conv":
        slot = list(OPS[op.op].arguments).index("decay")

        def forgetting(xs: Sequence[Tensor]) -> list[Tensor]:
            return [*xs[:slot], xs[slot].masked_fill(marked[:, None], _FORGETS), *xs[slot + 1 :]]

        return replace(op, before=forgetting)

    # A convolution forgets when it is given as many zeros as its state has tokens.
    places = torch.arange(len(marked)) + marked.cumsum(0) * (op.constants["weight"].shape[1] - 1)

    def spaced(xs: Sequence[Tensor]) -> list[Tensor]:
        batch, _, width = xs[0].shape
        return [xs[0].new_zeros((batch, int(places[-1]) + 1, width)).index_copy(1, places, xs[0])]

    return replace(op, before=spaced, after=lambda out: out[..., places, :])


def gate_order(op: Operation, chain: Sequence[Operation]) -> Iterator[Misreading]:
    """Mamba-2 gates and then normalises. The delta rule does so the other way round."""
    if op.op == "gated_norm":

        def norm_first(xs: Sequence[Tensor]) -> Tensor:
            groups = torch.unflatten(xs[0], -1, (op.options["groups"], -1))
            normed = normalize(groups, op.constants["eps"], 1.0).flatten(-2)
            out: Tensor = normed * op.constants["weight"] * functional.silu(xs[1])
            return out

        words = "it matches the gate applied after the norm, and the model's comes before it"
        yield fixed("gate_order", words, computing(op, norm_first))
    if op.op == "activation":
        for norm in chain:
            if norm.op == "rms_norm" and op.reads[1:] == (norm.site.name,):
                changed = replace(
                    norm,
                    site=op.site,
                    reads=(op.reads[0], *norm.reads),
                    before=lambda xs: [functional.silu(xs[0].double()) * xs[1]],
                    after=Tensor.float,
                )
                words = (
                    "it matches the gate applied before the norm, and the model's comes after it"
                )
                yield fixed("gate_order", words, changed)
