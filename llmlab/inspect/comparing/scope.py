"""What a comparison did and did not cover, and what it can say when no op is to blame."""

from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.configs import differing_keys, op_at
from llmlab.inspect.comparing.references import LiveReference
from llmlab.inspect.comparing.routing import Routing
from llmlab.inspect.judging.fault import SiteErrors
from llmlab.inspect.records.divergence import mean_kl
from llmlab.inspect.wording import listed
from llmlab.models.architecture.spec import Spec
from llmlab.models.generation.prompts import Prompt, PromptLike, read_prompt
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program
from llmlab.placement.units import describe_unit, selector_for

_COARSE, _FEW_TOKENS = 0.25, 0.05  # a limit that could hide a gross fault, and a share of tokens
_MOST_BLOCKS, _MOST_EXPERTS = 4, 8  # that a note names


def all_clear(batches: Sequence[Batch]) -> str:
    counts = [
        batch.fresh(batch.ids).numel()
        - (0 if batch.idle is None else int(batch.fresh(batch.idle).sum()))
        for batch in batches
    ]
    total, decoded = sum(counts), sum(counts[1:])
    tokens = f"{total:,} token{'s' * (total > 1)}"
    which = f"{decoded:,} of them decoded" if decoded else "with no decoding"
    return f"Every op is within rounding on {tokens}, {which}"


def other_tokens(
    given: PromptLike, prompt: Prompt, reference: LiveReference, text: Callable[[int], str]
) -> str:
    """A sentence if the reference's tokenizer reads the prompt differently, which no op shows."""
    tokenizer = reference.tokenizer
    if tokenizer is None:
        return ""
    try:
        theirs = read_prompt(given, reference.source.spec, tokenizer, 0).rows
    except LlmlabError as error:
        return f"The reference's tokenizer cannot read this prompt: {str(error).rstrip('.')}"

    def named(token_id: int | None, text: Callable[[int], str]) -> str:
        return "nothing" if token_id is None else f"{token_id} {text(token_id)!r}"

    for row, (a, b) in enumerate(zip(prompt.rows, theirs, strict=True)):
        for at, (here, there) in enumerate(zip_longest(a, b)):
            if here != there:
                which = f"row {row}" if theirs[1:] else "the prompt"
                return (
                    f"The tokenizers differ: {which} has {len(a):,} tokens here and {len(b):,} in "
                    f"the reference. They part at token {at}, which is {named(here, text)} here "
                    f"and {named(there, tokenizer.token_text)} there. Both models were given this "
                    "model's tokens"
                )
    return ""


def unseen_config(program: Program, ours: Spec, theirs: Spec) -> list[str]:
    """For a run with no fault: a difference of the configs that its tokens did not bring out."""
    for site in program.sites.values() if ours != theirs else ():
        if op_at(site)(ours) != op_at(site)(theirs):
            keys = differing_keys(ours, theirs, op_at(site)) or "the options differ"
            return [f"These tokens do not show it, but at {site.shown_as} {keys}"]
    return []


def unused_experts(routing: Routing) -> list[str]:
    """The experts that no token went to. An all-clear says nothing of their weights."""
    unused = {unit: sorted(experts) for unit, experts in routing.unused.items() if experts}
    if not unused:
        return []
    count = sum(map(len, unused.values()))
    named = [
        f"{listed(_first_few(experts, _MOST_EXPERTS))} in {describe_unit(unit)}"
        for unit, experts in list(unused.items())[:_MOST_BLOCKS]
    ]
    more = len(unused) - len(named)
    named += [f"and others in {more} more block{'s' * (more > 1)}"] * (more > 0)
    return [
        f"No token went to {count:,} of the {routing.n_experts:,} experts, so "
        f"{'they were' if count > 1 else 'it was'} not tested: {'; '.join(named)}"
    ]


def _first_few(numbers: Sequence[int], most: int) -> list[str]:
    rest = len(numbers) - most
    return [str(number) for number in numbers[:most]] + [f"{rest} more"] * (rest > 0)


def blind_spots(steps: Sequence[Mapping[str, SiteErrors]]) -> list[str]:
    """Sites of the prefill at which rounding explains so much that an all-clear says little."""
    coarse = [
        name
        for name, found in steps[0].items()
        if found.site.heads * found.site.width != 1  # a lone number is often near zero by chance
        if (found.errors.limit > _COARSE).sum() > _FEW_TOKENS * found.errors.limit.isfinite().sum()
    ]
    if not coarse:
        return []
    others = f" and {len(coarse) - 1} more" * (len(coarse) > 1)
    return [
        f"At {coarse[0]}{others}, rounding explains over {_COARSE:.0%} at some tokens, so a fault "
        "there could hide: compare in float32 too"
    ]


def not_judged(steps: Sequence[Mapping[str, SiteErrors]], batches: Sequence[Batch]) -> list[str]:
    """For a run that absorbed a NaN or an infinity: the first site that this left unjudged."""
    for step, batch in zip(steps, batches, strict=True):
        for name, found in step.items():
            unknown = found.errors.own.isnan()
            unknown = unknown if batch.idle is None else unknown & ~batch.idle
            if unknown[:, -1 if found.site.axes == "state" else slice(None)].any():
                return [f"From {name} on, ops whose inputs were not finite could not be judged"]
    return []


def where_it_arises(
    kl: float,
    costs: Mapping[str, float],
    program: Program,
    steps: Sequence[Mapping[str, SiteErrors]],
    wanted: Sequence[Tensor],
    batches: Sequence[Batch],
) -> str:
    """For a large KL with no op at fault: a clause on the formats or unit that it comes from."""
    if sum(costs.values()) > kl / 2:
        return 'It arises from the formats; .blame_by("tensor") shows which tensors matter'
    dtype = program.units["head"].dtype
    rounding = mean_kl([logits.to(dtype) for logits in wanted], wanted, batches)
    if rounding > kl / 2:
        return (
            f"It arises in the head: only rounding the reference's logits to {dtype_name(dtype)} "
            f'costs KL {rounding:.2g}. Try model.cast("float32", "head")'
        )
    growth, before = {}, 0.0
    for name, unit in program.units.items():
        totals = torch.cat([step[unit.last_site.shown_as].errors.total for step in steps], 1)
        after = float(totals.nanmean())
        growth[name], before = after - before, after
    worst = describe_unit(max(growth, key=growth.__getitem__))
    return f"The total error grows most in {worst}; .blame shows which unit matters"


def shared_machines(program: Program, other: LiveReference) -> list[str]:
    """A note, if the reference was said to be on the CPU and ran on a Ray node's."""
    theirs = other.program.units
    units = [n for n, u in program.units.items() if u.device.node and not theirs[n].device.node]
    if not units:
        return []
    return [
        f"For {selector_for(units)}, the reference ran on the CPU of the unit's own Ray node, with "
        "that node's libraries"
    ]
