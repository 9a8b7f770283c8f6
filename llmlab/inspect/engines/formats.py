"""The error that a format of weights must make, told apart from damage."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from llmlab.errors import LlmlabError, unknown
from llmlab.kernels.formats.packed import Format
from llmlab.kernels.formats.scaled import Fp8, Integers, Nvfp4

_CHUNK = 2**17  # values that are compared at once, which bounds the temporaries
_BLOCK = 32
_USUAL_PEAK = 2.4  # the largest of 32 normal values, in standard deviations
_RUINED = 0.7  # a row that is so far off is damaged, unless its format is nearly that coarse
_FLOATS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ALIASES = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class _Slack(NamedTuple):
    """The most that is healthy, in multiples of the error to expect."""

    tensor: float
    row: float
    scale: float  # the part that is in proportion to the weight
    compensated: bool = False  # a row may be far off, as long as it still has its own values


_NEAREST = _Slack(1.5, 2, 0.1)  # each value takes the nearest code
# A quantiser with an importance matrix gives up accuracy in the columns that matter little. On
# SmolLM2 and Pythia that came to 1.8, 4.4 and 0.5 at 5 or 6 bits, and to less at fewer.
_TUNED_FINE, _TUNED, _TUNED_COARSE = _Slack(3, 8, 0.8), _Slack(2.2, 5, 0.6), _Slack(1.7, 3, 0.5)
# GPTQ moves a row's other values to make up for each one that it rounds. On SmolLM2 at four bits,
# that came to 2.2 for a tensor, and rows that met a massive activation were off by up to 160%.
_COMPENSATED = _Slack(3, 50, 0.8, compensated=True)


class _Format(NamedTuple):
    error: float  # for normally distributed weights, as a share of their rms
    floor: float = 0.0  # an absolute error, from a scale too small for its own type
    slack: _Slack = _NEAREST
    shared: float = 0.0  # rows share scales, so a small row errs like this share of a usual one
    block: int | None = _BLOCK  # the values of a row that share a scale; None is all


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
    "Q1_0": _gguf(0.6, 1, _NEAREST._replace(scale=0.5)),  # signs alone shrink a weight
    "Q2_0": _gguf(0.72, 2),
    "TQ2_0": _gguf(0.81, 1),
    "TQ1_0": _gguf(0.81, 1),
    "int8": _Format(0.008, 2.0**-24, block=None),
    "NF4": _Format(0.092, shared=0.5),
    "FP4": _Format(0.12, shared=0.5),
}


def is_quantised(format: str | Format) -> bool:
    """Whether it is a known format, and no plain float."""
    return isinstance(format, Format) or (format in _FORMATS and format not in _FLOATS)


def typical_error(format: str | Format) -> float:
    """The rms error that `format` makes in a normally distributed weight, as a share of its rms."""
    return _format(format).error


def weight_error(
    theirs: Tensor, reference: Tensor, format: str | Format, other: str | Format = "float32"
) -> tuple[float, float]:
    """How far `theirs` is from `reference` as a share of it, and the most that `format` explains.

    The weight is healthy if the first is at most the second. They describe the whole tensor,
    unless that passes while its scale or one of its rows does not: then they describe that.
    `other` is the reference's own format, whose error adds to that of a quantised one.
    """
    known = _together(_format(format), _format(other)) if is_quantised(other) else _format(format)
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
    name = _ALIASES.get(format, format) if isinstance(format, str) else format.name
    error, size, along, fourth, excess, expected = torch.cat(
        [_row_sums(a, b, name, known) for a, b in pairs], 1
    )
    if name in _FLOATS:  # no value may be off by more than a unit in its last place
        whole, limit = _shares(error.sum(), expected.sum(), size.sum(), 1)
        if whole > limit or not excess.any():
            return whole, limit
        return float(excess.max()), torch.finfo(_FLOATS[name]).eps

    expected = expected.clamp(min=known.shared**2 * float(expected.mean()))
    few = 1 + 4 / math.sqrt(width)  # the error of a short row varies more
    whole, limit = _shares(error.sum(), expected.sum(), size.sum(), known.slack.tensor)
    if whole > limit:
        return whole, limit
    row = (error / expected).nan_to_num(0.0).argmax()
    in_row, usual = _shares(error[row], expected[row], size[row], 1)
    row_limit = known.slack.row * few * usual
    if not known.slack.compensated:
        row_limit = min(row_limit, max(_RUINED, _TUNED_COARSE.row * usual))
    if in_row > row_limit:
        return in_row, row_limit
    # The share of each row's own values that is missing, or extra. Added noise leaves it near 0.
    missing = (along / size).abs().where(expected < 0.1 * size, 0.0).max()
    if known.slack.compensated and missing > _RUINED:
        return float(missing), _RUINED
    if total := float(size.sum()):
        # Rounding errors point every way, and those of a wrong scale along the weight. The rest of
        # the error bounds how far rounding shrinks a weight, by design and by chance.
        scale = abs(float(along.sum())) / total
        rest = math.sqrt(max(whole**2 - scale**2, 0))
        chance = 4 * math.sqrt(float(fourth.sum())) / total
        stored = 2.0**-10 + known.floor * math.sqrt(theirs.numel() / total)  # the scale's rounding
        scale_limit = rest * (2 * rest + known.slack.scale + chance) + stored
        if scale > scale_limit:
            return scale, scale_limit
    return whole, limit


def _format(format: str | Format) -> _Format:
    if isinstance(format, Integers):
        error = _USUAL_PEAK / math.sqrt(3) / (2**format.bits - 1)
        slack = _COMPENSATED if format.bits > 2 else _TUNED
        return _Format(error, 2.0 ** (format.bits - 26), slack, block=format.group)
    if isinstance(format, Fp8 | Nvfp4):  # a float32 scale keeps them clear of their floors
        known = _FORMATS["F8_E4M3" if isinstance(format, Fp8) else "NVFP4"]
        return known._replace(floor=0.0, shared=0.01)
    name = format if isinstance(format, str) else format.name.upper()
    if (name := _ALIASES.get(name, name)) not in _FORMATS:
        raise unknown("weight format", name, _FORMATS)
    return _FORMATS[name]


def _together(one: _Format, other: _Format) -> _Format:
    """Of the difference between two quantisations of one weight."""
    return max(one, other, key=lambda each: each.error)._replace(
        error=math.hypot(one.error, other.error), floor=math.hypot(one.floor, other.floor)
    )


def _shares(error: Tensor, expected: Tensor, size: Tensor, slack: float) -> tuple[float, float]:
    """The error and its limit, from sums of squares. Against zeros, any error is 100%."""
    base = float(size) or float(error.nan_to_num(1.0, 1.0)) or 1.0
    share = math.sqrt(float(error) / base) if error.isfinite() else math.inf
    return share, slack * math.sqrt(float(expected) / base)


def _row_sums(theirs: Tensor, reference: Tensor, name: str, known: _Format) -> Tensor:
    """Six numbers for each row, as `[6, rows]` in float64.

    They are the squared error, the squared reference, the sum of their products, that of the
    reference's fourth powers, the largest error that a float type does not explain, and the squared
    error to expect.
    """
    sizes = reference.abs()
    usual = 1e-4 < sizes.max() < 1e6  # so that float32 holds the squares; false for a NaN
    dtype = torch.float32 if usual else torch.float64
    theirs, reference, sizes = (x.to(dtype) for x in (theirs, reference, sizes))
    if not usual:  # a value that is finite in neither is no difference
        finite = reference.isfinite()
        theirs = torch.where(finite, theirs, torch.where(theirs.isfinite(), math.inf, 0.0))
        reference, sizes = reference.where(finite, 0.0), sizes.where(finite, 0.0)
    error, size = theirs - reference, _squares(reference)
    if name in _FLOATS:
        eps = torch.finfo(_FLOATS[name]).eps
        # Some files store a norm's weight plus 1, which costs float32's last place at 1.
        allowed = sizes * eps + 2.0**-23
        expected, excess = _squares(allowed), (error.abs() / allowed).amax(1)
        excess = eps * excess * (excess > 1)
    else:
        expected, excess = _expected(sizes, size, known), torch.zeros_like(size)
    along, fourth = (error * reference).sum(1), _squares(sizes * sizes)
    return torch.stack([_squares(error), size, along, fourth, excess, expected]).double()


def _squares(rows: Tensor) -> Tensor:
    return (rows * rows).sum(1)


def _expected(sizes: Tensor, squares: Tensor, known: _Format) -> Tensor:
    """Each row's squared error. A block's step follows its largest value, so outliers add to it."""
    width = sizes.shape[1]
    block = min(known.block or width, max(width, _BLOCK))
    peaks = F.pad(sizes, (0, -width % block)).reshape(len(sizes), -1, block).amax(2)
    squares = torch.maximum(_squares(peaks / _USUAL_PEAK) * block, squares)
    return squares * known.error**2 + width * known.floor**2
