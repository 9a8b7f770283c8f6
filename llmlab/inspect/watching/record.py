"""What `watch` holds: plain data, with no reference to the module."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from llmlab.inspect.onsets.onset import Onset, Phase


class Place(NamedTuple):
    """A module, and the numbered layer that it is in."""

    path: str
    label: str  # the path, or for the top module its class
    block: int | None = None
    row: str | None = None  # in the overview; None is before or after the blocks
    is_block: bool = False
    is_norm: bool = False


class OpRecord(NamedTuple):
    place: Place
    phase: Phase
    op: str
    device: torch.device
    dtype: torch.dtype
    is_table: bool  # made of positions and constants alone, such as rotary angles
    absmax: float
    rms: float
    # [4, tokens]: absmax, then the three counts. None if the step has one token, or the output
    # has no token axis.
    by_token: npt.NDArray[np.float64] | None
    nan: int = 0
    posinf: int = 0
    neginf: int = 0


@dataclass
class Step:
    """One outermost call, with the backward pass and optimiser step that follow from it.

    A module that takes no tokens has `batch == 0` and one column.
    """

    number: int
    batch: int = 0
    tokens: int = 1
    past: int = 0  # tokens in the cache that it was given
    ops: list[OpRecord] = field(default_factory=list)

    @staticmethod
    def of(number: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Step":
        names = ("decoder_input_ids", "input_ids", "inputs_embeds")
        given = [*map(kwargs.get, names), *args[:1]]
        x = next((x for x in given if isinstance(x, Tensor)), None)
        if x is None or x.is_nested or x.ndim != (3 if x.is_floating_point() else 2):
            return Step(number)
        # transformers' cache, whose keyword differs between versions
        caches = [value for value in kwargs.values() if hasattr(value, "get_seq_length")]
        past = int(caches[0].get_seq_length()) if caches else 0
        return Step(number, len(x), max(x.shape[1], 1), past)

    def grid(self, x: Tensor) -> Tensor | None:
        """`x` as `[batch, heads or 1, tokens, width]`, if its shape shows which axis is which."""
        batch, tokens, shape = self.batch, self.tokens, x.shape
        if not batch or x.ndim < 2:
            return None
        if x.ndim == 4 and (shape[0], shape[2]) == (batch, tokens):
            return x
        if x.ndim == 4 and shape[:2] == (batch, tokens):
            return x.transpose(1, 2)
        if x.ndim == 3 and shape[1] == tokens and shape[0] % batch == 0:
            return torch.unflatten(x, 0, (batch, -1))
        if x.ndim == 2 and shape[0] == batch * tokens:
            return torch.unflatten(x, 0, (batch, 1, tokens))
        return None


@dataclass
class Scene:
    """Where one thread's ops are running now."""

    step: Step
    place: Place
    phase: Phase = "forward"
    subject: str = ""  # the forward op that is being differentiated
    parameter: str = ""  # that is being updated, or whose gradient is being accumulated
    node: int = 0  # of the autograd graph
    is_repeat: bool = False  # gradient checkpointing is computing a forward pass again
    exposed: bool = False  # code outside PyTorch may have written to a tensor


@dataclass
class Entry:
    """An onset, with what is known so far of where its values went."""

    onset: Onset
    record: int  # its op, as an index into its step's
    column: int  # in the overview, counted within its step
    node: int
    hidden: bool  # until its values are seen to matter
    is_repeat: bool  # found again in a recomputation, and so hidden for good
    merged: set[int] = field(default_factory=set)  # onsets whose values go on under its label

    def mark(self, *, absorbed: bool) -> None:
        self.onset, self.hidden = replace(self.onset, absorbed=absorbed), False


@dataclass
class Log:
    name: str
    backward: bool = False
    steps: list[Step] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    calls: int = 0  # outermost ones
    passes: Counter[Phase] = field(default_factory=Counter)  # backward ones, and optimiser steps
    skipped: int = 0  # optimiser steps that a GradScaler left out
    bad_gradients: dict[int, int] = field(default_factory=dict)  # parameters, by step
    whole: dict[str, None] = field(default_factory=dict)  # modules that count as one op
    returned_mask: bool = False
    sharded: bool = False
    unread: int = 0  # outputs that could not be measured
    weights: dict[str, int] = field(default_factory=dict)  # bytes, by device
    dtypes: list[str] = field(default_factory=list)  # of the weights

    @property
    def onsets(self) -> list[Onset]:
        return [entry.onset for entry in self.entries if not entry.hidden]

    def has_ops(self, phase: Phase) -> bool:
        return any(record.phase == phase for step in self.steps for record in step.ops)

    def last_step(self) -> Step:
        """For a backward pass or an optimiser step whose forward pass came before the watch."""
        if not self.steps:
            self.steps.append(Step(0))
        return self.steps[-1]
