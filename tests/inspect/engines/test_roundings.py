import gguf
import pytest
import torch
from torch.nn import functional as F

from llmlab import LlmlabError
from llmlab.inspect.engines.roundings import gelu_table, rounded

BLOCK_TYPES = ["Q8_0", "Q8_1", "Q8_K", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "IQ4_NL", "int8_row"]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) ** 3


def by_gguf(x, kind):
    kind = gguf.GGMLQuantizationType[kind]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(x.contiguous().numpy(), kind), kind))


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "F16", "BF16"])
def test_the_values_are_those_of_the_gguf_package(kind):
    x = noise(3, 5, 96) * torch.tensor([0, 1e-6, 1, 30, 100])[:, None]
    name = {"F16": "float16", "BF16": "bfloat16"}.get(kind, kind)
    assert torch.equal(rounded(x, name), by_gguf(x, kind))


def test_a_rotated_cache_is_rounded_in_the_rotated_basis():
    x = noise(7, 128)
    signs = [[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]
    turn = torch.block_diag(*[torch.tensor(signs) / 8] * 2)
    torch.testing.assert_close(rounded(x, "Q4_0+hadamard64"), by_gguf(x @ turn, "Q4_0") @ turn)


def test_paired_channels_share_scales_with_their_neighbours_in_the_file():
    x = noise(7, 64)
    stored = by_gguf(torch.stack(x.chunk(2, -1), -1).flatten(1), "Q4_0")
    assert torch.equal(rounded(x, "Q4_0+paired"), torch.cat([stored[:, ::2], stored[:, 1::2]], 1))


@pytest.mark.parametrize(("name", "span"), [("Q8_K", 256), ("int8_row", 768)])
def test_one_scale_spans_many_values(name, span):
    x = noise(4, 768)
    step = x.view(4, -1, span).abs().amax(-1, keepdim=True) / 127
    codes = rounded(x, name).view(4, -1, span) / step
    torch.testing.assert_close(codes, (x.view(4, -1, span) / step).round())


@pytest.mark.parametrize("name", [*BLOCK_TYPES, "Q8_0+hadamard64+paired"])
def test_any_width_and_layout(name):
    x = noise(45, 2, 3).permute(2, 1, 0)
    before = x.clone()
    assert 0 < (rounded(x, name) - x).norm() < 0.2 * x.norm()
    assert torch.equal(x, before)
    assert rounded(x[:0], name).shape == (0, 2, 45)
    assert not rounded(0 * x, name).any()


def test_a_rotation_without_a_size_fits_the_width():
    x = noise(3, 384)
    assert torch.equal(rounded(x, "Q4_0+hadamard"), rounded(x, "Q4_0+hadamard128"))
    assert torch.equal(rounded(x[:, :96], "Q4_0+hadamard"), rounded(x[:, :96], "Q4_0"))


def test_tiled_heads_share_blocks_in_their_own_order():
    heads = noise(4, 16) * torch.tensor([[1.0], [1e3], [1.0], [1e3]])
    small = rounded(heads.flatten(), "Q8_0+tiled2x2").view(4, 16)[::2]
    assert torch.equal(small.flatten(), rounded(heads[::2].flatten(), "Q8_0"))


def test_a_scale_that_float16_cannot_hold_is_not_hidden():
    assert not rounded(torch.full((32,), 1e7), "Q8_0").isfinite().any()


@pytest.mark.parametrize("name", ["Q9_0", "Q8_0+hadamard48", ""])
def test_an_unknown_name(name):
    with pytest.raises(LlmlabError, match="Unknown rounding"):
        rounded(noise(32), name)


def test_the_gelu_table():
    x = torch.linspace(-9.9, 9.9, 1001)
    assert torch.equal(gelu_table(x), gelu_table(x).half().float())
    torch.testing.assert_close(gelu_table(x), F.gelu(x, approximate="tanh"), rtol=1e-3, atol=2e-4)
    assert gelu_table(torch.tensor([-1e6, 1e6 + 1])).tolist() == [0, 1e6 + 1]
