"""Measures each op's output, and finds where non-finite values start."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from llmlab.dtypes import dtype_name
from llmlab.inspect.onsets.causes import Finding
from llmlab.inspect.onsets.onset import Onset, first_cell, kind_of
from llmlab.inspect.watching import ops
from llmlab.inspect.watching.causes import TorchCall, explain
from llmlab.inspect.watching.marks import MASK_LEVEL, Mark, Marks
from llmlab.inspect.watching.record import Log, OpRecord, Place, Step
from llmlab.inspect.wording import spell

_OVER_TOKEN = (0, 1, 3)
_SMALL = 8192


class Tracker:
    def __init__(self, module: nn.Module, log: Log) -> None:
        self.marks, self._module, self._log = Marks(), module, log

    def measure(self, step: Step, place: Place, op: str, out: Tensor) -> bool:
        """Record an output that is plainly finite and holds no mask. This is the hot path."""
        by_token, flat, size = None, None, out.numel()
        wide = out if out.itemsize > 2 else out.float()
        if step.tokens > 1 and (grid := step.grid(wide)) is not None:
            lows, highs = (
                x.cpu().numpy() for x in (grid.amin(_OVER_TOKEN), grid.amax(_OVER_TOKEN))
            )
            low, high = float(lows.min()), float(highs.max())
            by_token = np.zeros((4, step.tokens))
            by_token[0] = np.maximum(highs, -lows)
        elif size <= _SMALL and out.is_cpu:  # NumPy starts up in half the time
            flat = wide.numpy().ravel()
            low, high = flat.item(flat.argmin()), flat.item(flat.argmax())
        else:
            low, high = (x.item() for x in wide.aminmax())
        if not MASK_LEVEL < low <= high < 1e14:  # beyond that, float32 squares would overflow
            return False
        norm = torch.linalg.vector_norm(wide).item() if flat is None else math.sqrt(flat.dot(flat))
        absmax, rms = high if high >= -low else -low, norm / math.sqrt(size)
        step.ops.append(OpRecord(place, op, out.device, out.dtype, absmax, rms, 0, 0, 0, by_token))
        return True

    def examine(self, step: Step, place: Place, call: TorchCall, out: Tensor, which: int) -> None:
        """Record any other output, without its mask cells, and judge what is not finite."""
        operands = ops.floats(call.arguments)
        inherited = self.marks.merged(operands)
        masked = self.marks.masked(call.name, call.arguments, out)
        bad = ~out.isfinite() & ~masked
        sources = [x for x in operands if not ops.is_finite(x)] if bad.any() else []
        onsets = self.marks.merged(sources).onsets
        masks_only = bool(sources) and not onsets and all(map(self._is_mask, sources))
        if masks_only and call.name in ops.PASS_MASKS:
            masked |= out.isneginf()
            bad &= ~masked

        self._record(step, place, call.name, out, masked)
        if bad.any() and not onsets:
            index = _first_index(step, bad)
            if sources and not masks_only:
                finding = self._blame_source([x for x in sources if not self._is_mask(x)])
            else:
                finding = explain(call, out, which, index)
                if masks_only and finding.cause == "undefined" and inherited.origin:
                    words = f"it was given the -inf that {inherited.origin} wrote"
                    finding = Finding("undefined", f"{finding.words}; {words}")
            onsets = self._add(step, place, call.name, out, bad, index, finding)
        negative = masked & (out < 0)
        floor = float(out[negative].max()) if negative.any() else None
        origin = inherited.origin or f"{call.name} in {place.label}"
        self.marks.add(out, Mark(onsets, floor, "" if floor is None else origin))

    def admit(self, step: Step, place: Place, inputs: list[Tensor]) -> None:
        """Judge the arguments of an outermost call. After the first, -inf is taken for a mask."""
        for number, x in enumerate(inputs):
            if self.marks.get(x).onsets or ops.is_finite(x):
                continue
            bad = ~(x < torch.inf) if number else ~x.isfinite()
            if not bad.any() or self.marks.floor(x) == -math.inf:
                self.marks.add(x, Mark(floor=-math.inf, origin="the caller"))
                continue
            self._record(step, place, "input", x, x.isneginf() & ~bad)
            finding = Finding("input", "the module was given it")
            onsets = self._add(step, place, "input", x, bad, _first_index(step, bad), finding)
            self.marks.add(x, Mark(onsets))

    def knows(self, x: Tensor) -> bool:
        """Whether the non-finite values in `x` have been accounted for."""
        return bool(self.marks.get(x).onsets) or self._is_mask(x)

    def passed_on(self, outputs: list[Tensor]) -> None:
        """These left a block or the module, so the onsets behind them were not absorbed."""
        onsets = self._log.onsets
        for x in outputs:
            waiting = [index for index in self.marks.get(x).onsets if onsets[index].absorbed]
            if waiting and not ops.is_finite(x):
                self.escaped(waiting)

    def escaped(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._log.onsets[index] = replace(self._log.onsets[index], absorbed=False)

    def _record(self, step: Step, place: Place, op: str, out: Tensor, masked: Tensor) -> None:
        x = out.masked_fill(masked, 0).cpu().double()
        kinds = () if ops.is_finite(x) else (x.isnan(), x.isposinf(), x.isneginf())
        nan, posinf, neginf = [int(kind.sum()) for kind in kinds] or (0, 0, 0)
        x = x.nan_to_num_(0.0, 0.0, 0.0).abs_()
        absmax, count = float(x.max()), x.numel() - int(masked.sum()) - nan - posinf - neginf
        rms = absmax * math.sqrt(float((x / absmax).square_().sum()) / count) if absmax else 0.0
        by_token = None
        if step.tokens > 1 and (grid := step.grid(x)) is not None:
            counts = [g.sum(_OVER_TOKEN) for g in map(step.grid, kinds) if g is not None]
            by_token = np.zeros((4, step.tokens))
            by_token[: 1 + len(counts)] = torch.stack([grid.amax(_OVER_TOKEN), *counts]).numpy()
        step.ops.append(
            OpRecord(place, op, out.device, out.dtype, absmax, rms, nan, posinf, neginf, by_token)
        )

    def _is_mask(self, x: Tensor) -> bool:
        if not x.max() < torch.inf:
            return False
        storage = x.untyped_storage()
        is_buffer = any(b.untyped_storage() is storage for b in self._module.buffers())
        return is_buffer or self.marks.floor(x) is not None

    def _blame_source(self, sources: list[Tensor]) -> Finding:
        """An input was not finite, and no op that was watched had made it so."""
        storages = [x.untyped_storage() for x in sources]
        for name, weight in (*self._module.named_parameters(), *self._module.named_buffers()):
            if any(weight.untyped_storage() is storage for storage in storages):
                bad = ~weight.isfinite()
                if bad.any():
                    index = _first_index(Step(), bad)
                    value = spell(float(weight.detach()[index]))
                    return Finding("weights", f"the weight {name}{list(index)} is {value}")
        return Finding(
            "input",
            "an input already held such a value, which came from before the watch or from code "
            "that is not made of PyTorch's ops",
        )

    def _add(
        self,
        step: Step,
        place: Place,
        op: str,
        out: Tensor,
        bad: Tensor,
        index: tuple[int, ...],
        finding: Finding,
    ) -> frozenset[int]:
        log, value, grid = self._log, float(out[index]), step.grid(bad)
        number = next(i for i in reversed(range(len(log.steps))) if log.steps[i] is step)
        head = channel = None
        if grid is None:  # the logits may be those of the last token alone
            row, token = (index[0] if len(index) > 1 else 0), step.tokens - 1
            where, channel = f"index {list(index)}", (index[-1] if index else None)
        else:
            row, heads, token, column = first_cell(grid)
            head, channel = (heads, None) if grid.shape[1] > 1 else (None, column)
            where = (f"row {row}, " if step.batch > 1 else "") + f"token {step.past + token}, "
            where += f"channel {channel}" if head is None else f"head {head}"
        log.cells.append((len(step.ops) - 1, token))
        log.onsets.append(
            Onset(
                step=number,
                block=place.block,
                site=place.path,
                op=op,
                backend=None,
                device=str(out.device),
                dtype=dtype_name(out.dtype),
                kind=kind_of(value),
                row=row,
                token=step.past + token,
                head=head,
                channel=channel,
                count=int(bad.sum()),
                absorbed=True,  # until it is seen to leave its block
                cause=finding.cause,
                value=finding.value,
                _sentence=(
                    f"{spell(value)} at {place.label}, step {number}, {where}, {op} on "
                    f"{out.device}: {finding.words}"
                ),
            )
        )
        return frozenset({len(log.onsets) - 1})


def _first_index(step: Step, bad: Tensor) -> tuple[int, ...]:
    """At the earliest token, where there are tokens."""
    grid = step.grid(bad)
    if grid is not None:
        only = torch.zeros_like(bad)
        view = step.grid(only)
        assert view is not None
        view[first_cell(grid)] = True
        bad = only
    flat = bad.flatten().byte().argmax()
    return tuple(map(int, torch.unravel_index(flat.cpu(), bad.shape))) if bad.ndim else ()
