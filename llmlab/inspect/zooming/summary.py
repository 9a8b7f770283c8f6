"""One site's values over a whole run, reduced as they pass by. No outlier and no NaN is lost."""

from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import CHUNK

Cells = npt.NDArray[np.float32]
_MOST_TOKENS, _MOST_CHANNELS = 128, 256
_BIAS = 127  # of a float32's exponent


class SiteSummary:
    """A cell stands for `strides` tokens and columns, and has the value of largest magnitude.

    Columns are channels, head after head. For attention's inner sites they are keys, and each head
    has a plane of its own.
    """

    def __init__(self, site: Site, n_tokens: int) -> None:
        self.site, self.by_key = site, site.axes == "scores"
        self.shape = n_tokens, n_tokens if self.by_key else site.heads * site.width
        most = _MOST_TOKENS, _MOST_TOKENS if self.by_key else _MOST_CHANNELS
        self.strides = -(-self.shape[0] // most[0]), -(-self.shape[1] // most[1])
        pooled = [-(-n // stride) for n, stride in zip(self.shape, self.strides, strict=True)]
        self._high = np.zeros((site.heads if self.by_key else 1, *pooled), np.float32)
        self._low = np.zeros_like(self._high)
        self._exponents = np.zeros(256, np.int64)

    def add(self, values: Tensor, counted: Tensor | None, first_token: int) -> None:
        """`values` is `[heads or 1, tokens, width]`, and zero where it is not `counted`."""
        step = max(1, CHUNK * values.shape[1] // values.numel())
        for start in range(0, values.shape[1], step):
            x = values[:, start : start + step].to("cpu", torch.float32).contiguous()
            exponents = x.view(torch.int32) >> 23 & 0xFF
            if counted is not None:
                exponents = exponents[counted.expand_as(values)[:, start : start + step].cpu()]
            self._exponents += torch.bincount(exponents.flatten(), minlength=256).numpy()
            planes = (x if self.by_key else x.transpose(0, 1).flatten(1)[None]).numpy()
            edges = np.arange(0, planes.shape[2], self.strides[1])
            rows = (first_token + start + np.arange(x.shape[1])) // self.strides[0]
            firsts = np.flatnonzero(np.diff(rows, prepend=-1))
            at = np.s_[:, rows[0] : rows[-1] + 1, : len(edges)]
            for keep, kept in ((np.maximum, self._high), (np.minimum, self._low)):  # NaN wins
                kept[at] = keep(kept[at], keep.reduceat(keep.reduceat(planes, edges, 2), firsts, 1))

    @cached_property
    def cells(self) -> Cells:
        """`[planes, tokens, columns]`. Read it only after the last `add`."""
        return np.where(-self._low > self._high, self._low, self._high)

    @property
    def zeros(self) -> int:
        """With the values too small for a normal float32."""
        return int(self._exponents[0])

    def histogram(self) -> tuple[int, npt.NDArray[np.int64]]:
        """`e`, and how many magnitudes lie in `[2**e, 2**(e+1))` and in each octave after it."""
        octaves = self._exponents[1:-1]
        filled = np.flatnonzero(octaves)
        if not filled.size:
            return 0, octaves[:0]
        return int(filled[0]) + 1 - _BIAS, octaves[filled[0] : filled[-1] + 1]


def kinds_of(cells: Cells) -> npt.NDArray[np.int8]:
    """As in `worst.KINDS`."""
    kinds: Any = np.select([np.isnan(cells), cells == np.inf, cells == -np.inf], [1, 2, 3])
    return np.asarray(kinds, np.int8)


def signed_scale(cells: Cells) -> tuple[float, float]:
    """For an arcsinh scale: the magnitude up to which it is linear, and the largest."""
    magnitudes = np.abs(cells[np.isfinite(cells) & (cells != 0)]).astype(np.float64)
    return (float(np.median(magnitudes)), float(magnitudes.max())) if magnitudes.size else (1, 1)
