"""A model at one length and batch: where its units fit, and what would help if they do not."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from llmlab.errors import OutOfMemoryError, UnsupportedError
from llmlab.models.architecture.param import Params
from llmlab.models.architecture.spec import Spec
from llmlab.models.planning.needs import unit_needs
from llmlab.models.program.lacks import Lack, first_lack
from llmlab.models.program.settings import Settings, mixtures_of
from llmlab.placement import planner
from llmlab.placement.memory import HOST, Memory, memory_label
from llmlab.placement.placement import Placement, devices_of, experts_device
from llmlab.placement.planner import Budgets, Need, Split, Usage


class Arrangement(NamedTuple):
    placement: Placement
    passed_over: str = ""  # says which devices got fewer units than they have room for, and why


@dataclass(frozen=True)
class Workload:
    spec: Spec
    params: Params
    settings: Settings  # for the dtypes; its placement plays no part
    context: int
    batch: int
    fused: bool  # the attention that there must be room for

    @cached_property
    def needs(self) -> list[Need]:
        spec, params = self.spec, self.params
        return unit_needs(spec, params, self.settings, self.context, self.batch, fused=self.fused)

    def usage(self, placement: Placement) -> dict[Memory | None, Usage]:
        experts = [experts_device(placement, unit) for unit in placement]
        return planner.usage(self.needs, list(devices_of(placement).values()), experts)

    def check_support(self, placement: Placement) -> None:
        """Raises if a device lacks a dtype or an op that its units need."""
        if lack := self._lack(placement):
            raise lack.error

    def arrange(self, budgets: Budgets, *, balance: bool = False) -> Arrangement:
        """The planner's split, with no unit on a device that cannot run it."""

        def fits(workload: Workload) -> bool:
            try:
                return bool(workload._arrange(budgets, balance))
            except (OutOfMemoryError, UnsupportedError):
                return False

        try:
            return self._arrange(budgets, balance)
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error} {self._remedies(fits)}".rstrip()) from None

    def overflow(self, placement: Placement, budgets: Budgets) -> str:
        """Which memories are too small, why, and what would fit. It is empty if all have room."""

        def over(workload: Workload) -> dict[Memory | None, Usage]:
            used = workload.usage(placement)
            return {m: u for m, u in used.items() if u.total > budgets.get(m, u.total)}

        run = f"{self.batch:,} × " * (self.batch > 1) + f"{self.context:,} tokens"
        words = [
            f"{memory_label(memory)} {planner.excess(used, budgets[memory], f' for {run}')}"
            for memory, used in over(self).items()
        ]
        remedies = self._remedies(lambda workload: not over(workload)) if words else ""
        return " ".join([*words, remedies]).strip()

    def _arrange(self, budgets: Budgets, balance: bool) -> Arrangement:
        """It plans again after each lack, since the need for `copy` depends on the split."""
        barred: set[tuple[int, Memory]] = set()
        apart: set[int] = set()
        reasons: dict[str, None] = {}
        while True:
            passed_over = f"Passed over: {'; '.join(reasons)}." * bool(reasons)
            try:
                split = planner.fit(
                    self.needs, budgets, balance=balance, barred=barred, apart=apart
                )
            except OutOfMemoryError as error:
                if HOST in budgets or not reasons:
                    raise OutOfMemoryError(f"{error} {passed_over}".rstrip()) from None
                raise UnsupportedError(
                    f"The model does not fit on the devices that can run it. {passed_over} "
                    'Choose another dtype, or add a device such as "cpu".'
                ) from None
            placement = placement_of(split, self.spec)
            if (lack := self._lack(placement)) is None:
                return Arrangement(placement, passed_over)
            index = list(placement).index(lack.unit)
            if lack.experts and planner.spills(budgets):
                apart.add(index)
            else:
                barred.add((index, split.devices[index].compute))
            reasons[str(lack.error.reason)] = None

    def _lack(self, placement: Placement) -> Lack | None:
        return first_lack(self.spec, replace(self.settings, placement=placement), self.fused)

    def _remedies(self, fits: Callable[["Workload"], bool]) -> str:
        """The single changes to the run that were tried and would fit."""
        found = []
        if context := _most(self.context, lambda n: fits(replace(self, context=n))):
            found.append(f"with at most {context:,} token{'s' * (context > 1)}")
        if batch := _most(self.batch, lambda n: fits(replace(self, batch=n))):
            found.append(f"with a batch of at most {batch:,}")
        if not self.fused and fits(replace(self, fused=True)):
            found.append("with fused attention, such as sdpa")
        return f"It would fit {', or '.join(found)}." if found else ""


def placement_of(split: Split, spec: Spec) -> Placement:
    experts = {block: split.experts.get(block + 1) for block in mixtures_of(spec)}  # after embed
    return Placement(split.devices, experts=experts)


def _most(too_many: int, fits: Callable[[int], bool]) -> int:
    """The largest smaller count that fits, or 0."""
    low, high = 0, too_many
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
