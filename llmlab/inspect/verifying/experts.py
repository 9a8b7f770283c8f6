"""Which expert a fault belongs to, and how a verdict speaks of a wrong choice."""

import math

import torch
from torch import Tensor

from llmlab.inspect.replaying.choices import as_set
from llmlab.inspect.verifying.examination import Examination
from llmlab.inspect.wording import listed
from llmlab.models.architecture.sites import Site

_ODDS = 20  # against some expert having exactly the wrong tokens by chance


def choice_in(exam: Examination, site: Site) -> Tensor | None:
    """The recorded choice of experts in the site's block."""
    sites = exam.reference.program.units[site.unit].sites.values()
    return next((exam.recorded.get(each.name) for each in sites if each.holds == "choice"), None)


def wrong_choice(exam: Examination, site: Site, row: int, token: int) -> tuple[int, str]:
    """An expert that should not be among the token's, and words for the difference."""
    pair = exam.recorded[site.name], exam.truth(site.name).value
    got, right = (x[row, token].long().tolist() for x in pair)
    if len(set(got)) < len(got):
        twice = max(got, key=got.count)
        return twice, f"it chooses expert {twice} more than once"
    extra, lacking = sorted({*got} - {*right}), sorted({*right} - {*got})
    words = f"it chooses {_experts(extra)} in place of {_experts(lacking)}, which is no near tie"
    return extra[0], words


def _experts(numbers: list[int]) -> str:
    return f"expert{'s' * (len(numbers) > 1)} {listed([str(each) for each in numbers])}"


def worst_expert(exam: Examination, site: Site, row: int, token: int) -> int:
    """At a site that has a value for each of the token's experts."""
    chosen, truth = choice_in(exam, site), exam.truth(site.name)
    assert chosen is not None
    at = row, slice(None), token
    error = (exam.recorded[site.name][at] - truth.value[at]).nan_to_num(math.inf, math.inf)
    excess = (error.norm(dim=-1) / truth.slack[at].norm(dim=-1)).nan_to_num(0.0, math.inf)
    return int(chosen[row, token, excess.argmax()])


def only_expert(exam: Examination, site: Site, wrong: Tensor) -> int | None:
    """The expert whose tokens are exactly the wrong ones, at a site after the experts' sum."""
    before = [*exam.reference.between(site.name), site]
    routers = [each for each in before if each.op == "expert_sum"]
    if len(routers) != 1:
        return None
    block = exam.reference.program.units[routers[0].unit]
    name, n_experts = block.site_holding("choice").name, block.site_holding("router logits").width
    if (chosen := exam.recorded.get(name, exam.inferred.get(name))) is None:
        return None
    real = torch.ones_like(wrong) if exam.padding is None else ~exam.padding
    if math.comb(int(real.sum()), int(wrong.sum())) < _ODDS * n_experts:
        return None
    matches = (as_set(chosen, n_experts)[real] == wrong[real][:, None]).all(0).nonzero()
    return int(matches) if len(matches) == 1 else None
