"""Distances between two tensors, one token at a time and without the padding."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CELLS = 2**22  # taken to float64 at a time
_HUGE = 1e100  # stands for infinity, and can still be squared
_MASKED = -9_000  # additive masks use anything from -10,000 to -inf


class Tokens(NamedTuple):
    """The inputs' `[batch, tokens]`, with true at the tokens that are not padding."""

    kept: Tensor

    @staticmethod
    def of(arguments: Mapping[Any, Any], prefix: str = "") -> "Tokens | None":
        """From the arguments of the outermost call. `prefix` picks a decoder's."""

        def given(*names: Any) -> Tensor | None:
            found = (arguments.get(f"{prefix}{n}" if prefix else n) for n in names)
            return next((x for x in found if isinstance(x, Tensor) and x.ndim > 1), None)

        x = given("input_ids", "inputs_embeds", *arguments)
        mask, inverse = given("attention_mask"), given("src_key_padding_mask")
        if mask is None and inverse is not None:
            mask = inverse == 0
        if mask is not None and mask.ndim == 2:
            fits = x is not None and len(x) == len(mask) and x.shape[1] <= mask.shape[1]
            cached = fits and given("input_ids", "inputs_embeds") is not None
            mask = mask[:, -x.shape[1] :] if cached and x is not None else mask
            additive = mask.is_floating_point() and bool((mask < 0).any())
            return Tokens((mask == 0 if additive else mask != 0).cpu())
        if x is not None and x.ndim == (3 if x.is_floating_point() else 2):
            return Tokens(torch.ones(x.shape[:2], dtype=torch.bool, device="cpu"))
        return None

    def rows(self, x: Tensor) -> Tensor | None:
        """`x` as `[batch × tokens, width]`, if its shape shows which axis is which."""
        (batch, tokens), shape = self.kept.shape, x.shape
        if x.ndim == 4 and (shape[0], shape[2]) == (batch, tokens):  # heads come first
            x = x.transpose(1, 2) if shape[1] != tokens or shape[3] == tokens else x
        elif shape[:2] == (batch, tokens) and (x.ndim > 2 or not x.is_floating_point()):
            pass
        elif x.ndim == 3 and shape[:2] == (tokens, batch):
            x = x.transpose(0, 1)
        elif x.ndim == 3 and (shape[0], shape[2]) == (batch, tokens):
            x = x.transpose(1, 2)
        elif x.ndim != 2 or shape[0] != batch * tokens:
            return None
        return x.reshape(batch * tokens, -1)


class Layout(NamedTuple):
    """How the tensors of one call are cut into rows: by token, or else along their first axis."""

    tokens: Tokens | None

    def rows(self, x: Tensor) -> Tensor:
        """`[rows, width]`, without padding."""
        if self.tokens is not None and (rows := self.tokens.rows(x)) is not None:
            kept = self.tokens.kept.flatten()
            return rows if kept.all() else rows[kept]
        if x.ndim == 3 and len(x) == 1:  # such as a table of positions that the batch shares
            return x[0]
        return x.reshape(len(x) if x.ndim > 1 else 1, -1)

    def place(self, x: Tensor, row: int) -> tuple[int, int] | None:
        """The row of the batch and the token, for one of `rows(x)`."""
        if self.tokens is None or self.tokens.rows(x) is None:
            return None
        batch_row, token = self.tokens.kept.nonzero()[row].tolist()
        return batch_row, token


class Gap(NamedTuple):
    """Each is `[2, rows]`: every row's 2-norm, and its largest magnitude."""

    error: Tensor  # infinite where only the first tensor is not finite
    size: Tensor  # of the second tensor


def gap(got: Tensor, wanted: Tensor, *, finite_only: bool = False) -> Gap:
    """Between two `[rows, width]` tensors. Cells where `wanted` is NaN or +inf are left out.

    Integers are labels, such as experts' numbers, so they only differ or agree.
    """
    errors, sizes, n_rows = [], [], max(1, _CELLS // got.shape[1])
    for a, b in zip(got.split(n_rows), wanted.split(n_rows), strict=True):
        if is_discrete(b):
            error, size = (a != b).double(), torch.ones_like(b, dtype=torch.float64)
        else:
            wide = torch.complex128 if b.is_complex() else torch.float64
            size = b.to(wide)
            if b.is_floating_point():  # -inf is a mask, and a cell that should have one is wrong
                size = size.clamp(min=-_HUGE)
            error, size = (a.to(wide) - size).abs(), size.abs()
            if not size.max() < -_MASKED or not error.max() < torch.inf:
                left_out = ~size.isfinite() | both_masked(a, b)
                left_out = left_out | ~a.isfinite() if finite_only else left_out
                error = error.nan_to_num(torch.inf, torch.inf).masked_fill(left_out, 0)
                size = size.masked_fill(left_out, 0)
        errors.append(torch.stack([error.norm(dim=1), error.amax(1)]))
        sizes.append(torch.stack([size.norm(dim=1), size.amax(1)]))
    return Gap(torch.cat(errors, 1), torch.cat(sizes, 1))


def both_masked(a: Tensor, b: Tensor) -> Tensor:
    """The cells that both tensors mask, though perhaps with different values."""

    def masked(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return torch.zeros_like(x, dtype=torch.bool)
        low = x < _MASKED
        is_mask = (low | (x == 0)).all() and (x == 0).any()
        return low if is_mask else x < torch.finfo(x.dtype).min / 2

    return masked(a) & masked(b)


def is_discrete(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def is_spoilt(x: Tensor) -> bool:
    """Whether it holds NaN or +inf. -inf may be a mask."""
    wide = x.float() if x.itemsize == 1 else x
    return x.is_floating_point() and bool(x.numel()) and not wide.max() < torch.inf


def share(error: Tensor, size: Tensor) -> Tensor:
    """`error / size`, where no error is 0 even of nothing."""
    return torch.where(error == 0, 0, error / size)
