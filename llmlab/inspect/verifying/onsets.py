"""The first value in another engine's run that is not finite, and its cause."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES, dtype_name
from llmlab.inspect.judging.errors import by_head
from llmlab.inspect.onsets import causes
from llmlab.inspect.onsets.onset import Cell, Onset, first_cell, kind_of
from llmlab.inspect.replaying.replay import Finding
from llmlab.inspect.verifying.examination import Examination
from llmlab.inspect.verifying.run import TheirRun
from llmlab.inspect.wording import spell
from llmlab.kernels import eager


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
    value = float(by_head(x)[cell.row, cell.head, cell.token - run.n_tokens, cell.column])
    cause, words, true = _cause(exam, name, cell)
    last, has_heads = list(exam.recorded)[-1], site.axes != "channels"
    place = f"head {cell.head}" if has_heads else f"channel {cell.column}"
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
        _sentence=f"{spell(value)} at {name}, {run.words(cell.row, cell.token)}, {place}: {words}",
    )


def _not_finite(exam: Examination, name: str, x: Tensor) -> Tensor:
    site = exam.reference.sites[name]
    if site.axes != "scores":
        return by_head(~x.isfinite())
    bad = ~x.isfinite() if site.holds == "pattern" else x.isnan() | (x == math.inf)
    if site.holds != "qk":  # a mask is -inf
        return bad
    seen = torch.ones(x.shape[-2:], dtype=torch.bool).tril()  # the rest is masked later
    return ~x.isfinite() & (seen if exam.padding is None else seen & ~exam.padding[:, None, None])


def _cause(exam: Examination, name: str, cell: Cell) -> causes.Finding:
    """The first thing on the way to the site that no engine of this dtype could get past."""
    reference = exam.reference
    for finding in exam.findings([name], 1):
        operation, site = finding.operation, finding.operation.site
        wrong = reference.wrong_weights.get(site.shown_as)
        if wrong and not math.isfinite(wrong.error):
            return causes.Finding("weights", wrong.mismatch.words)
        for kind in ("weight", "bias"):
            weight = operation.constants.get(kind)
            if weight is not None and not (fits := weight.to(operation.dtype).isfinite()).all():
                value = float(weight[~fits][0])
                what = f"in the weight {reference.tensor_name(site, kind)}, "
                if math.isfinite(value):
                    return causes.Finding.overflow(value, operation.dtype, what)._replace(
                        cause="weights"
                    )
                return causes.Finding("weights", f"{what}the reference too has {spell(value)}")
        for what, values, dtype in _on_the_way(finding, cell):
            if (over := values[values.isfinite() & values.to(dtype).isinf()]).numel():
                return causes.Finding.overflow(float(over[over.abs().argmax()]), dtype, what)
        inputs = finding.inputs[:3]  # given scores are -inf where they are masked
        if all(x.isfinite().all() for x in inputs) and finding.truth.value[cell.row].isnan().any():
            return causes.Finding("undefined", f"{site.op} is undefined for these inputs")
    words = "nothing on the way to it is out of range, so the cause is unknown"
    return causes.Finding("unknown", words)


def _on_the_way(finding: Finding, cell: Cell) -> Iterator[tuple[str, Tensor, torch.dtype]]:
    """What an op must hold for the cell's token and those before it, and in which dtype."""
    operation, name = finding.operation, finding.operation.site.shown_as
    up_to = cell.row, ..., slice(cell.token + 1), slice(None)
    for x, rounding in zip(finding.inputs, operation.roundings, strict=False):
        if rounding in DTYPES:
            yield f"in an input of {name}, ", x[up_to], DTYPES[rounding]
    if operation.op == "attention" and len(operation.reads) == 3:
        q, k = (x[cell.row, None].double() for x in finding.inputs[:2])
        products = eager.grouped_product(q[:, :, cell.token, None], k.mT)
        what = f"in the product of q and k in block {operation.site.block}, "
        yield what, products[..., : cell.token + 1], operation.dtype
        if products.isfinite().all():  # an engine that adds its mask lets these through
            yield what.replace(" k ", " a masked key "), products, operation.dtype
    if operation.site.axes != "scores":
        yield f"at {name}, ", finding.truth.value[up_to], operation.dtype
