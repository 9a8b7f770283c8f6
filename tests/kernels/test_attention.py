import itertools
import math

import pytest
import torch

from llmlab.kernels import eager, sdpa


def inputs(n_queries, n_keys, dtype=torch.float32):
    generator = torch.Generator().manual_seed(n_keys)
    shapes = (2, 6, n_queries, 5), (2, 2, n_keys, 5), (2, 2, n_keys, 5)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def one_query(
    q,
    k,
    v,
    row,
    head,
    token,
    *,
    scale=5**-0.5,
    padding=None,
    window=None,
    slopes=None,
    softcap=None,
    sinks=None,
):
    position = k.shape[2] - q.shape[2] + token
    first = max(
        0, position + 1 - (window or math.inf), 0 if padding is None else int(padding[row].sum())
    )
    keys = torch.arange(first, position + 1)
    scores = k[row, head // 3, keys].double() @ q[row, head, token].double() * scale
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if slopes is not None:
        scores -= slopes[head] * (position - keys)
    total = scores.exp().sum() + (0 if sinks is None else sinks[head].double().exp())
    return scores.exp() / total @ v[row, head // 3, keys].double()


@pytest.mark.parametrize(("n_queries", "n_keys"), [(9, 9), (1, 9), (4, 9), (300, 310)])
@pytest.mark.parametrize(
    "option", [None, "scale", "padding", "window", "slopes", "softcap", "sinks"]
)
def test_against_one_query_at_a_time(n_queries, n_keys, option):
    q, k, v = inputs(n_queries, n_keys)
    values = {
        "scale": 1.3,
        "padding": torch.arange(n_keys) < torch.tensor([[0], [3]]),
        "window": 3,
        "slopes": torch.linspace(0.01, 0.5, 6),
        "softcap": 0.7,
        "sinks": torch.linspace(-1, 6, 6),
    }
    options = {option: values[option]} if option else {}
    for kernel in [eager.attention] + [sdpa.attention] * (option != "softcap"):
        out = kernel(q, k, v, **options)
        assert out.isfinite().all()
        for index in itertools.product(range(2), (0, 4), {min(3, n_queries - 1), n_queries - 1}):
            expected = one_query(q, k, v, *index, **options)
            torch.testing.assert_close(out[index], expected.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("sinks", [None, torch.zeros(6)])
def test_sdpa_hides_no_nan_that_eager_shows(dtype, value, sinks):
    for n_keys, decoding, which, where in itertools.product(
        (1, 2, 7, 17, 40), (0, 1), (0, 1), (0, -1)
    ):
        args = inputs(1 if decoding else n_keys, n_keys, dtype)
        args[which][0, 0, where, 3] = value
        shown = eager.attention(*args, sinks=sinks).isnan().any(-1)
        found = sdpa.attention(*args, sinks=sinks).isnan().any(-1)
        # Sinks need a mask, which is added to the scores, and so lets a hidden key's NaN through.
        assert torch.equal(found if sinks is None else found & shown, shown)


def test_a_mask_that_blocks_share_follows_its_padding_and_slopes():
    q, k, v = inputs(4, 9)
    options = {"padding": torch.arange(9) < torch.tensor([[0], [3]]), "slopes": torch.rand(6)}
    changes = [
        lambda: None,
        lambda: options["padding"][0, :2].fill_(True),
        lambda: options["slopes"].mul_(2),
        lambda: options.update(slopes=torch.rand(6)),
        lambda: options.update(window=5),
        lambda: options.update(padding=None),
    ]
    for change in changes:
        change()
        expected = eager.attention(q, k, v, **options)
        torch.testing.assert_close(sdpa.attention(q, k, v, **options), expected)


def test_half_precision_linear_accumulates_in_float32():
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(s, generator=generator).half() for s in [(3, 700), (1601, 700), 1601]
    )
    expected = x.double() @ weight.double().T + bias
    torch.testing.assert_close(eager.linear(x, weight, bias), expected.half())
