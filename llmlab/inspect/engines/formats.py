"""The error that a format of weights must make, told apart from damage."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from llmlab.errors import LlmlabError, unknown

_CHUNK = 2**20  # values that are compared at once, which bounds the temporaries
_BLOCK = 32
_USUAL_PEAK = 2.4  # the largest of 32 normal values, in standard deviations
_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ALIASES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class _Slack(NamedTuple):
    """The most that is healthy, in multiples of the error to expect."""

    tensor: float
    row: float
    scale: float  # the part that is in proportion to the weight


_NEAREST = _Slack(1.5, 2, 0.1)  # each value takes the nearest code
# A quantiser with an importance matrix gives up accuracy in the columns that matter little. On
# SmolLM2 and Pythia that came to 1.8, 4.4 and 0.5 at 5 or 6 bits, and to less at fewer.
_TUNED_FINE, _TUNED, _TUNED_COARSE = _Slack(3, 8, 0.8), _Slack(2.2, 5, 0.6), _Slack(1.7, 3, 0.5)


class _Format(NamedTuple):
    error: float  # for normally distributed weights, as a share of their rms
    floor: float = 0.0  # an absolute error, from a scale too small for its own type
    slack: _Slack = _NEAREST
    shared: float = 0.0  # rows share scales, so a small row errs like this share of a usual one


def _gguf(error: float, largest_code: int, slack: _Slack = _NEAREST) -> _Format:
    """A weight is a code times a float16 scale, whose finest step is 2^-24."""
    return _Format(error, largest_code * 2.0**-25, slack)


_FORMATS = {
    "float32": _Format(2.5e-8),
    "float16": _Format(2.1e-4),
    "bfloat16": _Format(1.7e-3),
    "F8_E4M3": _Format(0.027, 2.0**-10),
    "Q8_0": _gguf(0.0054, 127),
    "Q8_1": _gguf(0.0054, 127),
    "Q8_K": _Format(0.007),
    "Q6_K": _gguf(0.018, 4096, _TUNED_FINE),
    "Q5_K": _gguf(0.036, 1953, _TUNED_FINE),
    "Q5_1": _gguf(0.038, 31, _TUNED_FINE),
    "Q5_0": _gguf(0.043, 16, _TUNED_FINE),
    "Q4_K": _gguf(0.071, 945, _TUNED),
    "IQ4_NL": _gguf(0.076, 127, _TUNED),
    "IQ4_XS": _gguf(0.077, 4064, _TUNED),
    "Q4_1": _gguf(0.078, 15, _TUNED),
    "Q4_0": _gguf(0.086, 8, _TUNED),
    "NVFP4": _Format(0.096, 6 * 2.0**-10),
    "MXFP4": _Format(0.118),
    "Q3_K": _gguf(0.15, 128, _TUNED_COARSE),
    "IQ3_S": _gguf(0.17, 465, _TUNED_COARSE),
    "IQ3_XXS": _gguf(0.21, 480, _TUNED_COARSE),
    "IQ2_S": _gguf(0.26, 167, _TUNED_COARSE),
    "Q2_K": _gguf(0.3, 45, _TUNED_COARSE),
    "IQ2_XS": _gguf(0.3, 167, _TUNED_COARSE),
    "IQ2_XXS": _gguf(0.35, 167, _TUNED_COARSE),
    "IQ1_M": _gguf(0.45, 17, _TUNED_COARSE),
    "IQ1_S": _gguf(0.48, 17, _TUNED_COARSE),
    "Q1_0": _gguf(0.6, 1),
    "Q2_0": _gguf(0.72, 2),
    "TQ2_0": _gguf(0.81, 1),
    "TQ1_0": _gguf(0.81, 1),
    "int8": _Format(0.008),
    "NF4": _Format(0.092, shared=0.5),
    "FP4": _Format(0.12, shared=0.5),
}


def typical_error(format: str) -> float:
    """The rms error that `format` makes in a normally distributed weight, as a share of its rms."""
    return _format(format).error


def weight_error(theirs: Tensor, reference: Tensor, format: str) -> tuple[float, float]:
    """How far `theirs` is from `reference` as a share of it, and the most that `format` explains.

    The weight is healthy if the first is at most the second. They describe the whole tensor,
    unless that passes while its scale or one of its rows does not: then they describe that.
    """
    known = _format(format)
    if theirs.shape != reference.shape:
        raise LlmlabError(
            f"A weight of shape {list(theirs.shape)} cannot be compared with one of "
            f"{list(reference.shape)}. Check that both are from the same model."
        )
    if not theirs.numel():
        return 0.0, known.error
    width = theirs.shape[-1] if theirs.ndim else 1
    step = max(1, _CHUNK // width)
    pairs = zip(*(x.reshape(-1, width).split(step) for x in (theirs, reference)), strict=True)
    name = _ALIASES.get(format, format)
    error, size, along, scatter, excess, expected = torch.cat(
        [_row_sums(a, b, name) for a, b in pairs], 1
    )
    if name in _FLOATS:  # no value may be off by more than a unit in its last place
        limit = _share(expected.sum(), size.sum())
        whole = _share(error.sum(), size.sum())
        if whole > limit or not excess.any():
            return whole, min(limit, 1.0)
        return float(excess.max()), torch.finfo(_FLOATS[name]).eps

    expected = expected.clamp(min=known.shared**2 * float(expected.mean()))
    few = 1 + 4 / math.sqrt(width)  # the error of a short row varies more

    def judged(error: Tensor, expected: Tensor, size: Tensor, slack: float) -> tuple[float, float]:
        base = size if size > 0 else error  # against zeros, anything is off by 100%
        return _share(error, base), slack * _share(expected, base)

    whole, limit = judged(error.sum(), expected.sum(), size.sum(), known.slack.tensor)
    if not whole <= limit:
        return whole, limit if math.isfinite(whole) else known.slack.tensor * known.error
    row = (error / expected).nan_to_num(0.0).argmax()
    in_row, row_limit = judged(error[row], expected[row], size[row], known.slack.row * few)
    if in_row > row_limit:
        return in_row, row_limit
    if whole:  # rounding errors point every way, and those of a wrong scale along the weight
        scale = abs(float(along.sum() / size.sum()))
        usual, chance = limit / known.slack.tensor, float(scatter.sum().sqrt() / size.sum())
        scale_limit = 2 * usual**2 + known.slack.scale * usual + 4 * chance
        if scale > scale_limit:
            return scale, scale_limit
    return whole, limit


def _format(name: str) -> _Format:
    known = _FORMATS.get(_ALIASES.get(name, name))
    if known is None:
        raise unknown("weight format", name, _FORMATS)
    return known


def _share(squares: Tensor, of: Tensor) -> float:
    if not squares.isfinite():
        return math.inf
    return float((squares / of).sqrt()) if squares else 0.0


def _row_sums(theirs: Tensor, reference: Tensor, name: str) -> Tensor:
    """`[6, rows]`: the squared error; the squared reference; their product and its squares; the
    largest relative error that a float type does not explain; the squared error to expect."""
    theirs, reference = theirs.double(), reference.double()
    if not (finite := reference.isfinite()).all():  # a NaN that both have is no difference
        theirs = torch.where(finite, theirs, torch.where(theirs.isfinite(), math.inf, 0.0))
        reference = reference.where(finite, 0.0)
    error = theirs - reference
    excess = torch.zeros_like(error[:, 0])
    if name in _FLOATS:
        info = torch.finfo(_FLOATS[name])
        # Some files store a norm's weight plus 1, which costs float32's last place at 1.
        allowed = reference.abs() * info.eps + 2.0**-23
        expected = allowed.square().sum(1)
        if (beyond := error.abs() > allowed).any():
            excess = (error.abs() / allowed * info.eps * beyond).amax(1)
    else:
        expected = _expected(reference, name)
    product = error * reference
    squares = [x.square().sum(1) for x in (error, reference, product)]
    return torch.stack([*squares[:2], product.sum(1), squares[2], excess, expected])


def _expected(rows: Tensor, name: str) -> Tensor:
    """Each row's squared error. A block's step follows its largest value, so outliers add to it."""
    known, width = _FORMATS[name], rows.shape[1]
    size = width if name == "int8" else _BLOCK
    peaks = F.pad(rows, (0, -width % size)).reshape(len(rows), -1, size).abs().amax(2)
    squares = torch.maximum((peaks / _USUAL_PEAK).square().sum(1) * size, rows.square().sum(1))
    return squares * known.error**2 + width * known.floor**2
