"""One trace against another, over the tokens that they share."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from llmlab.inspect.records.divergence import counted, kl_by_token
from llmlab.inspect.records.record import StepRecord, batch_of
from llmlab.inspect.records.worst import Peaks

OUTPUTS = ("embed", "*.resid_post", "logits")  # what both must keep


class Difference:
    """It follows a run that is still growing: `extend` looks only at the new steps.

    `errors` has an entry for each shared step. `kls` has one for each shared position, which is
    infinite where the run's logits are not finite, and otherwise NaN where the baseline's are not.
    """

    def __init__(self, baseline: Sequence[StepRecord]) -> None:
        self._baseline = baseline
        self.errors: list[Peaks] = []
        self.kls: list[float] = []

    def extend(self, steps: Sequence[StepRecord]) -> "Difference":
        for index in range(len(self.errors), min(len(steps), len(self._baseline))):
            ours, theirs = steps[index], self._baseline[index]
            if not torch.equal(ours.ids, theirs.ids):
                break
            self.errors.append(_errors(ours, theirs))
            if _both_kept("logits", ours, theirs):
                kl = kl_by_token(ours.kept["logits"], theirs.kept["logits"])
                self.kls += counted(kl, batch_of(steps, index)).tolist()
        return self

    @property
    def kl(self) -> float:
        """The mean over the positions at which both are finite, or NaN if there are none."""
        finite = [kl for kl in self.kls if math.isfinite(kl)]
        return math.fsum(finite) / len(finite) if finite else math.nan

    def words(self) -> str:
        if not self.errors:
            return "The prompts differ, so no values can be compared"
        if not self.kls:
            return "No KL: the logits were not kept in both runs"
        finite, shared = sum(map(math.isfinite, self.kls)), len(self.kls)
        if not finite:
            whose = "this run's" if math.inf in self.kls else "the baseline's"
            return f"No KL: {whose} logits are not finite"
        where = f"{shared:,} shared position{'s' * (shared > 1)}"
        where = where if finite == shared else f"the {finite:,} of {where} where both are finite"
        return f"KL {self.kl:.2g} from the baseline, over {where}"


def _both_kept(name: str, ours: StepRecord, theirs: StepRecord) -> bool:
    return (
        name in ours.kept
        and name in theirs.kept
        and (ours.kept[name].shape == theirs.kept[name].shape)
    )


def _errors(ours: StepRecord, theirs: StepRecord) -> Peaks:
    """‖ours − theirs‖ / ‖theirs‖ at the last site of each unit that both kept."""
    depth = {unit: index for index, unit in enumerate(ours.times)}
    last = {
        record.site.unit: name
        for name, record in ours.sites.items()
        if record.site.axes == "channels"
        and record.site.has_own_magnitudes
        and _both_kept(name, ours, theirs)
    }
    peaks = Peaks.blank((len(depth), *ours.ids.shape))
    for unit, name in last.items():
        parts = []
        for a, b in zip(ours.kept[name].split(64, 1), theirs.kept[name].split(64, 1), strict=True):
            distance = (a.double() - b.double()).norm(dim=-1)
            parts.append((distance / b.double().norm(dim=-1)).where(distance != 0, 0))
        error = torch.cat(parts, 1).float()
        error = error if ours.idle is None else error.masked_fill(ours.idle, torch.nan)
        peaks.values[depth[unit]] = np.where(error.isfinite(), error, np.nan)
        peaks.sites[depth[unit]] = name
    return peaks
