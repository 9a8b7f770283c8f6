"""The first value in another engine's run that is not finite, and its cause."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES, dtype_name
from llmlab.inspect.judging.errors import by_head
from llmlab.inspect.onsets.finding import Finding as Reason
from llmlab.inspect.onsets.onset import Cell, Onset, first_cell, kind_of, sentence_of
from llmlab.inspect.replaying.replay import Finding
from llmlab.inspect.verifying.examination import Examination
from llmlab.inspect.verifying.experts import choice_in
from llmlab.inspect.verifying.run import TheirRun
from llmlab.inspect.wording import spell
from llmlab.kernels import eager
from llmlab.kernels.ops import OPS


class _Origin(NamedTuple):
    finding: Reason
    token: int
    expert: int | None = None


def first_onset(exam: Examination, run: TheirRun) -> Onset | None:
    found: dict[str, tuple[Cell, int]] = {}
    for name, x in exam.recorded.items():
        if (bad := _not_finite(exam, name, x)).any():
            cell = first_cell(bad)
            found[name] = (
                cell._replace(token=cell.token + run.n_tokens - x.shape[-2]),
                int(bad.sum()),
            )
    if not found:
        return None
    name = min(found, key=lambda name: run.step_of(found[name][0].token))
    (cell, count), site, x = found[name], exam.reference.sites[name], exam.recorded[name]
    (cause, words, true), token, expert = _origin(exam, run, name, cell)
    bad = _not_finite(exam, name, x)[cell.row, :, token - run.n_tokens]
    if token != cell.token and bad.any():
        head, column = bad.nonzero()[0].tolist()
        words += f". From there it spreads back to token {cell.token}"
        cell = Cell(cell.row, head, token, column)
    value = float(by_head(x)[cell.row, cell.head, cell.token - run.n_tokens, cell.column])
    last, has_heads = list(exam.recorded)[-1], site.axes != "channels" and not site.routed
    place = f"head {cell.head}" if has_heads else f"channel {cell.column}"
    if site.routed and (chosen := choice_in(exam, site)) is not None:
        expert = int(chosen[cell.row, cell.token, cell.head])
    place = place if expert is None else f"expert {expert}, {place}"
    return Onset(
        step=run.step_of(cell.token),
        block=site.block,
        site=name,
        op=site.op,
        backend=run.engine,
        device="",
        dtype=dtype_name(exam.reference.dtype),
        kind=kind_of(value),
        row=cell.row,
        token=cell.token,
        head=cell.head if has_heads else None,
        channel=None if has_heads else cell.column,
        count=count,
        absorbed=last not in found,
        cause=cause,
        value=true,
        expert=expert,
        _sentence=f"{spell(value)} at {name}, {run.words(cell.row, cell.token)}, {place}: {words}",
    )


def cause_of(onset: Onset) -> str:
    """The part of its sentence that follows the place."""
    place = f"channel {onset.channel}" if onset.head is None else f"head {onset.head}"
    return sentence_of(onset).partition(f"{place}: ")[2]


def _not_finite(exam: Examination, name: str, x: Tensor) -> Tensor:
    site = exam.reference.sites[name]
    if site.axes != "scores":
        return by_head(~x.isfinite())
    bad = ~x.isfinite() if site.holds == "pattern" else x.isnan() | (x == math.inf)
    if site.holds != "qk":  # a mask is -inf
        return bad
    seen = torch.ones(x.shape[-2:], dtype=torch.bool).tril()  # the rest is masked later
    return ~x.isfinite() & (seen if exam.padding is None else seen & ~exam.padding[:, None, None])


def _origin(exam: Examination, run: TheirRun, name: str, cell: Cell) -> _Origin:
    """The first thing on the way to the site that no engine of this dtype could get past.

    That is at the cell's token or before it, unless an op on the way spreads a NaN backwards.
    """
    later: _Origin | None = None
    spread: _Origin | None = None
    scans = []
    end = run.passes[run.step_of(cell.token)].stop
    for finding in exam.findings([name], 1):
        operation = finding.operation
        if found := _obstacle(exam, finding, cell.row, cell.token + 1):
            return found._replace(token=cell.token)
        if later is None and cell.token + 1 < end:
            later = _obstacle(exam, finding, cell.row, end)
        if operation.spreads_back:
            spread = spread or later
            scans += [operation.site.name] * operation.is_recurrent
    if spread:
        return spread
    words = "nothing on the way to it is out of range, so the cause is unknown"
    if scans and cell.token + 1 < end:
        words += (
            f". A chunked scan, as at {scans[0]}, spreads such a value to the earlier tokens of "
            "its chunk, so it may begin at a later token"
        )
    return _Origin(Reason("unknown", words), cell.token)


def _obstacle(exam: Examination, finding: Finding, row: int, end: int) -> _Origin | None:
    """What an op cannot get past in one row, before the token `end`."""
    operation, site = finding.operation, finding.operation.site
    chosen = finding.inputs[1][row, :end] if operation.op == "expert_linear" else None
    if found := _in_weights(exam, finding, row, end, chosen):
        return found
    for what, values, dtype in _on_the_way(finding, row, end):
        if (over := values.isfinite() & values.to(dtype).isinf()).any():
            token = _first_token(over)
            at = values[..., token, :].where(over[..., token, :], 0)
            value = float(at.flatten()[at.abs().argmax()])
            expert = None
            if chosen is not None and at.ndim == 2:
                expert = int(chosen[token, at.abs().amax(-1).argmax()])
            token += end - values.shape[-2]  # some are only of the last token
            return _Origin(Reason.overflow(value, dtype, what), token, expert)
    inputs = finding.inputs[:3] if operation.reported else finding.inputs  # scores have a mask
    undefined = finding.truth.value[row, ..., :end, :].isnan()
    if all(x.isfinite().all() for x in inputs) and undefined.any():
        words = f"{site.op} is undefined for these inputs"
        return _Origin(Reason("undefined", words), _first_token(undefined))
    return None


def _first_token(cells: Tensor) -> int:
    """`cells` is `[tokens, width]` or `[heads, tokens, width]`."""
    return int(cells.any(-1).reshape(-1, cells.shape[-2]).any(0).nonzero()[0])


def _in_weights(
    exam: Examination, finding: Finding, row: int, end: int, chosen: Tensor | None
) -> _Origin | None:
    """Only the experts and the embedding's rows that these tokens read count."""
    reference, operation, site = exam.reference, finding.operation, finding.operation.site

    def first_use(marked: Tensor) -> tuple[int, int] | None:
        """The first token that is routed to one of the marked experts, and that expert."""
        assert chosen is not None
        uses = marked[chosen.long()].nonzero()
        return (int(uses[0, 0]), int(chosen[uses[0, 0], uses[0, 1]])) if len(uses) else None

    wrong = reference.wrong_weights.get(site.shown_as)
    if wrong and not math.isfinite(wrong.error):
        found = Reason("weights", wrong.mismatch.words)
        if chosen is None or not wrong.experts:
            return _Origin(found, 0)
        if use := first_use(torch.arange(int(chosen.max()) + 1) == wrong.experts[0]):
            return _Origin(found, *use)
    for argument, weight in operation.constants.items():
        if not isinstance(weight, Tensor):
            continue
        is_rows = operation.op == "embedding" and weight.ndim == 3
        weight = weight[row, :end] if is_rows else weight
        dtype = torch.float32 if argument in OPS[operation.op].wide_arguments else operation.dtype
        if not (bad := ~weight.to(dtype).isfinite()).any():
            continue
        token, expert = _first_token(bad) if is_rows else 0, None
        if chosen is not None:
            if not (use := first_use(bad.flatten(1).any(1))):
                continue
            token, expert = use
            weight, bad = weight[expert], bad[expert]
        value = float(weight[bad][0])
        what = f"in the weight {reference.tensor_name(site, argument, expert)}, "
        found = Reason("weights", f"{what}the reference too has {spell(value)}")
        if math.isfinite(value):
            found = Reason.overflow(value, dtype, what)._replace(cause="weights")
        return _Origin(found, token, expert)
    return None


def _on_the_way(finding: Finding, row: int, end: int) -> Iterator[tuple[str, Tensor, torch.dtype]]:
    """What an op must hold for the tokens before `end`, and in which dtype."""
    operation, name = finding.operation, finding.operation.site.shown_as
    up_to = row, ..., slice(end), slice(None)
    for x, rounding in zip(finding.inputs, operation.roundings, strict=False):
        if rounding in DTYPES:
            yield f"in an input of {name}, ", x[up_to], DTYPES[rounding]
    if operation.op == "attention" and len(operation.reads) == 3:
        q, k = (x[row, None].double() for x in finding.inputs[:2])
        products = eager.grouped_product(q[:, :, end - 1, None], k.mT)[0]
        what = f"in the product of q and k in block {operation.site.block}, "
        yield what, products[..., :end], operation.dtype
        if products.isfinite().all():  # an engine that adds its mask lets these through
            yield what.replace(" k ", " a masked key "), products, operation.dtype
    if operation.site.axes != "scores":
        dtype = torch.float32 if operation.site.wide else operation.dtype
        yield f"at {name}, ", finding.truth.value[up_to], dtype
