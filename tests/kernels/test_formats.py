"""Packed weights: each format against its makers' library or its formula."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from llmlab import LlmlabError
from llmlab.kernels.formats import PACKABLE, bits, packable
from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.packed import Packed
from llmlab.kernels.formats.scaled import Fp8, Integers, Nvfp4, Table

GGUF = "q8_0 q5_1 q5_0 q4_1 q4_0 mxfp4 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs iq2_xxs".split()  # noqa: SIM905
OTHERS = [
    *(Fp8(), Fp8(8, 96), Nvfp4(), Table("nf4", 64)),
    *(
        Integers(8, 512),
        Integers(4, 96, torch.bfloat16, zeros=True),
        Integers(2, 64, reordered=True),
    ),
]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def random_packed(format, shape):
    """Any bytes at all, so scales may be NaN or infinite."""
    size = (*shape[:-2], format.nbytes(*shape[-2:]))
    data = torch.randint(256, size, generator=torch.Generator().manual_seed(1), dtype=torch.uint8)
    packed = Packed(format, shape, data)
    if "groups" in packed.parts:
        packed.parts["groups"].remainder_(shape[-1] // format.group)
    return packed


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", GGUF)
def test_any_bytes_widen_as_in_the_gguf_package(name):
    packed = random_packed(Blocks(name), (70, 512))
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(
            packed.data.view(70, -1).numpy(), gguf.GGMLQuantizationType[name.upper()]
        )
    assert_same(packed.widened(), torch.from_numpy(expected))


@pytest.mark.parametrize("name", [name for name in PACKABLE if name in GGUF])
def test_packing_gives_the_gguf_packages_bytes(name):
    weight, kind = noise(3, 5, 96), gguf.GGMLQuantizationType[name.upper()]
    packed = Packed.nearest(packable(name.upper()), weight)
    assert packed.data.numpy().tobytes() == gguf.quantize(weight.numpy(), kind).tobytes()


@pytest.mark.parametrize(("name", "error"), [("fp8", 0.027), ("nvfp4", 0.096)])
def test_the_small_floats_make_their_usual_error_and_keep_zeros_and_nan(name, error):
    weight = noise(64, 256) * torch.logspace(-4, -2, 64)[:, None]
    weight[3] = 0
    found = Packed.nearest(packable(name), weight).widened()
    assert float((found - weight).norm() / weight.norm()) == pytest.approx(error, rel=0.1)
    assert not found[3].any()
    weight[5, 7] = torch.nan
    assert Packed.nearest(packable(name), weight).widened()[5, 7].isnan()


def test_e2m1_rounds_to_the_nearest_and_a_tie_to_the_even_code():
    values = torch.tensor([0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.1, 99, -0.75])
    assert bits.from_e2m1(bits.to_e2m1(values)).tolist() == [0, 0.5, 1, 1, 2, 2, 4, 4, 6, 6, -1]


def test_an_fp8_tile_has_one_scale_also_at_a_ragged_edge():
    codes, scales = noise(10, 7).to(torch.float8_e4m3fn), noise(3, 2)
    packed = Packed.of(Fp8(4, 4), (10, 7), {"codes": codes.view(torch.uint8), "scales": scales})
    expected = [[codes.float()[r, c] * scales[r // 4, c // 4] for c in range(7)] for r in range(10)]
    assert_same(packed.widened(), torch.tensor(expected))


@pytest.mark.parametrize("format", [Blocks("q5_0"), Blocks("q6_k"), *OTHERS], ids=repr)
def test_rows_can_be_read_and_cut_out_without_the_rest(format):
    packed = replace(random_packed(format, (2, 24, 512)), dtype=torch.bfloat16)
    whole, rows = packed.widened(), torch.tensor([4, 5, 6, 7, 16, 17, 18, 19])
    assert (whole.shape, whole.dtype) == (packed.shape, torch.bfloat16)
    assert_same(packed[1].rows(slice(5, 19)), whole[1, 5:19])
    assert_same(packed[1].rows(rows.flip(0)), whole[1, rows.flip(0)])
    cut = packed.cut(rows, 4)
    assert_same(cut.widened(), whole[:, rows])
    assert cut.data.nbytes == 2 * format.in_runs(4).nbytes(8, 512)


def test_a_format_that_cannot_be_made_is_refused_by_name():
    with pytest.raises(LlmlabError, match="q4_k"):
        packable("q4_k")
