"""What a verdict on another engine covers, what it cannot see, and what to dump next."""

from collections.abc import Sequence

import torch

from llmlab.dtypes import dtype_name
from llmlab.inspect.judging.errors import Errors
from llmlab.inspect.records.divergence import NOTABLE_KL
from llmlab.inspect.verifying.examination import Examination
from llmlab.inspect.verifying.reference import Reference
from llmlab.inspect.verifying.run import TheirRun
from llmlab.inspect.wording import listed, percent, spell

_MOST_NAMED = 8
# The sites that bracket a mixer, an MLP or the experts.
_SUBLAYERS = ("normed", "z", "choice", "router weights", "update")
_COARSE = 0.25  # a limit under which a gross fault could hide
_FEW_TOKENS = 0.05  # the share of them that may have such a limit without a note
_MOST_LEFT_OUT = 0.25  # the share of them that a run may pass without
_HALF_PRECISION = (5e-5, 0.05)  # from one rounding in float16 to many in bfloat16


def next_dump(reference: Reference, between: Sequence[str]) -> str:
    """Advice that narrows a fault which may be at any of these unrecorded sites."""
    sites = [reference.sites[name] for name in between]
    sites = [site for site in sites if site.op not in (None, "narrow") and site.axes != "scores"]
    if not sites:
        return ""
    blocks = list(dict.fromkeys(site.block for site in sites if site.block is not None))
    # An earlier block may only have lent its keys and values.
    if any(site.holds == "update" and site.block != blocks[-1] for site in sites):
        names = [f"the resid_post of blocks {blocks[0]} to {blocks[-1]}"]
    else:
        if len(sites) > _MOST_NAMED:
            sites = [site for site in sites if site.block is None or site.holds in _SUBLAYERS]
        names = [site.name for site in sites]
    return f"It may begin at an earlier site that was not recorded: dump {listed(names)} next"


def all_clear(exam: Examination, run: TheirRun) -> str:
    reference, n, last = exam.reference, len(exam.recorded), list(exam.recorded)[-1]
    what = f"All {n:,} recorded sites are" if n > 1 else f"The one recorded site, {last}, is"
    decoded = run.n_tokens - run.prompt_length
    tokens = f"{run.n_tokens:,} token{'s' * (run.n_tokens > 1)}"
    tokens += f", {decoded:,} of them decoded" if decoded else ", none known to be decoded"
    words = f"{what} within {dtype_name(reference.dtype)}'s rounding, on {tokens}"
    if not reference.tokens.positions.any():
        words += ". One token shows nothing of positions or attention: give several"
    if (left_out := _left_out(exam))[0]:
        words += f". But {_other_experts(*left_out)}"
    if last != "logits":
        return f"{words}. Nothing after {last} was checked: dump logits too"
    return words


def _left_out(exam: Examination) -> tuple[int, int, str]:
    """The tokens that could not be judged at some site, all the tokens, and the first such site."""
    masks = {name: x for name, e in exam.judged.items() if (x := e.left_out) is not None if x.any()}
    if not masks:
        return 0, 0, ""
    left_out = torch.stack(list(masks.values())).any(0)
    judged = torch.stack([exam.judged[name].errors.own.isfinite() for name in masks]).any(0)
    return int(left_out.sum()), int((left_out | judged).sum()), next(iter(masks))


def undecided(exam: Examination) -> str:
    """Why the run neither passes nor has a fault, if too many tokens were left out."""
    count, of, name = _left_out(exam)
    if count <= _MOST_LEFT_OUT * of:
        return ""
    return f"Undecided: {_other_experts(count, of, name)}. That leaves {of - count:,}"


def _other_experts(count: int, of: int, name: str) -> str:
    return (
        f"at {name}, {count:,} of {of:,} tokens are further off than rounding explains, unless it "
        "chose other experts at near ties. The dump does not show that, so they were left out: "
        "dump each block's moe.chosen or resid_post"
    )


def flips(exam: Examination, wrong: Sequence[str]) -> tuple[int, int]:
    """The choices of experts that rounding flipped, and all that it could have.

    After the first of the `wrong` sites, it is no longer rounding that moves the router's logits.
    """
    order = {name: index for index, name in enumerate(exam.reference.sites)}
    end = min((order[name] for name in wrong), default=len(order))
    counted = [x for name, x in exam.flips.items() if order[name] < end]
    pads = 0 if exam.padding is None else int(exam.padding.sum())
    return sum(int(x.sum()) for x in counted), sum(x.numel() - pads for x in counted)


