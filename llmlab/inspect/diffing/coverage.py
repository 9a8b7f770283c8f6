"""What a diff has not shown, in words. Doubts withhold the all-clear, and notes qualify it."""

from collections.abc import Iterable, Iterator

from torch import nn

from llmlab.inspect.diffing.findings import Findings
from llmlab.inspect.diffing.measuring import is_discrete
from llmlab.inspect.diffing.outputs import Distance
from llmlab.inspect.diffing.values import spell_key
from llmlab.inspect.wording import percent

_LOOSE = 0.25  # a limit above this would let a plain mistake through


def doubts(found: Findings, distance: Distance) -> Iterator[str]:
    if (spoilt := found.exam.reference_spoilt) is not None:
        yield f"The reference is not finite at {_names([spoilt[0]])}, so it cannot judge"
    elif not distance.is_finite:
        yield "The output is not finite"
    elif distance.is_far:
        yield (
            f"The output is far from the reference's ({distance}), though no module is to blame. "
            "Rounding may add up to that; .plot() shows where the total error grows"
        )
    # Named outputs, such as hidden states, are often optional. Those known by their place are not.
    if lost := [key for key in distance.missing if not key or not isinstance(key[0], str)]:
        yield f"The module does not give the reference's output {spell_key(lost[0])}"
    if found.judged.stopped:
        yield f"The reference failed on the module's values, with {found.judged.stopped}"
    if untested := found.untested_parameters():
        more = f", and so do {len(untested) - 1:,} more" if untested[1:] else ""
        yield f"No output shows it on these inputs, but {untested[0]}{more}"


def notes(found: Findings, distance: Distance) -> Iterator[str]:
    exam, checks = found.exam, found.judged.checks
    unpaired = [
        f"{site}.{name}".lstrip(".")
        for site, twins in exam.pairs.items()
        for name in sorted(twins.their_core._modules.keys() ^ twins.reference_core._modules.keys())
    ]
    ran = {site for site in exam.pairs if exam.recording.counts[site]} | set(exam.uneven)
    idle = [
        site
        for site, (*_, part) in exam.pairs.items()
        if site not in ran and not (part._modules or isinstance(part, nn.Dropout | nn.Identity))
    ]
    loose = [
        point.owner[0]
        for point, check in checks.items()
        if check.fits and not is_discrete(check.reference) and check.typical_limit > _LOOSE
    ]
    explained = {name for fault in found.faults for name in fault.weights}
    explained |= {each.name for each in found.untested_parameters() if not found.faults}
    different = [m.name for m in found.mismatches if m.kind != "unreadable"]
    for words, names in {
        "Judged only as part of their parents, for want of a twin": unpaired,
        "Judged only as part of their parents, as the two call them differently": [
            site for site in exam.pairs if site in ran and site not in found.sites
        ],
        "Not called on these inputs": idle,
        "Outputs that only the reference gives": list(map(spell_key, distance.missing)),
        f"Judged loosely, as rounding alone can move them by over {percent(_LOOSE)}": loose,
        "Differences that cancel, and are no fault, in": [site for site, _ in found.cancelled],
        "Weights that differ and are blamed for nothing": [
            name for name in different if name not in explained
        ],
        "Weights that could not be read": [
            m.name for m in found.mismatches if m.kind == "unreadable"
        ],
    }.items():
        if names:
            yield f"{words}: {_names(names)}"


def _names(sites: Iterable[str]) -> str:
    names = [site or "the top module" for site in dict.fromkeys(sites)]
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")
