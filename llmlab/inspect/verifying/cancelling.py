"""Tells a fault from a convention: a difference at some sites that cancels within their block.

Such an engine orders q's and k's channels otherwise, say, or scales q before it is dumped. The
difference is undone in the recorded values, and the block is judged again. It has cancelled only if
that mends what depends on it, and breaks nothing.
"""

from collections.abc import Collection

from llmlab.inspect.verifying.conventions import Convention
from llmlab.inspect.verifying.examination import Examination
from llmlab.models.architecture.sites import Site


def cancels(exam: Examination, site: Site, convention: Convention, *, proven: bool) -> bool:
    """If it does, the examination goes on with the convention undone.

    One that is `proven` has cancelled in an earlier block, so it needs no later site to show that.
    """
    sites = exam.reference.sites
    own = {sites[name].local: name for name in exam.recorded if sites[name].unit == site.unit}
    undone = convention.undo({local: exam.recorded[name] for local, name in own.items()})
    changed = {own[local]: x for local, x in undone.items()}
    readers = _readers(exam, changed)
    if site.name not in changed or not (readers or proven or convention.symmetric):
        return False

    before = exam.judged
    trial = exam.revised(changed, site.unit, convention.shift)
    after = trial.judge([*changed, *readers])
    if after[site.name].wrong or any(after[n].wrong and not before[n].wrong for n in after):
        return False
    mended = {name for name in after if before[name].wrong and not after[name].wrong}
    in_both = {"queries", "keys"} <= {sites[name].holds for name in mended if name in changed}
    # Before the rotation, the same order in q and k is not enough: it must suit the rotation too.
    ropes = {name for name, each in sites.items() if (each.unit, each.op) == (site.unit, "rope")}
    is_rotated = not ropes or not ropes.isdisjoint(changed)
    shown = (
        not mended.isdisjoint(readers)
        or (proven and not readers)
        or (convention.symmetric and in_both and (bool(readers) or is_rotated))
        or (convention.normalised and not any(after[name].wrong for name in readers))
    )
    if shown:
        exam.recorded, exam.shifts = trial.recorded, trial.shifts
        exam.judged |= after
    return shown


def _readers(exam: Examination, changed: Collection[str]) -> list[str]:
    """The other recorded sites that are recomputed from these."""
    reached, readers = set(changed), list[str]()
    for name, site in exam.reference.sites.items():
        if name not in changed and not reached.isdisjoint(site.reads):
            (readers.append if name in exam.recorded else reached.add)(name)
    return readers
