"""Phrases that several views use."""

import re
from collections.abc import Mapping, Sequence

from llmlab.inspect.records.record import StepRecord
from llmlab.models.program.settings import Settings
from llmlab.placement.devices import Device
from llmlab.placement.parts import experts_runs
from llmlab.placement.placement import experts_of, simulated_of
from llmlab.placement.units import Unit, selector_for
from llmlab.sizes import format_size
from llmlab.widgets.format_rows import chosen_formats
from llmlab.widgets.live.bench import Bench
from llmlab.widgets.live.request import LABELS


def with_labels(message: str, labels: Mapping[str, str]) -> str:
    """An error's message with the fields' labels for the arguments' names. Quotes stay as typed."""

    def label(found: re.Match[str]) -> str:
        if (name := found["name"]) not in labels:
            return found[0]
        return labels[name] + " = " * bool(found["equals"])

    return re.sub(r"""(?<!\w)'[^']*'|"[^"]*"|(?P<name>\w+)(?P<equals>=)?""", label, message)


def change_words(bench: Bench, before: Settings, after: Settings) -> str:
    """`6-11 → disk; attention in 5-11 → sdpa`. Ops that the model does not have are left out."""
    rows: list[tuple[str, Mapping[Unit, str], Mapping[Unit, str]]]
    rows = [("", before.placement, after.placement), ("", before.dtypes, after.dtypes)]
    rows += [(row, chosen_formats(before)[row], new) for row, new in chosen_formats(after).items()]
    rows += [
        (op, before.kernels[op], choices)
        for op, choices in after.kernels.items()
        if op in bench.ops
    ]
    ops: dict[tuple[str, str], list[str]] = {}
    for op, old, new in rows:
        for value in dict.fromkeys(new.values()):
            if units := [unit for unit in new if old[unit] != new[unit] == value]:
                where = "all units" if len(units) == len(new) else selector_for(units)
                ops.setdefault((where, value), []).append(op)
    chosen = [
        f"{', '.join(name or 'dtype' for name in names)} in {where} → {value}"
        if any(names)
        else f"{where} → {value}"
        for (where, value), names in ops.items()
    ]
    was, now = experts_of(before.placement), experts_of(after.placement)
    names = {b: d.name if d else "their blocks" for b, d in now.items()}
    moved = {b: names[b] if _name(d) != _name(was.get(b)) else None for b, d in now.items()}
    chosen += [f"{_experts_words(selector)} → {name}" for selector, name in experts_runs(moved)]
    sizes = {device.name: device.memory for device in simulated_of(before.placement)}
    resized = [
        f"{device.name} → {format_size(device.memory)}"
        for device in simulated_of(after.placement)
        if sizes.get(device.name, device.memory) != device.memory
    ]
    return "; ".join(chosen + resized)


def _name(device: Device | None) -> str | None:
    return None if device is None else device.name


def _experts_words(selector: str) -> str:
    blocks = selector.partition(".")[0]
    return "all experts" if blocks == "*" else f"experts of {blocks}"


def step_change_words(bench: Bench, steps: Sequence[StepRecord], index: int) -> str:
    return change_words(bench, steps[index - 1].settings, steps[index].settings)


def run_error(bench: Bench) -> str:
    """Why the run failed, if it did. A refused request is named by its fields."""
    runner = bench.runner
    return with_labels(runner.error, LABELS) if runner.trace is None else runner.error


def progress_words(bench: Bench) -> str:
    runner = bench.runner
    if not runner.running:
        return ""
    if bench.worker.held:
        return "Waiting for the running cell"
    if runner.stale:
        return "Running the prompt"
    return f"Token {len(runner.text_ends):,} of {runner.request.max_new_tokens:,}"
