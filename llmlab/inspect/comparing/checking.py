"""Judges a run whose tokens are known, a unit at a time, so that other work can go in between."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from llmlab.errors import LlmlabError, OutOfMemoryError
from llmlab.inspect.comparing.check import Check
from llmlab.inspect.comparing.comparison_record import flip_words
from llmlab.inspect.comparing.costs import Formats, shared_formats
from llmlab.inspect.comparing.examiner import Examiner
from llmlab.inspect.comparing.log import Log
from llmlab.inspect.comparing.references import default_reference
from llmlab.inspect.comparing.scope import shared_machines, unused_experts
from llmlab.inspect.comparing.window import Window, follows_on
from llmlab.inspect.records import stats
from llmlab.inspect.records.divergence import kl_by_token
from llmlab.inspect.records.record import StepRecord, batches_of
from llmlab.inspect.records.worst import Peaks
from llmlab.inspect.tracing.keeping import site_bytes
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.inspect.wording import listed
from llmlab.models.architecture.spec import Spec
from llmlab.models.engine.private import Held, Snapshot, reference_settings
from llmlab.models.forward.state import State, new_states, state_bytes
from llmlab.models.model import Model, engine_of, token_text_of
from llmlab.models.program.events import Batch
from llmlab.models.program.program import Program, UnitProgram
from llmlab.models.program.settings import Settings
from llmlab.placement.memory import HOST, memory_on
from llmlab.placement.units import Unit
from llmlab.sizes import format_size

_MOST_MERGED = 64  # decoding passes that are judged together
_LEAST_DRIFT = 1e-4  # by which two runs of a unit may always differ, as a share of its output


class Checking:
    """Runs `passes` again in private, and judges every op as `compare` does by default.

    Between two calls of `advance` it holds no lock, and nothing on the model's devices. `pause` is
    called before each op is judged, and may raise to end the check. `recorded` are the steps of a
    trace of those passes, which the new values must match.
    """

    def __init__(
        self,
        model: Model,
        passes: Sequence[tuple[Batch, Settings]],
        pause: Callable[[], None],
        recorded: Sequence[StepRecord] = (),
    ) -> None:
        engine, (last, _) = engine_of(model), passes[-1]
        n_tokens = last.past + last.ids.shape[1]
        limit = n_tokens if len(passes) > 1 else 0
        self._model, self._pause, self._recorded = model, pause, recorded
        self._source = Snapshot(engine, live=True)
        self._states = new_states(engine.spec, limit)
        self._windows = _windows(passes, engine.spec)  # those that are left
        self._n_windows = len(self._windows)
        self._log, self._reference = Log(limit), default_reference(engine)
        self._reference.reset(limit)
        shared = (shared_machines(window.program, self._reference) for window in self._windows)
        self._shared_machines = list(dict.fromkeys(chain.from_iterable(shared)))
        self._examiner = Examiner(
            *(self._source, self._windows[0].program, self._reference, token_text_of(model)),
            pause=pause,
            every_fault=True,
        )
        self.check = Check(n_tokens, faults=self._examiner.faults)
        self._depth = 0  # of the next unit
        self._values: list[Tensor] = []  # its input in each pass of the window

    @staticmethod
    def of(model: Model, trace: TraceRecord, pause: Callable[[], None]) -> "Checking":
        """Each of the trace's steps runs on the tokens and under the settings that it had."""
        if not trace.complete:
            raise LlmlabError("An error cut this run short, so it cannot be run again.")
        steps = trace.steps
        batches = batches_of(steps, engine_of(model).spec)
        _require_room(model, batches)
        passes = [(batch, step.settings) for batch, step in zip(batches, steps, strict=True)]
        return Checking(model, passes, pause, steps)

    @property
    def progress(self) -> float:
        """The share of the work that is done, taking every window as equal."""
        left = len(self._windows) - self._depth / (self._source.spec.n_blocks + 2)
        return 1 - left / self._n_windows

    def advance(self) -> None:
        """Judge one more unit."""
        window, depth = self._windows[0], self._depth
        whole, unit = window.merged(), list(window.program.units.values())[depth]
        if depth == 0:
            self._found = self._examiner.start(window)
            self._errors = Peaks.blank((len(window.program.units), *whole.fresh(whole.ids).shape))
        with engine_of(self._model).locked():
            self._values = self._run(window, unit.unit, self._values)
            self._examiner.examine(unit.unit, self._log.take(unit.unit))
        site = next(s for s in reversed(unit.sites.values()) if s.part_of is None)
        total = whole.fresh(self._found.sites[site.name].errors.total).float()
        self._errors.values[depth] = np.where(total.isfinite(), total, np.nan)
        self._errors.sites[depth] = site.name
        if self._recorded and site is unit.last_site:
            self._match(window.batches, site.name, total)
        self._depth += 1
        if unit.unit == "head":
            self._finish(self._windows.pop(0), whole)

    def _run(self, window: Window, unit: Unit, inputs: Sequence[Tensor]) -> list[Tensor]:
        """One unit's outputs, on the CPU."""
        program, order = window.program, list(window.program.units)
        before = program.units[order[max(order.index(unit) - 1, 0)]].device.compute
        held = Held() if window.batches[1:] else None
        outputs = []
        for index, batch in enumerate(window.batches):
            self._pause()
            self._log.begin(program, batch)
            x = before.take(inputs[index]) if inputs else None
            x = self._source.run(program, [unit], batch, x, self._states, self._log, held)
            outputs.append(HOST.take(x))
        if unit in self._states and not program.units[unit].device.on_cpu:
            self._source.at(program, unit, _park, self._states[unit])
        return outputs

    def _match(self, batches: Sequence[Batch], site: str, total: Tensor) -> None:
        """Judging these values says nothing of the run unless it had the same, up to rounding.

        `total` is their error against the reference. While no op is at fault, that is how far
        rounding has carried them.
        """
        totals = total.split(total.shape[1] // len(batches), 1)
        for batch, value, drift in zip(batches, self._values, totals, strict=True):
            allowed = max(_LEAST_DRIFT, 2 * torch.finfo(value.dtype).eps) + 3 * drift
            distance = _distance(self._recorded[batch.step], site, batch.fresh(value))
            if self.check.differs is None and (distance > allowed).any():
                self.check.differs = site

    def _finish(self, window: Window, whole: Batch) -> None:
        wanted, check = self._reference.logits, self.check
        assert wanted is not None
        logits = torch.cat(self._values, 1) if self._values[1:] else self._values[0]
        kl = kl_by_token(whole.fresh(logits), whole.fresh(wanted))
        check.kls += (kl.flatten() if whole.idle is None else kl[~whole.fresh(whole.idle)]).tolist()
        by_step = (np.split(each, len(window.batches), -1) for each in self._errors)
        check.errors += map(Peaks, *by_step)
        routing = self._examiner.routing
        check.flips, check.choices = routing.flips, routing.choices
        check.notes = [flip_words(routing.flips, routing.choices)] if routing.flips else []
        formats = Formats.of(self._source, window.program, self._reference, same=True)
        check.formats += [name for name in formats if name and name not in check.formats]
        if check.formats:
            check.notes.append(f"The KL includes the cost of {listed(check.formats)}: no fault")
        if not check.faults:
            check.notes += shared_formats(self._source, self._examiner.checkpoints)
            check.notes += unused_experts(routing) + self._shared_machines
        check.checked = whole.past + whole.ids.shape[1]
        self._depth, self._values = 0, []


def _park(source: Snapshot, unit: UnitProgram, state: State) -> None:
    state.move(HOST)


def _windows(passes: Sequence[tuple[Batch, Settings]], spec: Spec) -> list[Window]:
    """The prompt has a window of its own, so that its faults are shown first."""
    groups: list[tuple[Program, list[Batch]]] = []
    for batch, settings in passes:
        if not groups or groups[-1][0].settings != settings:
            groups.append((Program(spec, settings), [batch]))
            continue
        program, batches = groups[-1]
        if len(batches) < _MOST_MERGED and batches[-1].past and follows_on(batches[-1], batch):
            batches.append(batch)
        else:
            groups.append((program, [batch]))
    return [Window(*group) for group in groups]


def _distance(step: StepRecord, site: str, value: Tensor) -> Tensor:
    """From the recorded value, as a share of each token's own. Unless kept, by its statistics."""
    if site in step.kept:
        parts = zip(step.kept[site].split(64, 1), value.split(64, 1), strict=True)
        shares = [(a.double() - b).norm(dim=-1) / b.double().norm(dim=-1) for a, b in parts]
        return torch.cat(shares, 1)
    rows = [stats.ABSMAX, stats.RMS]
    then = torch.from_numpy(step.sites[site].measurement[rows])
    now = torch.from_numpy(stats.measure(stats.Cells(value[:, None], None))[rows])
    return ((then - now).abs() / now).amax(0)


def _require_room(model: Model, batches: Sequence[Batch]) -> None:
    """Nobody asked for the check of a run on display, so it must not exhaust the machine's RAM."""
    engine = engine_of(model)
    spec, program = engine.spec, Program(engine.spec, reference_settings(engine.spec.n_blocks))
    rows, length = batches[-1].ids.shape[0], batches[-1].past + batches[-1].ids.shape[1]
    widest = max(_MOST_MERGED, *(batch.ids.shape[1] for batch in batches))
    needs: dict[str, list[int]] = defaultdict(list)  # by node
    caches: Counter[str] = Counter()
    for name, unit in program.units.items():
        values = sum(
            site_bytes(site, program, rows, length) * min(widest, length) // length
            if site.axes != "state"
            else site_bytes(site, program, rows, length, min(len(batches), _MOST_MERGED))
            for site in unit.sites.values()
        )
        weights = sum(p.numel for p in engine.store.params[name].values()) * (name != "embed")
        node = engine.program.units[name].device.node
        needs[node].append(4 * weights + 3 * values)  # the reference's values, the model's, copies
        caches[node] += 3 * state_bytes(spec, name, rows, length, torch.float32)
    for node, by_unit in needs.items():
        need = max(by_unit) + caches[node] * (len(batches) > 1)
        if need > (available := memory_on(node, "cpu").available()):
            where = f" on the Ray node {node!r}" * bool(node)
            raise OutOfMemoryError(
                f"The check would take about {format_size(need)} of RAM{where}, and "
                f"{format_size(available)} is free. Use fewer tokens, or place more of the model "
                "on the disk."
            )
