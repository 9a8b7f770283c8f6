"""Fits units into memories. It is handed byte counts, and knows nothing of models."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from llmlab.errors import OutOfMemoryError
from llmlab.placement.devices import CPU, DISK, Device
from llmlab.placement.memory import HOST, Memory, memory_label
from llmlab.sizes import format_size

Budgets = Mapping[Memory | None, int]  # None is the disk
Barred = Collection[tuple[int, Memory]]  # a unit, by its index, and a memory that cannot run it


@dataclass(frozen=True)
class Need:
    """What one unit takes, in bytes."""

    weights: int
    cache: int
    working: int
    streamed: int  # the weights that a pass fetches if they rest elsewhere
    largest: int  # of those, the most that the CPU handles at once
    tied: int = 0  # the part of `weights` that it shares with the first unit, given one memory
    # A block's experts are fetched as they are chosen, so `streamed` and `largest` leave them out.
    experts: int = 0  # the part of `weights` that they take
    experts_working: int = 0  # on their device, if they compute apart from the block
    experts_fetched: int = 0  # the most that one op fetches, if they rest elsewhere
    experts_read: int = 0  # the RAM that reading one of them from disk takes


@dataclass
class Usage:
    weights: int = 0
    cache: int = 0
    working: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.working


class Split(NamedTuple):
    devices: list[Device]  # of each unit
    experts: dict[int, Device]  # by the unit's index, for those that are not with their unit

    def usage(self, needs: Sequence[Need]) -> dict[Memory | None, Usage]:
        experts = [self.experts.get(index, device) for index, device in enumerate(self.devices)]
        return usage(needs, self.devices, experts)


def usage(
    needs: Sequence[Need], devices: Sequence[Device], experts: Sequence[Device] | None = None
) -> dict[Memory | None, Usage]:
    """What each memory holds when the first `len(devices)` units are on those devices.

    `experts` has the device of each unit's experts. By default it is the unit's own.
    """
    used: dict[Memory | None, Usage] = defaultdict(Usage)
    uploads: dict[Memory, list[int]] = defaultdict(list)
    fetched: dict[Memory, int] = defaultdict(int)
    staging = reading = 0
    for need, device, part in zip(needs, devices, experts or devices, strict=False):
        shared = need.tied * (device.home == devices[0].home)
        used[device.home].weights += need.weights - need.experts - shared
        compute = used[device.compute]
        compute.cache += need.cache
        compute.working = max(compute.working, need.working)
        if device.streamed:
            staging = max(staging, need.largest if device.compute == HOST else need.streamed)
            if device.compute != HOST:
                uploads[device.compute].append(need.streamed)
        if not need.experts:
            continue
        used[part.home].weights += need.experts
        if part.compute != device.compute:
            used[part.compute].working = max(used[part.compute].working, need.experts_working)
        if part.streamed:
            fetched[part.compute] = max(fetched[part.compute], need.experts_fetched)
        if part.home is None:
            reading = max(reading, need.experts_read)
    for memory, n_bytes in fetched.items():
        used[memory].working += n_bytes
    for memory, sizes in uploads.items():  # the unit that runs, and the next as it arrives
        used[memory].working += max(a + b for a, b in pairwise([0, *sizes]))
    if staging or reading:
        used[HOST].working += staging + reading
    return dict(used)


def fit(
    needs: Sequence[Need],
    budgets: Budgets,
    *,
    balance: bool = False,
    barred: Barred = (),
    apart: Collection[int] = (),
) -> Split:
    """A device for each unit: the memories in the order given, then the disk.

    Experts give way first: a token reads few of them, and all of the other weights. Those of the
    units `apart` never go on an accelerator.
    """
    accelerators: Budgets = {m: budget for m, budget in budgets.items() if m not in (None, HOST)}
    spilled = _to_spill(needs, budgets, accelerators, barred, apart)
    kept = _without_experts(needs, spilled)
    order = {**accelerators, **budgets} if spilled else budgets
    if balance and len(_fill(kept, accelerators, barred)) == len(needs):
        low, high = 0.0, 1.0  # the smallest share of every budget that still holds the model
        for _ in range(30):
            share = (low + high) / 2
            fits = len(_fill(kept, accelerators, barred, share)) == len(needs)
            low, high = (low, share) if fits else (share, high)
        devices = _fill(kept, accelerators, barred, high)
    else:
        devices = _fill(kept, order, barred)
    if len(devices) == len(needs) and not spilled:
        return Split(devices, {})
    if HOST not in budgets:
        raise _no_room(needs, budgets, devices)

    # Units on disk compute on the CPU, so it gives up weights until their caches fit as well.
    attempts, most = [], sum(device.home == HOST for device in devices)
    for on_host in range(most, -1, -1):
        if on_host < most:
            devices = _fill(kept, order, barred, most_on_host=on_host)
        split = _spill(needs, devices + [DISK] * (len(needs) - len(devices)), spilled, budgets)
        used = split.usage(needs)
        over = {m: used[m].total - budgets[m] for m in budgets.keys() & used.keys()}
        if max(over.values()) <= 0:
            return split
        attempts.append((sum(max(0, n) for n in over.values()), on_host, over, used))
    _, _, over, used = min(attempts)
    problems = [
        f"{memory_label(m)} is {format_size(n)} short: it {excess(used[m], budgets[m])}"
        for m, n in over.items()
        if n > 0
    ]
    raise OutOfMemoryError(
        f"The model does not fit, even with weights on disk. {' '.join(problems)} Give more "
        "memory, or choose a smaller dtype."
    )


def excess(used: Usage, budget: int, run: str = "") -> str:
    """Follows a memory's name: what it would need for the `run`, and which part is too much."""
    if used.weights > budget:
        cause = "The weights alone are too large"
    elif used.weights + used.cache > budget:
        cause = "The cache and working memory are the cause"
    else:
        cause = "Working memory is the cause"
    return (
        f"would need {format_size(used.total)}{run}, and has {format_size(budget)}. {cause}: "
        f"{format_size(used.weights)} of weights, {format_size(used.cache)} of cache and "
        f"{format_size(used.working)} of working memory."
    )


