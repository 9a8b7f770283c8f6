"""Kernels that are right on short inputs, and go wrong past a tile, a window or a table."""

from functools import partial
from math import inf

import pytest
import torch

from llmlab import kernels
from llmlab.dtypes import DTYPES
from llmlab.kernels import eager, registry
from llmlab.kernels.conformance.running import Trial
from llmlab.kernels.ops import KERNEL_OPS

pytestmark = pytest.mark.usefixtures("long_cases")


def flash(tile=1024, *, rescales="both", first_max=False, sees=None, far=None, rounds=False):
    """Attention with a running softmax over tiles of keys. It is right with no arguments.

    `sees` changes the mask, `far` changes ALiBi's distances, and `rounds` rounds the scaled
    queries and the weights to the inputs' dtype, as kernels for tensor cores do.
    """

    def kernel(q, k, v, *, scale, padding, window, slopes, softcap):
        def narrow(x):
            return x.to(q.dtype).float() if rounds else x

        n_keys, past = k.shape[2], k.shape[2] - q.shape[2]
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        queries, out = narrow(q.float() * scale), torch.zeros(q.shape)
        top, total = torch.full((*q.shape[:3], 1), -1e30), torch.zeros((*q.shape[:3], 1))
        for start in range(0, n_keys, tile):
            keys = slice(start, start + tile)
            rows = ..., slice(max(0, start - past), None), slice(None)  # the queries that see them
            key, query = torch.arange(n_keys)[keys], torch.arange(past, n_keys)[:, None][rows]
            distance = query - key
            scores = queries[rows] @ k[:, :, keys].mT
            if softcap is not None:
                scores = softcap * (scores / softcap).tanh()
            if slopes is not None:
                scores = scores - slopes[:, None, None] * (far(distance) if far else distance)
            pads = torch.tensor(False) if padding is None else padding[:, None, None, keys]
            where = {"key": key, "query": query, "n": n_keys, "w": window or inf, "pads": pads}
            seen = (sees or visible)(d=distance, **where) | (distance == 0)
            scores = scores.masked_fill(~seen, -inf)
            new_top = torch.maximum(top[rows], scores.amax(-1, keepdim=True))
            if first_max:
                new_top = torch.where(top[rows] > -1e30, top[rows], new_top)
            weights, shrink = (scores - new_top).exp(), (top[rows] - new_top).exp()
            out[rows] *= shrink if rescales in ("both", "output") else 1
            total[rows] *= shrink if rescales in ("both", "total") else 1
            out[rows] += narrow(weights) @ v[:, :, keys]
            total[rows] += weights.sum(-1, keepdim=True)
            top[rows] = new_top
        return (out / total).to(q.dtype)

    return kernel


def visible(d, w, pads, **_):
    return (d >= 0) & (d < w) & ~pads


def hiding(hidden):
    return flash(sees=lambda **at: visible(**at) & ~hidden(**at))


ATTENTION_FAULTS = {
    **{f"no rescaling, {tile}": flash(tile, rescales="total") for tile in (128, 256, 1024, 4096)},
    "no rescaling of the total": flash(2048, rescales="output"),
    "no rescaling at all": flash(2048, rescales=None),
    **{f"the last {m} keys": hiding(lambda d, m=m, **_: d >= m) for m in (256, 2048, 4096)},
    "the first 4096 keys": hiding(lambda key, **_: key >= 4096),
    "loses the first key": hiding(lambda key, n, **_: (key == 0) & (n > 2048)),
    "loses the last key of each tile": hiding(lambda key, **_: key % 2048 == 2047),
    "loses the last, partial tile": hiding(lambda key, n, **_: (key >= n - n % 64) & (n > 2048)),
    "a window of at most 2048": flash(
        sees=lambda w, **at: visible(w=w if w == inf else min(w, 2048), **at)
    ),
    "a long window is one too long": flash(sees=lambda w, **at: visible(w=w + (w > 1024), **at)),
    "a long window is one too short": flash(sees=lambda w, **at: visible(w=w - (w > 1024), **at)),
    "padding in the first 1024 keys only": flash(
        sees=lambda pads, key, **at: visible(pads=pads & (key < 1024), **at)
    ),
    "slopes from a table of 1200": flash(far=lambda d: d.clamp(max=1200)),
}
DECODING_FAULTS = {
    "the last 8192 keys": hiding(lambda d, **_: d >= 8192),
    "16-bit positions": hiding(lambda key, **_: key.short() < 0),
    "keeps its first maximum": flash(2048, first_max=True),
}


def first_failure(op, fn, dtype, cases):
    kernels.register(op, "candidate")(fn)
    kernel, cpu = registry.find(op, "candidate"), torch.device("cpu")
    results = (Trial(case, DTYPES[dtype], cpu).run(kernel) for case in cases)
    return next((result for result in results if result.outcome == "failed"), None)


