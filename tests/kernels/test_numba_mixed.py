"""The `numba` kernels of mixtures and recurrent mixers, beyond their conformance cases."""

import ctypes
import mmap

import pytest
import torch

from llmlab import LlmlabError, kernels
from llmlab.kernels.conformance.inputs import make_inputs
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.recurrence import as_site
from llmlab.kernels.contract.rounding import Precision
from llmlab.kernels.numba import encoders, machine
from llmlab.kernels.ops import OPS
from llmlab.kernels.registry import ops_of

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def choice(batch, tokens, k, experts):
    return noise(batch, tokens, experts).argsort(-1)[..., :k].float()


def numba(op):
    return kernels.get(op, "numba")


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_ops_without_a_kernel_have_instructions_with_their_definitions_bits(dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype) if dtype.itemsize == 2 else None
    x = (noise(2**16) * 1e3 if every is None else every).view(2, 4, 16, 512)
    calls = [("scale", x, factor) for factor in (0.22, 12.0, 1 / 6, 1536**-0.5)]
    calls += [("narrow", x, 7, 333), ("concat", x[..., 3:40], x[..., :21])]
    for op, *args in calls:
        assert_equal(machine.run(encoders.ENCODERS[op](*args), dtype), OPS[op].definition(*args))


@pytest.mark.parametrize("op", ops_of("numba"))
def test_the_bits_do_not_depend_on_the_threads(op, monkeypatch):
    monkeypatch.setattr(machine, "_WORTH_SHARING", 0)
    case, before, results = [c for c in OPS[op].cases if c.quick][-1], torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            args, options = make_inputs(case, torch.float16)
            results.append([numba(op)(*args, **options), *(args[i] for i in OPS[op].filled)])
    finally:
        torch.set_num_threads(before)
    assert_equal(results[1], results[0])
    assert_equal(results[2], results[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_expert_gets_the_bits_of_linear_however_it_is_stored(dtype, monkeypatch):
    monkeypatch.setattr(machine, "native_rows", lambda: 24)
    x, chosen = noise(2, 40, 70, dtype=dtype), 1 + choice(2, 40, 2, 11)
    chosen[..., 0] = 0  # too many rows for the native code, where the others have few
    fused, bias = noise(12 * 66 * 70 + 1, dtype=dtype)[1:], noise(12, 33, dtype=dtype)
    weight = fused.view(12, 66, 70)[:, 33:]  # misaligned, and with a gap after each expert
    out = numba("expert_linear")(x, chosen, weight, bias)
    for expert in range(12):
        row, place, token = cells = (chosen.mT == expert).nonzero(as_tuple=True)
        assert len(place)
        own = numba("linear")(x[row, token], weight[expert].clone(), bias[expert])
        assert_equal(out[cells], own)


def test_an_expert_that_nobody_chose_is_not_read():
    """Its pages are unreadable, so a read would end the process."""
    page = mmap.PAGESIZE
    weight = torch.frombuffer(mmap.mmap(-1, 3 * page), dtype=torch.float16).view(3, -1, 32)
    weight.copy_(noise(*weight.shape))
    x, chosen = noise(1, 3, 32).half(), torch.ones(1, 3, 1)
    expected = numba("linear")(x, weight[1], None)
    for expert in (0, 2):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(weight[expert].data_ptr()), page, 0) == 0
    assert_equal(numba("expert_linear")(x, chosen, weight, None)[:, 0], expected)


@pytest.mark.parametrize("number", [-1, 6, 1e30, 2.5, torch.nan, -torch.inf])
def test_a_number_that_is_no_experts(number):
    x, chosen = noise(1, 4, 6), choice(1, 4, 2, 6)
    chosen[0, 2, 1] = number
    for op, args in (("expert_linear", (noise(6, 5, 6), noise(6, 5))), ("router", (noise(6),))):
        with pytest.raises(LlmlabError, match="the experts are 0 to 5"):
            numba(op)(x, chosen, *args)
        if number != 2.5:  # a tape makes no such check, so the native code has its own
            out = machine.run(encoders.ENCODERS[op](x, chosen, *args), x.dtype)
            spoilt = out.isnan() if op == "router" else out.isnan().all(-1).mT
            assert spoilt.nonzero().tolist() == [[0, 2, 1]]


_X, _HEADS, _BY_HEAD = noise(1, 4, 6), noise(1, 3, 4, 8), noise(1, 4, 3)
_SCAN, _STATE = (_HEADS, _HEADS, _HEADS, _BY_HEAD, _BY_HEAD), noise(1, 3, 8, 8)


@pytest.mark.parametrize(
    ("op", "args", "options"),
    [
        ("top_k", (_X, None, 7), {}),
        ("top_k", (_X, noise(5), 2), {}),
        ("top_k", (_X, None, 2), {"groups": 4}),
        ("top_k", (_X, None, 2), {"groups": 3, "group_best": 3}),
        ("top_k", (_X, None, 2), {"score": "tanh"}),
        ("router", (_X, choice(1, 3, 2, 6), None), {}),
        ("router", (_X, choice(1, 4, 2, 6).long(), None), {}),
        ("router_linear", (_X, noise(3, 5)), {}),
        ("expert_linear", (_X, choice(1, 4, 2, 6), noise(6, 5, 7), None), {}),
        ("expert_linear", (_X, choice(1, 5, 2, 6), noise(6, 5, 6), None), {}),
        ("expert_linear", (_X, choice(1, 4, 2, 6), noise(6, 5, 6), noise(5, 5)), {}),
        ("expert_sum", (_HEADS, noise(1, 4, 2)), {}),
        ("head_linear", (_HEADS, noise(2, 5, 8)), {}),
        ("conv", (_X, noise(5, 4), None, None, None), {}),
        ("conv", (_X, noise(6, 4), None, noise(1, 1, 2, 6), None), {}),
        ("conv", (_X, noise(6, 4), None, None, noise(1, 1, 1, 6)), {}),
        ("time_step", (_X, noise(5)), {}),
        ("delta_rule", (_HEADS[:, :2], _HEADS[:, :2], *_SCAN[2:], None, None), {}),
        ("delta_rule", (*_SCAN, _STATE[:, :2], None), {}),
        ("delta_rule", (*_SCAN, _STATE, _STATE.half()), {}),
        ("ssm_scan", (*_SCAN, noise(2), None, None), {}),
        ("ssm_scan", (*_SCAN, noise(3), None, noise(1, 1, 8, 8).expand(1, 3, 8, 8)), {}),
        ("gated_norm", (_X, _X, noise(6), 1e-5), {"groups": 4}),
        ("gain", (_X, noise(5)), {}),
        ("attention", (_HEADS, _HEADS, _HEADS), {"sinks": noise(2)}),
    ],
)
def test_arguments_that_do_not_fit_are_refused(op, args, options):
    with pytest.raises(LlmlabError):
        numba(op)(*args, **options)


@pytest.mark.parametrize("op", ["conv", "delta_rule", "ssm_scan"])
def test_an_absent_state_is_zeros(op):
    (*args, state, after), options = make_inputs(OPS[op].cases[1], torch.float32)
    expected = numba(op)(*args, torch.zeros_like(state), after, **options)
    assert_equal(numba(op)(*args, None, None, **options), expected)


@pytest.mark.parametrize("op", ["delta_rule", "ssm_scan"])
def test_one_token_repeated_thousands_of_times_stays_within_the_rounding_rule(op):
    """With a slow decay, roundings that would cancel on random tokens all lean one way."""
    q, k, v = (noise(1, 4, 1, 16 + n)[..., :16].expand(-1, -1, 3_000, -1) for n in range(3))
    decay = -torch.tensor([1e-6, 1e-5, 1e-4, 1e-3]).expand(1, 3_000, 4)
    small, after = torch.full_like(decay, 1e-4), torch.empty(1, 4, 16, 16)
    scan = (q, k / 4, v, decay, small) if op == "delta_rule" else (v, k, q, small, decay, noise(4))
    args = (*scan, torch.zeros_like(after), after)
    for result, got in (("z", numba(op)(*args)), ("state", as_site(after))):
        call = OpCall(op, args, {}, torch.float32, result)
        truth = OPS[op].rule(call, slice(None), Precision.of(torch.float32))
        assert ((got - truth.value).abs() / truth.slack).max() <= 1


@pytest.mark.parametrize("op", ["conv", "delta_rule", "ssm_scan"])
def test_a_nan_does_not_spread_to_earlier_tokens(op):
    case = next(case for case in OPS[op].cases if case.shape[-2] > 64)
    args, options = make_inputs(case, torch.float32)
    expected = numba(op)(*args, **options)
    for index in OPS[op].places("activation"):
        spoilt = [*args[:index], args[index].clone(), *args[index + 1 :]]
        spoilt[index][..., 40, :] = torch.nan
        out = numba(op)(*spoilt, **options)
        assert_equal(out[..., :40, :], expected[..., :40, :])
        assert out[..., 40, :].isnan().all()
