"""Judges the outputs that are not plainly finite, and finds where non-finite values start."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from llmlab.dtypes import dtype_name
from llmlab.inspect.onsets.finding import Finding
from llmlab.inspect.watching import conversions, following, masks, ops
from llmlab.inspect.watching.calls import CannotReplay, TorchCall
from llmlab.inspect.watching.causes import explain
from llmlab.inspect.watching.compiled import CompiledCall
from llmlab.inspect.watching.following import Held
from llmlab.inspect.watching.labels import (
    COLLECTIVE,
    ONSET,
    OUTSIDE,
    WEIGHT,
    Collective,
    Labels,
    distinct,
    is_mask,
)
from llmlab.inspect.watching.ledger import Ledger, Position, locate
from llmlab.inspect.watching.lineage import Lineage
from llmlab.inspect.watching.measuring import measure_any
from llmlab.inspect.watching.record import Log, Scene
from llmlab.inspect.watching.tensors import bounds, floats, is_finite, real
from llmlab.inspect.wording import spell

Recent = deque[list[tuple[TorchCall, Tensor]]]

_UNSEEN = "code that is not made of PyTorch's ops"


class Tracker:
    """Every method expects readable tensors, and to run under `unobserved()`."""

    def __init__(self, module: nn.Module, log: Log, prefix: str) -> None:
        self.labels, self.lineage = Labels(module, prefix), Lineage(module)
        self.ledger = Ledger(log)
        # A weight's gradient has no token axis, whatever its size.
        matrices = [x.shape for x in floats(list(module.parameters())) if x.ndim == 2]
        self._weight_shapes = {*matrices, *(shape[::-1] for shape in matrices)}

    def has_tokens(self, scene: Scene, out: Tensor) -> bool:
        """Whether the shape of `out` can be trusted to show its tokens."""
        if scene.phase == "forward":
            return self.lineage.of(out).tokens is None
        return scene.phase == "backward" and out.shape not in self._weight_shapes

    def held(self, call: TorchCall) -> Held:
        found = ((id(x), self.labels.of(x)) for x in call.operands)
        return {key: labels for key, labels in found if labels is not None}

    def examine(self, scene: Scene, call: TorchCall, out: Tensor, recent: Recent) -> Tensor | None:
        """Record an op's output, add the onsets in it, and return its labels."""
        values, held = real(out), self.held(call)
        labels = self._masks(scene, call, held, values)
        bad = None if is_finite(out) else ~values.isfinite()
        if bad is not None:
            spoilt = following.inherited(call, held, values, bad, self.ledger)
            if labels is not None:  # -inf in a masked cell is harmless, whatever else led to it
                spoilt = spoilt * ~((labels > 0) & (values < 0))
                bad &= (labels == 0) | (spoilt > 0)
                spoilt = torch.where(bad, spoilt, labels)
            labels = spoilt
        self._record(scene, call.name, out, labels)
        if bad is None or labels is None or not bad.any():
            return labels

        # A weight that was only cast or scaled is not yet a fault: its bad cell may never be read.
        only_weights = scene.phase == "forward" and all(map(self.lineage.is_weight, call.operands))
        if call.name not in ops.CASTS and not (call.op.pointwise and only_weights):
            labels = self._blame_sources(scene, call.name, out, labels, call.operands)
        if (new := bad & (labels == 0)).any():
            at = self._locate_in_whole(scene, call, out, new)
            if isinstance(call, CompiledCall):
                finding = call.judge(held, at.cell)
            else:
                finding = explain(call, out, at.cell, held, self.labels.masks, chain(*recent))
            if finding is None:
                label = self.labels.mask(f"{scene.place.label} wrote")
            else:
                label = self.ledger.add(scene, call.name, out, new, at, finding)
                # T5 takes the log of every distance, 0 included, and then picks those it needs.
                self.ledger[label].hidden |= call.name == "log" and self.lineage.of(out).is_table
            labels = torch.where(new, label, labels)
        return labels

    def move(self, call: TorchCall, outputs: list[Tensor]) -> None:
        """Carry labels through an op that changes no value."""
        held = self.held(call)
        for out in outputs:
            labels = following.moved(call, held, out.device) if held else None
            if labels is not None and labels.shape != out.shape:  # shards were exchanged
                labels = (~real(out).isfinite()).int() * labels.max()
            if held or not bounds(out)[0] > masks.LEVEL:
                self.labels.put(out, labels)

    def check_conversion(self, scene: Scene, call: TorchCall, out: Tensor) -> None:
        if (loss := conversions.lost(call, out)) is not None and not scene.is_repeat:
            at = self._locate(scene, out, loss.cells)
            if is_finite(out[at.cell]):
                label = self.ledger.add(scene, call.name, out, loss.cells, at, loss.finding)
                self.lineage.note_rounded(out, label)
                self.ledger.escape(scene.step, [label] if loss.is_grave else [])

    def before_collective(self, scene: Scene, name: str, sent: list[Tensor]) -> Tensor | int:
        """The labels for what it delivers. That may not have arrived when the call returns."""
        suspect = self.labels.collective(Collective(name, scene.place))
        for x in sent:
            if (labels := self.labels.of(x)) is not None and labels.any():
                return torch.where(labels > 0, labels, suspect)
        return suspect

    def after_collective(self, received: list[Tensor], labels: Tensor | int) -> None:
        for x in received:
            if isinstance(labels, Tensor) and labels.shape == x.shape:
                self.labels.put(x, labels)
            else:
                label = labels if isinstance(labels, int) else int(labels.min())
                self.labels.put(x, x.new_full((), label, dtype=torch.int32).expand(x.shape))

    def admit(self, scene: Scene, first: list[Tensor], inputs: list[Tensor]) -> None:
        """Judge the arguments of an outermost call, of which `first` is the data."""
        for x in inputs:
            low, high = bounds(x)
            if masks.LEVEL < low <= high < torch.inf:
                continue
            values, labels = real(x), None
            if x.untyped_storage() in self.labels.by_storage or self.lineage.is_weight(x):
                labels = self.labels.of(x)
            if labels is None:
                labels = (~values.isfinite()).int() * OUTSIDE
            masked = masks.given(values, low, is_first=any(x is data for data in first))
            if masked is not None:
                fresh = masked & ((labels == 0) | (labels == OUTSIDE))
                labels = torch.where(fresh, self.labels.mask("the caller gave"), labels)
            if (bad := labels == OUTSIDE).any():
                self._record(scene, "input", x, labels)
                finding = Finding("input", "the module was given it")
                label = self.ledger.add(
                    scene, "input", x, bad, self._locate(scene, x, bad), finding
                )
                labels = torch.where(bad, label, labels)
            self.labels.put(x, labels)

    def admit_loss(self, scene: Scene, loss: Tensor) -> None:
        """A loss can be NaN while every gradient is finite, as when it takes a negative's log."""
        if self.ledger.loose(scene.step) is None and not is_finite(loss):
            labels, bad = self.labels.of(loss), ~real(loss).isfinite()
            if labels is not None and (labels == OUTSIDE).any():
                self._record(scene, "loss", loss, None)
                finding = Finding("input", "the backward pass started from it")
                at = self._locate(scene, loss, bad)
                self.ledger.escape(
                    scene.step, [self.ledger.add(scene, "loss", loss, bad, at, finding)]
                )

    def account_for(self, scene: Scene, op: str, x: Tensor) -> list[int]:
        """The labels in a tensor that is leaving a module, a backward pass or an optimiser.

        Its non-finite values get an onset here if no op has read them yet.
        """
        if is_finite(x) or (labels := self.labels.of(x)) is None:
            return []
        if labels.max() >= OUTSIDE:
            self._record(scene, op, x, labels)
            labels = self._blame_sources(replace(scene, exposed=True), op, x, labels, [])
            if not self.lineage.is_weight(x):
                self.labels.put(x, labels)
        return distinct(labels * ~real(x).isfinite())

    def _record(self, scene: Scene, op: str, out: Tensor, labels: Tensor | None) -> None:
        masked = None if labels is None else is_mask(labels)
        is_table = self.lineage.of(out).is_table
        measure_any(scene, op, out, masked, is_table, self.has_tokens(scene, out))

    def _locate(self, scene: Scene, out: Tensor, cells: Tensor) -> Position:
        return locate(scene.step, cells, self.lineage.tokens(out), self.has_tokens(scene, out))

    def _locate_in_whole(
        self, scene: Scene, call: TorchCall, out: Tensor, cells: Tensor
    ) -> Position:
        """An op that writes to part of a tensor, as `x[0, 5] *= 2` does, is placed in the whole."""
        at, base = self._locate(scene, out, cells), out._base
        one = torch.zeros_like(cells)
        one[at.cell] = True
        if call.written is not None and call.written[0].shape != out.shape:
            base, index = call.written
            whole = torch.zeros_like(base, dtype=torch.bool)
            whole[index] = one
        elif call.op.in_place and base is not None and base.numel() > out.numel():
            if base.dtype != out.dtype or base.storage_offset() or not base.is_contiguous():
                return at
            whole = torch.zeros_like(base, dtype=torch.bool)
            whole.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(one)
        else:
            return at
        return self._locate(scene, base, whole)._replace(cell=at.cell)

    def _masks(self, scene: Scene, call: TorchCall, held: Held, values: Tensor) -> Tensor | None:
        """The labels of the masks in an op's output."""
        labels, here = following.masked(call, held, values), f"{call.name} in {scene.place.label}"
        if labels is not None and values.isinf().any():
            masking = [x for x in call.operands if id(x) in held]
            if all(map(is_finite, masking)):  # a finite mask has overflowed
                low, dtype = min(bounds(x)[0] for x in masking), dtype_name(values.dtype)
                by = "the cast " if call.name in ops.CASTS else ""
                origin = f"{by}{here} made of a mask of {spell(low)}, which overflowed {dtype}"
                labels = torch.where(
                    (labels > 0) & values.isinf(), self.labels.mask(origin), labels
                )
        if (made := masks.made(call, values)) is not None:
            if any(its.max() >= ONSET for its in held.values()):
                with suppress(CannotReplay):  # a -inf that was there before is not the fill's
                    made &= call.replay(following.without_faults(held)).to(made.device) == values
            label = self.labels.mask(f"{here} wrote")
            labels = made.int() * label if labels is None else torch.where(made, label, labels)
        return labels

    def _blame_sources(
        self, scene: Scene, op: str, out: Tensor, labels: Tensor, operands: list[Tensor]
    ) -> Tensor:
        """Add an onset for the non-finite values that have none yet, such as a weight's."""
        for label in distinct(labels.clamp(max=WEIGHT)):
            if label < ONSET or (label < OUTSIDE and not self._resurfaces(scene, label)):
                continue
            # Unwatched code, such as the loss or gradient clipping, has passed the step's fault on.
            onset = None if scene.phase == "forward" else self.ledger.loose(scene.step)
            if onset is None and label == WEIGHT:
                return self._blame_weights(scene, op, out, labels)
            cells = labels.clamp(max=WEIGHT) == label
            if onset is None:
                where, name, finding = self._source(scene, op, label)
                at = self._locate(scene, out, cells)
                onset = self.ledger.add(where, name, out, cells, at, finding)
            labels = torch.where(cells, onset, labels)
            for x in (
                operands if OUTSIDE <= label < WEIGHT else ()
            ):  # so that its next reader inherits it
                if (its := self.labels.of(x)) is not None and (its == label).any():
                    self.labels.put(x, torch.where(its == label, onset, its))
        return labels

    def _resurfaces(self, scene: Scene, label: int) -> bool:
        """Whether a backward pass has read a value that the forward pass had absorbed."""
        entry = self.ledger[label]
        if scene.phase != "backward":
            return False
        if entry.onset.phase == "backward" and entry.node != scene.node:
            entry.hidden = False
        return entry.onset.phase == "forward" and entry.onset.absorbed

    def _source(self, scene: Scene, op: str, label: int) -> tuple[Scene, str, Finding]:
        if label < OUTSIDE:
            onset = self.ledger[label].onset
            words = f"it read the {onset.kind.replace('nan', 'NaN')} that {onset.op} made in the "
            words += "forward pass, where it was absorbed"
            return scene, op, Finding(onset.cause, words, onset.value)
        if label >= COLLECTIVE:
            name, place = self.labels.collectives[label - COLLECTIVE]
            words = (
                f"{name} delivered it, though this rank sent a finite value. The cause is unknown: "
                "another rank's value, an overflow of the sum, or the transfer"
            )
            return replace(scene, place=place), name, Finding("unknown", words)
        if scene.exposed:
            words = (
                f"no op that was watched made it. The cause is unknown: it comes from {_UNSEEN}, "
                "or from memory that was never written"
            )
            return scene, op, Finding("unknown", words)
        words = f"an input already held such a value, from outside the watch or from {_UNSEEN}"
        return scene, op, Finding("input", words)

    def _blame_weights(self, scene: Scene, op: str, out: Tensor, labels: Tensor) -> Tensor:
        while (cells := labels >= WEIGHT).any():
            at = self._locate(scene, out, cells)
            weight = self.labels.weight(label := int(labels[at.cell]))
            first = weight.first_label
            cells = (labels >= first) & (labels <= first + len(weight.cells))
            onset = self.ledger.add(
                scene, op, out, cells, at, Finding("weights", weight.words(label))
            )
            labels = torch.where(cells, onset, labels)
        return labels