def spills(budgets: Budgets) -> bool:
    """Whether experts may leave their block for the CPU, which must be on the same machine."""
    return HOST in budgets and not any(memory and memory.node for memory in budgets)


def _to_spill(
    needs: Sequence[Need],
    budgets: Budgets,
    accelerators: Budgets,
    barred: Barred,
    apart: Collection[int],
) -> list[int]:
    """The units whose experts must leave the accelerators, or all of them if that is not enough.

    The first blocks' go first, as with llama.cpp's `--n-cpu-moe`.
    """
    mixtures = [index for index, need in enumerate(needs) if need.experts]
    if not spills(budgets) or not mixtures:
        return []
    cpu_first = next(memory for memory in budgets if memory is not None) == HOST
    if cpu_first and not apart and len(_fill(needs, budgets, barred)) == len(needs):
        return []
    for count in range(len(mixtures)):
        spilled = sorted({*mixtures[:count], *apart})
        if len(_fill(_without_experts(needs, spilled), accelerators, barred)) == len(needs):
            return spilled
    return mixtures


def _without_experts(needs: Sequence[Need], units: Collection[int]) -> list[Need]:
    return [
        replace(need, weights=need.weights - need.experts) if index in units else need
        for index, need in enumerate(needs)
    ]


def _spill(
    needs: Sequence[Need], devices: list[Device], spilled: Sequence[int], budgets: Budgets
) -> Split:
    """As many of these units' experts on the CPU as it has room for, and the rest on disk."""
    for on_disk in range(len(spilled) + 1):
        places = dict.fromkeys(spilled, CPU) | dict.fromkeys(spilled[:on_disk], DISK)
        split = Split(devices, {i: d for i, d in places.items() if devices[i] not in (d, DISK)})
        if split.usage(needs).get(HOST, Usage()).total <= budgets[HOST]:
            break
    return split


def _fill(
    needs: Sequence[Need],
    budgets: Budgets,
    barred: Barred,
    share: float = 1.0,
    most_on_host: int | None = None,
) -> list[Device]:
    """Devices for as many of the leading units as the memories hold."""
    devices: list[Device] = []
    for memory, budget in budgets.items():
        if memory is None:
            continue
        held, first = Usage(), len(devices)
        for need in needs[first:][: most_on_host if memory == HOST else None]:
            held.weights += need.weights - need.tied * (first == 0)
            held.cache += need.cache
            held.working = max(held.working, need.working)
            if held.total > budget * share or (len(devices), memory) in barred:
                break
            devices.append(Device(memory, memory))
    return devices


def _no_room(needs: Sequence[Need], budgets: Budgets, placed: list[Device]) -> OutOfMemoryError:
    last = [memory for memory in budgets if memory is not None][-1]
    devices = placed + [Device(last, last)] * (len(needs) - len(placed))
    used = usage(needs, devices)[last]
    return OutOfMemoryError(
        f"The model does not fit: {len(needs) - len(placed)} of its {len(needs)} units are left "
        f"over, and {last.label} is {format_size(used.total - budgets[last])} short of holding "
        f'them. It {excess(used, budgets[last])} Give more memory, or add "cpu", which also lets '
        "weights spill to disk."
    )