def assert_wrong_values(op, fn, dtype, keep=lambda case: True):
    cases = [case for case in KERNEL_OPS[op].cases if case.long and keep(case)]
    failure = first_failure(op, fn, dtype, cases)
    assert failure is not None
    assert "values are wrong" in failure.detail, failure


def in_each_dtype(test):
    """bfloat16 has the widest tolerance, so it is the one that `make test` runs."""
    others = (pytest.param(name, marks=pytest.mark.full) for name in ("float32", "float16"))
    return pytest.mark.parametrize("dtype", ["bfloat16", *others])(test)


@in_each_dtype
@pytest.mark.parametrize("fault", {**ATTENTION_FAULTS, **DECODING_FAULTS})
def test_a_fault_in_decoding_shows(fault, dtype):
    faulty = {**ATTENTION_FAULTS, **DECODING_FAULTS}[fault]
    assert_wrong_values("attention", faulty, dtype, lambda case: case.shape[2] == 1)


@in_each_dtype
def test_splits_that_are_joined_with_equal_weights_show(dtype):
    def kernel(q, k, v):
        splits = zip(k.tensor_split(2, 2), v.tensor_split(2, 2), strict=True)
        return torch.stack([eager.attention(q, *split) for split in splits]).mean(0)

    assert_wrong_values("attention", kernel, dtype, lambda c: c.shape[2] == 1 and not c.plant)


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", ATTENTION_FAULTS)
def test_a_fault_in_queries_after_a_cache_shows(fault, dtype):
    faulty = ATTENTION_FAULTS[fault]
    assert_wrong_values("attention", faulty, dtype, lambda case: case.size and case.shape[2] > 1)


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", ATTENTION_FAULTS)
def test_a_fault_in_a_whole_prompt_shows(fault, dtype):
    assert_wrong_values("attention", ATTENTION_FAULTS[fault], dtype, lambda case: not case.size)


def test_the_public_check_fails_tiles_that_are_never_rescaled():
    kernels.register("attention", "flash")(flash(256, rescales="total"))
    report = kernels.check("flash", dtype="bfloat16", device="cpu")
    failed = {failure.case for failure in report.failures}
    assert {"a prompt of thousands", "decoding after thousands"} <= failed


@pytest.mark.full
@pytest.mark.parametrize(("tile", "rounds"), [(128, True), (1024, False)])
def test_a_correct_tiled_kernel_passes(tile, rounds):
    kernels.register("attention", "flash")(flash(tile, rounds=rounds))
    report = kernels.check("flash", device="cpu")
    assert {result.outcome for result in report.results} == {"passed"}, report


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("numba", "float32"),
        *(pytest.param(each, None, marks=pytest.mark.full) for each in ("eager", "sdpa", "numba")),
    ],
)
def test_the_built_in_cpu_backends_pass(backend, dtype):
    report = kernels.check(backend, dtype=dtype, device="cpu")
    assert report.passed, report
    assert {r.detail for r in report.results} <= {"", "sdpa lacks the option softcap"}


def rope_with_a_table_of(length, x, cos, sin):
    rows = torch.arange(x.shape[2]) % length
    return eager.rope(x, cos[:, rows], sin[:, rows])


def first_rows_only(op, x, *args):
    out = kernels.get(op)(x, *args)
    out[:, 8192:] = 0
    return out


def softmax_in_tiles(x):
    """Each tile is exponentiated against the maximum so far, and not corrected later."""
    top, parts = torch.tensor(-inf), []
    for tile in x.float().split(16_384, -1):
        top = torch.maximum(top, tile.amax(-1, keepdim=True))
        parts.append((tile - top).exp())
    weights = torch.cat(parts, -1)
    return (weights / weights.sum(-1, keepdim=True)).to(x.dtype)


ROW_OPS = ("linear", "rms_norm", "layer_norm", "softmax", "activation", "add")
OTHER_FAULTS = {
    "a rotary table of 8192": ("rope", partial(rope_with_a_table_of, 8192)),
    "softmax does not rescale": ("softmax", softmax_in_tiles),
    "16-bit feature numbers": (
        "linear",
        lambda x, w, b: eager.linear(x, w[torch.arange(len(w)) % 2**16], b),
    ),
    "sums 16,384 channels": (
        "linear",
        lambda x, w, b: eager.linear(x[..., :16_384], w[:, :16_384], b),
    ),
    **{f"{op} stops at row 8192": (op, partial(first_rows_only, op)) for op in ROW_OPS},
}


@in_each_dtype
@pytest.mark.parametrize("fault", OTHER_FAULTS)
def test_a_fault_in_another_op_shows(fault, dtype):
    assert_wrong_values(*OTHER_FAULTS[fault], dtype)
