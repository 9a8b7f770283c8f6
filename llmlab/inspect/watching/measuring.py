"""The statistics of one op's output."""

import math

import numpy as np
import torch
from torch import Tensor

from llmlab.inspect.watching import masks
from llmlab.inspect.watching.record import OpRecord, Scene, Step
from llmlab.inspect.watching.tensors import REALS, is_finite, real

_OVER_TOKEN = (0, 1, 3)
_SMALL = 8192
_LARGEST = 1e14  # beyond this, float32 squares would overflow


def measure(scene: Scene, op: str, out: Tensor, is_table: bool, by_tokens: bool) -> bool:
    """Record an output that is plainly finite and holds no mask. This is the hot path."""
    step, by_token, flat, size = scene.step, None, None, out.numel()
    x = out.detach() if out.requires_grad else out
    x = real(x) if x.dtype not in REALS else x if x.itemsize > 2 else x.float()
    if by_tokens and step.tokens > 1 and (grid := step.grid(x)) is not None:
        lows, highs = (b.cpu().numpy() for b in (grid.amin(_OVER_TOKEN), grid.amax(_OVER_TOKEN)))
        low, high = float(lows.min()), float(highs.max())
        by_token = np.zeros((4, step.tokens))
        by_token[0] = np.maximum(highs, -lows)
    elif size <= _SMALL and x.is_cpu:  # NumPy starts up in half the time
        flat = x.numpy().ravel()
        low, high = flat.item(flat.argmin()), flat.item(flat.argmax())
    else:
        low, high = (bound.item() for bound in x.aminmax())
    if not masks.LEVEL < low <= high < _LARGEST:
        return False
    norm = torch.linalg.vector_norm(x).item() if flat is None else math.sqrt(flat.dot(flat))
    absmax, rms = high if high >= -low else -low, norm / math.sqrt(size)
    step.ops.append(
        OpRecord(
            scene.place, scene.phase, op, out.device, out.dtype, is_table, absmax, rms, by_token
        )
    )
    return True


def measure_any(
    scene: Scene, op: str, out: Tensor, masked: Tensor | None, is_table: bool, by_tokens: bool
) -> None:
    """Record any output, without its masked cells."""
    x = real(out) if masked is None else real(out).masked_fill(masked, 0)
    kinds = () if is_finite(x) else (x.isnan(), x.isposinf(), x.isneginf())
    counts = [int(kind.sum()) for kind in kinds]
    x = (x.nan_to_num(0.0, 0.0, 0.0) if kinds else x).abs()
    absmax = float(x.max())
    size = x.numel() - sum(counts) - (0 if masked is None else int(masked.sum()))
    scaled = (x if x.itemsize > 2 else x.float()) / (absmax or 1)
    rms = absmax * float(torch.linalg.vector_norm(scaled)) / math.sqrt(size or 1)
    by_token = _by_token(scene.step, x, kinds) if by_tokens else None
    facts = scene.place, scene.phase, op, out.device, out.dtype, is_table
    scene.step.ops.append(OpRecord(*facts, absmax, rms, by_token, *counts))


def _by_token(step: Step, x: Tensor, kinds: tuple[Tensor, ...]) -> "np.ndarray | None":
    if step.tokens == 1 or (grid := step.grid(x)) is None:
        return None
    counts = [g.sum(_OVER_TOKEN) for g in map(step.grid, kinds) if g is not None]
    table = np.zeros((4, step.tokens))
    for row, values in enumerate([grid.amax(_OVER_TOKEN), *counts]):
        table[row] = values.cpu().double().numpy()
    return table
