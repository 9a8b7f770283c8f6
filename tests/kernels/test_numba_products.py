"""The native product has a loop for one row of x, one for two and one for six."""

import pytest
import torch

from llmlab.kernels.numba import backend


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("features", "width"), [(1, 5), (6, 64), (37, 83), (203, 137)])
def test_a_row_gets_the_same_bits_from_each_loop(features, width, dtype):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator).to(dtype)
        for shape in ((15, width), (features, width), (features,))
    )
    x[4, -1] = torch.nan
    together = backend.linear(x, weight, bias)  # as six, six, two and one
    exact = x.double() @ weight.double().T + bias.double()
    torch.testing.assert_close(together, exact.to(dtype), equal_nan=True)

    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            alone = torch.cat([backend.linear(row, weight, bias) for row in x.split(1)])
            torch.testing.assert_close(alone, together, rtol=0, atol=0, equal_nan=True)
    finally:
        torch.set_num_threads(before)
