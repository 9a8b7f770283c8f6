import math

import gguf
import pytest
import torch

from llmlab import LlmlabError
from llmlab.inspect.engines import formats
from llmlab.inspect.engines.formats import typical_error, weight_error
from llmlab.kernels.formats.scaled import Integers

DTYPES = ["float32", "float16", "bfloat16"]
WRITABLE = ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "MXFP4"]


def normal(*shape):
    return 0.05 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def uneven():
    """As real weights are: with outliers, loud columns, and rows that are quiet or dead."""
    weight = normal(600, 256)
    weight[:, ::37] *= 20
    weight[::7, 5] *= 200
    weight[10:20] *= torch.logspace(-9, 0, 10)[:, None]
    weight[20] = 0
    return weight


def stored(weight, format):
    if format in DTYPES:
        return weight.to(getattr(torch, format), copy=True).float()
    kind = gguf.GGMLQuantizationType[format]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def passes(theirs, reference, format):
    error, limit = weight_error(theirs, reference, format)
    assert math.isfinite(limit)
    return error <= limit


@pytest.mark.parametrize("format", [*DTYPES[1:], *WRITABLE, "TQ1_0", "TQ2_0"])
def test_the_typical_error_is_what_the_format_makes(format):
    weight = normal(64, 1024)
    error, limit = weight_error(stored(weight, format), weight, format)
    exact = (stored(weight, format) - weight).double().norm() / weight.double().norm()
    assert error == pytest.approx(float(exact))
    assert error == pytest.approx(typical_error(format), rel=0.05)
    assert error < limit


def test_every_gguf_type_of_weights_is_known():
    for kind in gguf.GGMLQuantizationType:
        if kind.name not in ("I8", "I16", "I32", "I64"):
            assert 0 < typical_error(kind.name) < 1


@pytest.mark.parametrize("format", DTYPES + WRITABLE)
def test_uneven_weights_pass(format):
    for weight in (uneven(), 0 * uneven(), 1e-7 * uneven(), uneven()[0]):
        assert passes(stored(weight, format), weight, format)


DAMAGE = {
    "a zeroed row": lambda w: w[599].zero_(),
    "two swapped rows": lambda w: w[1:3].copy_(w[1:3].flip(0)),
    "a quiet row of the wrong sign": lambda w: w[18].neg_(),
    "a dead row that lives": lambda w: w[20].copy_(w[21]),
    "a wrong scale": lambda w: w.mul_(1.25),
    "a NaN": lambda w: w[300, 7].fill_(math.nan),
    "an infinity": lambda w: w[300, 7].fill_(math.inf),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("format", ["bfloat16", "Q8_0", "Q4_0"])
def test_damage_is_caught(format, damage):
    weight = uneven()
    weight[1:3] = normal(2, 256)
    theirs = stored(weight, format)
    DAMAGE[damage](theirs)
    assert not passes(theirs, weight, format)


@pytest.mark.parametrize(("format", "factor"), [("Q8_0", 1.002), ("Q4_0", 0.92), ("MXFP4", 1.09)])
def test_a_scale_that_is_off_by_less_than_the_formats_error(format, factor):
    weight = normal(600, 256)
    assert not passes(factor * stored(weight, format), weight, format)


@pytest.mark.parametrize("format", DTYPES)
def test_one_value_of_a_float_type(format):
    weight = normal(600, 256)
    theirs = stored(weight, format)
    theirs[3, 3] *= 1.05
    assert not passes(theirs, weight, format)


def test_reversed_rows_are_off_by_their_whole_error():
    weight = normal(64, 256)
    error, _ = weight_error(stored(weight, "Q8_0").flip(0), weight, "Q8_0")
    assert error == pytest.approx(2**0.5, rel=0.02)


def test_extreme_values():
    weight = normal(8, 32)
    assert passes(stored(1e30 * weight, "bfloat16"), 1e30 * weight, "bfloat16")
    assert not passes(weight, 0 * weight, "float32")
    assert not passes(weight / 0, 0 * weight, "Q8_0")
    assert passes(weight + 1 - 1, weight, "float32")  # Gemma's norms are stored so
    broken = weight.clone()
    broken[0, 0] = math.nan
    assert passes(broken, broken, "float32")
    assert not passes(weight, broken, "float32")


def test_chunks_change_nothing(monkeypatch):
    weight = uneven()
    whole = weight_error(stored(weight, "Q4_0"), weight, "Q4_0")
    monkeypatch.setattr(formats, "_CHUNK", 2000)
    assert weight_error(stored(weight, "Q4_0"), weight, "Q4_0") == pytest.approx(whole)


def test_bad_input():
    with pytest.raises(LlmlabError, match=r"Unknown weight format 'Q4_K_M'.*'Q4_K'"):
        typical_error("Q4_K_M")
    with pytest.raises(LlmlabError, match=r"shape \[2, 32\]"):
        weight_error(normal(2, 32), normal(32, 2), "Q8_0")


@pytest.mark.full
@pytest.mark.parametrize("format", ["NF4", "FP4", "int8"])
def test_bitsandbytes(format, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # or it may look for a kernel there
    from bitsandbytes import functional as bnb

    def packed(weight):
        if format == "int8":
            codes, peaks, _ = bnb.int8_vectorwise_quant(weight.half())
            return codes * peaks[:, None] / 127
        state = bnb.quantize_4bit(weight, quant_type=format.lower(), compress_statistics=True)
        return bnb.dequantize_4bit(*state).float()

    error, _ = weight_error(packed(normal(64, 1024)), normal(64, 1024), format)
    assert error == pytest.approx(typical_error(format), rel=0.05)
    assert passes(packed(uneven()), uneven(), format)
    assert not passes(packed(uneven()).roll(1, 0), uneven(), format)


def test_a_row_of_integers_may_be_noisy_but_not_lost():
    """GPTQ leaves a few rows far from what they were."""
    weight, noise = torch.randn(2, 256, 512, generator=torch.Generator().manual_seed(0))
    for row, is_sound in ((weight[7] + 1.6 * noise[7], True), (noise[7], False), (0, False)):
        theirs = weight + 0.1 * noise
        theirs[7] = row
        error, limit = weight_error(theirs, weight, Integers(4, 128))
        assert (error <= limit) == is_sound