def blind_spots(exam: Examination) -> list[str]:
    """Sites at which rounding explains so much that an all-clear says little."""
    limits = {
        name: each.errors.limit.nan_to_num(0.0)
        for name, each in exam.judged.items()
        if exam.reference.sites[name].width != 1  # a lone number is often near zero
    }
    shares = {name: float((limit > _COARSE).float().mean()) for name, limit in limits.items()}
    coarse = [name for name, share in shares.items() if share > _FEW_TOKENS]
    if not coarse:
        return []
    worst = max(coarse, key=shares.__getitem__)
    others = f" and {len(coarse) - 1} more" * (len(coarse) > 1)
    between = [site.shown_as for site in exam.reference.between(worst)]
    advice = next_dump(exam.reference, between).partition(": ")[2]
    return [
        f"At {worst}{others}, rounding explains over {percent(_COARSE)} at {shares[worst]:.0%} of "
        f"the tokens, so a fault there could hide: {advice or 'run the engine with more precision'}"
    ]


def drift(exam: Examination, kl: float) -> list[str]:
    """Why the predictions can be far from the reference's with no op at fault."""
    if not kl > NOTABLE_KL or exam.reference.dtype == torch.float32:
        return []
    dtype = dtype_name(exam.reference.dtype)
    return [f"Rounding to {dtype} can add up to that: run the engine in float32 to see if it does"]


def precision_hint(exam: Examination) -> list[str]:
    """If most sites are a little wrong, the engine may be narrower than its arrays."""
    errors = [each.errors for each in exam.judged.values()]
    own = torch.cat([each.own[each.excess > 1] for each in errors])
    judged = sum(int(each.own.isfinite().sum()) for each in errors)
    if 2 * len(own) < judged or not _HALF_PRECISION[0] < own.median() < _HALF_PRECISION[1]:
        return []
    return [
        "The run was held to float32's rounding, and its errors are of half precision's size. If "
        'the engine computes in that, say so with dtype="bfloat16" or "float16"'
    ]


def inputs_hint(errors: Errors) -> list[str]:
    """If the first site after the embedding is nothing like the reference's."""
    if not 0.5 < errors.own.nanmedian() < torch.inf:
        return []
    return ["Check first that token_ids and the checkpoint are the ones that the engine ran"]


def near_ties(exam: Examination, run: TheirRun) -> list[str]:
    """The first position at which the engine favours another token than the reference does.

    After a fault at an earlier site, that says nothing more.
    """
    if exam.logits is None or any(e.wrong for name, e in exam.judged.items() if name != "logits"):
        return []
    theirs, wanted = exam.recorded["logits"].float(), exam.logits
    n = theirs.shape[1]
    errors = exam.judged["logits"].errors
    chosen, (best, right) = theirs.argmax(-1), wanted.max(-1)
    differs = (chosen != right) & errors.own[:, -n:].isfinite()
    if not differs.any():
        return []
    # Where the two runs part is in the decoding, if it is anywhere.
    decoding = differs & (torch.arange(run.n_tokens - n, run.n_tokens) >= run.prompt_length - 1)
    token, row = (decoding if decoding.any() else differs).T.nonzero()[0].tolist()
    at, choice = (row, token), int(chosen[row, token])
    margin = float(best[at] - wanted[row, token, choice])
    # The limit is a share of the logits' norm. A difference of two has √2 times one's rounding.
    reach = float(errors.limit[:, -n:][at] * wanted[at].square().mean().sqrt()) * 2**0.5
    verdict = f"the reference has them {spell(float(f'{margin:.2g}'))} apart"
    if margin <= reach:
        verdict = f"it is a near tie, within rounding: {verdict}"
    elif exam.judged["logits"].wrong:
        verdict = f"it is no near tie: {verdict}"
    else:
        verdict += ", which is what the roundings before it add up to"
    more = f" (and {int(differs.sum()) - 1} more)" * bool(differs.sum() > 1)
    return [
        f"After {run.words(row, run.n_tokens - n + token)}{more} the engine favours "
        f"{run.quoted(choice)} over {run.quoted(int(right[at]))}; {verdict}"
    ]
