"""A unit's statistics in few of PyTorch's ops, for accelerators that have no Triton.

Sites of one shape are stacked and reduced together, and NumPy does the last arithmetic once the
results have been read. As in the Triton kernel, values that are not finite are noticed but not
told apart.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from llmlab.dtypes import at_least_float32
from llmlab.inspect.records import stats
from llmlab.kernels import masks
from llmlab.models.program.events import CHUNK, Call

_CELLS = (2, 4)  # of a token, in a stack [sites, batch, heads, tokens, width]
_TINY = torch.finfo(torch.float32).tiny


class Stacked:
    """`tensors` are the queued results. `measurements` takes them, in order, once they are read."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.tensors: list[Tensor] = []
        self._shape = len(calls), 6, len(calls[0].output), calls[0].output.shape[-2]
        self._pieces: list[tuple[list[int], slice, int, int | None]] = []
        self._masked = np.array([call.site.holds != "qk" for call in calls])
        groups: dict[object, list[int]] = {}
        for index, call in enumerate(calls):
            key = call.output.shape, call.output.dtype, call.site.axes
            groups.setdefault(key, []).append(index)
        for members in groups.values():
            self._queue(members, [calls[index] for index in members])

    def _queue(self, members: list[int], calls: list[Call]) -> None:
        values = [x if x.ndim == 4 else x[:, None] for x in (c.output.detach() for c in calls)]
        first, options, seen = values[0], calls[0].options, None
        _, heads, n_tokens, width = first.shape
        if calls[0].site.axes == "scores":
            distance = masks.distances(n_tokens, width, first.device)
            seen = masks.visible(distance, options["padding"], options["window"])
        step = max(1, CHUNK * n_tokens // (len(values) * first.numel()))  # for small temporaries
        for tokens in (slice(start, start + step) for start in range(0, n_tokens, step)):
            x = torch.stack([value[:, :, tokens] for value in values])
            results = []
            if seen is not None:
                results = [x.amax(_CELLS), seen[:, :, tokens].sum((1, 3), dtype=torch.float32)]
                x = torch.where(seen[:, :, tokens], x, 0)
            absmax = vector_norm(x, torch.inf, _CELLS, True, dtype=at_least_float32(x.dtype))
            # Scaled to at most 1 first, so that the squares cannot overflow. That also widens x.
            norm = vector_norm(x / absmax.clamp(min=_TINY), 2, _CELLS)
            self.tensors += [each.float() for each in (absmax[:, :, 0, :, 0], norm, *results)]
            self._pieces.append((members, tokens, heads, width if seen is None else None))

    def measurements(self, arrays: Iterator[stats.Measurement]) -> stats.Measurement:
        out = np.zeros(self._shape, np.float32)
        for members, tokens, heads, width in self._pieces:
            absmax, norm = next(arrays), next(arrays)
            bad = ~(np.isfinite(absmax) & np.isfinite(norm))
            if width is None:  # past the mask, NaN or +inf in a masked cell is no longer harmless
                bad |= ~(next(arrays) < np.inf) & self._masked[members, None, None]
            count = heads * (next(arrays) if width is None else np.float32(width))
            with np.errstate(invalid="ignore"):
                rms = np.maximum(absmax, _TINY) * (norm / np.sqrt(count))
            rows = np.stack(np.broadcast_arrays(absmax, rms, count, bad), 1)
            out[members, : stats.NAN + 1, :, tokens] = rows
        return out
