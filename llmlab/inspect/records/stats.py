"""Per-token statistics of one site's value. Masked cells and idle tokens do not count."""

from dataclasses import dataclass
from itertools import repeat

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from llmlab.kernels import masks
from llmlab.kernels.numba import instructions, machine
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import CHUNK, Batch, Call

# A measurement is one array, [6, batch, tokens], with these rows. FINITE counts cells.
Measurement = npt.NDArray[np.float32]
ABSMAX, RMS, FINITE, NAN, POSINF, NEGINF = range(6)


@dataclass(frozen=True)
class TokenStats:
    """Each field is `[batch, tokens]`. `absmax` and `rms` cover the finite values.

    Padding, and a row's tokens after its end, are zero. At a step where the site did not exist,
    because the settings changed, `absmax` and `rms` are NaN. So they are for a recurrent state at
    every token of the prompt but the last, since a pass gives only the state that it ends with.
    """

    absmax: Tensor
    rms: Tensor
    nan: Tensor
    posinf: Tensor
    neginf: Tensor

    @property
    def inf(self) -> Tensor:
        return self.posinf + self.neginf


@dataclass(frozen=True)
class Cells:
    """A value as `[batch, heads or 1, tokens, width]`, with zeros where it does not count."""

    values: Tensor
    counted: Tensor | None  # broadcasts to `values`; None is everywhere


def idle_at(site: Site, batch: Batch) -> Tensor | None:
    """The places on a site's token axis that do not count. A state's one is the last token."""
    return batch.idle[:, -1:] if batch.idle is not None and site.axes == "state" else batch.idle


def at_last_token(measurement: Measurement, n_tokens: int) -> Measurement:
    """A state's measurement, after tokens that have no cells."""
    whole = np.zeros((*measurement.shape[:-1], n_tokens), np.float32)
    whole[..., -1:] = measurement[..., -1:]
    return whole


def cells_of(value: Tensor, call: Call, batch: Batch) -> Cells:
    values = value.detach() if value.ndim == 4 else value.detach()[:, None]
    idle = idle_at(call.site, batch)
    idle = None if idle is None else idle.to(value.device, non_blocking=True)
    counted = None if idle is None else ~idle[:, None, :, None]
    if call.site.axes == "scores":
        distance = masks.distances(value.shape[2], value.shape[3], value.device)
        seen = masks.visible(distance, call.options["padding"], call.options["window"])
        # Past the mask, NaN or +inf in a masked cell is no longer harmless, nor -inf in a pattern.
        is_pattern = call.site.holds == "pattern"
        if call.site.holds != "qk" and not _is_below_inf(values, both_ways=is_pattern):
            row_is_finite = (values.isfinite() | ~seen).all(-1, keepdim=True)
            harmless = values.isfinite() if is_pattern else values < torch.inf
            seen = seen | (row_is_finite & ~harmless)
        counted = seen if counted is None else seen & counted
    return Cells(values if counted is None else values.masked_fill(~counted, 0), counted)


def _is_below_inf(values: Tensor, *, both_ways: bool) -> bool:
    """False for NaN too. With `both_ways`, the values must also be above -inf."""
    largest = torch.stack(values.aminmax()).abs().max() if both_ways else values.max()
    return bool(largest < torch.inf)


def measure_natively(value: Tensor, idle: Tensor | None) -> Measurement:
    """In a single pass, with the `numba` backend's code. For sites without a mask."""
    values = value if value.ndim == 4 else value[:, None]
    out = values.new_empty((6, values.shape[0], values.shape[2]), dtype=torch.float32)
    measurement = machine.run(instructions.measure(values, out), value.dtype).numpy()
    if idle is not None:
        measurement[:, idle.numpy()] = 0
    return measurement


def measure(cells: Cells) -> Measurement:
    """It takes a few tokens at a time, so that the float32 temporaries stay small."""
    values, counted = cells.values, cells.counted
    step = max(1, CHUNK * values.shape[2] // values.numel())
    if step >= values.shape[2]:
        return _measure(cells).cpu().numpy()
    counts = repeat(None) if counted is None else counted.split(step, 2)
    parts = map(Cells, values.split(step, 2), counts)
    return torch.cat([_measure(part) for part in parts], -1).cpu().numpy()


def _measure(cells: Cells) -> Tensor:
    x, over = cells.values.float(), (1, 3)
    out = torch.zeros((6, x.shape[0], x.shape[2]), dtype=torch.float32, device=x.device)
    if cells.counted is None:
        out[FINITE] = x.shape[1] * x.shape[3]
    else:
        out[FINITE] = cells.counted.expand_as(x).sum(over)
    absmax = x.abs().amax(over, keepdim=True)
    if not absmax.max() < torch.inf:
        out[NAN:] = torch.stack([bad.sum(over) for bad in (x.isnan(), x.isposinf(), x.isneginf())])
        out[FINITE] -= out[NAN:].sum(0)
        x = x.nan_to_num(0.0, 0.0, 0.0)
        absmax = x.abs().amax(over, keepdim=True)
    # Scaled to at most 1 first, so that the squares cannot overflow.
    scale = absmax.clamp(min=torch.finfo(torch.float32).tiny)
    mean_square = (x / scale).square_().sum(over) / out[FINITE].clamp(min=1)
    out[ABSMAX], out[RMS] = absmax[:, 0, :, 0], scale[:, 0, :, 0] * mean_square.sqrt()
    return out


def is_finite(measurement: Measurement) -> bool:
    return not np.count_nonzero(measurement[NAN:])


def summarise(measurements: Measurement) -> npt.NDArray[np.float64]:
    """Of `[sites, 6, batch, tokens]`, each site's `absmax`, `rms`, NaN count and infinity count."""
    m = measurements.reshape(len(measurements), 6, -1).astype(np.float64)
    squares, cells = (m[:, RMS] ** 2 * m[:, FINITE]).sum(1), m[:, FINITE].sum(1)
    rms = np.sqrt(squares / np.maximum(cells, 1))
    return np.stack([m[:, ABSMAX].max(1), rms, m[:, NAN].sum(1), m[:, POSINF:].sum((1, 2))])


def token_stats(measurement: Measurement) -> TokenStats:
    m = torch.from_numpy(measurement)
    return TokenStats(m[ABSMAX], m[RMS], m[NAN].long(), m[POSINF].long(), m[NEGINF].long())
