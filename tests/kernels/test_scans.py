"""The recurrent ops against their formulas, and the conformance check against wrong kernels."""

import pytest
import torch
from torch.nn import functional

from llmlab import kernels
from llmlab.kernels.conformance.inputs import make_inputs
from llmlab.kernels.contract.cases import Case
from llmlab.kernels.ops import OPS

pytestmark = pytest.mark.usefixtures("short_cases")
CASES = {
    "delta_rule": Case("delta_rule", "long", (2, 2, 150, 8), spread=0.3, kv_heads=4, size=5),
    "ssm_scan": Case("ssm_scan", "long", (2, 4, 150, 5), kv_heads=2, size=8),
    "conv": Case("conv", "long", (2, 150, 7), {"silu": True}),
}


def delta_by_token(q, k, v, decay, beta, state, next_state, *, spread=torch.repeat_interleave):
    dtype, times = q.dtype, v.shape[1] // q.shape[1]
    q, k = (spread(x.double(), times, 1) for x in (q, k))
    s, outputs = state.double(), []
    for t in range(q.shape[2]):
        s = s * decay[:, t, :, None, None].double().exp()
        error = v[:, :, t] - torch.einsum("bhk,bhkv->bhv", k[:, :, t], s)
        s = s + torch.einsum("bhk,bhv->bhkv", k[:, :, t], error * beta[:, t, :, None])
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, :, t], s))
    next_state.copy_(s)
    return torch.stack(outputs, 2).to(dtype)


def ssm_by_token(x, b, c, dt, decay, skip, state, next_state):
    b, c = (each.double().repeat_interleave(x.shape[1] // b.shape[1], 1) for each in (b, c))
    s, outputs = state.double(), []
    for t in range(x.shape[2]):
        written = torch.einsum("bhn,bhd->bhnd", b[:, :, t], x[:, :, t].double() * dt[:, t, :, None])
        s = s * decay[:, t, :, None, None].double().exp() + written
        outputs.append(torch.einsum("bhn,bhnd->bhd", c[:, :, t], s) + skip[:, None] * x[:, :, t])
    next_state.copy_(s)
    return torch.stack(outputs, 2).to(x.dtype)


def conv_by_torch(x, weight, bias, state, next_state, *, silu=False):
    inputs = torch.cat([state[:, 0].double(), x.double()], 1)
    next_state.copy_(inputs[:, None, x.shape[1] :])
    bias = None if bias is None else bias.double()
    out = functional.conv1d(inputs.mT, weight.double()[:, None], bias, groups=len(weight)).mT
    return (functional.silu(out) if silu else out).to(x.dtype)


FORMULAS = {"delta_rule": delta_by_token, "ssm_scan": ssm_by_token, "conv": conv_by_torch}


def run(fn, args, options):
    after = torch.empty_like(args[-1])
    return fn(*args[:-1], after, **options), after


def of_tokens(op, args, tokens):
    by_token = OPS[op].places("activation")
    return [arg[..., tokens, :] if i in by_token else arg for i, arg in enumerate(args)]


@pytest.mark.parametrize("op", CASES)
def test_the_definition_is_the_recurrence_past_two_chunks(op):
    inputs = make_inputs(CASES[op], torch.float64)
    torch.testing.assert_close(run(OPS[op].definition, *inputs), run(FORMULAS[op], *inputs))


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize("cut", [1, 2, 64, 70, 149])
def test_the_state_carries_a_run_over_a_cut(op, cut):
    args, options = make_inputs(CASES[op], torch.float64)
    first, state = run(OPS[op].definition, of_tokens(op, args, slice(cut)), options)
    rest = [*of_tokens(op, args, slice(cut, None))[:-2], state, state]
    second, state = run(OPS[op].definition, rest, options)
    whole = run(OPS[op].definition, args, options)
    torch.testing.assert_close((torch.cat([first, second], -2), state), whole)


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_does_not_travel_backwards(op, value):
    for index in OPS[op].places("activation"):
        args, options = make_inputs(CASES[op], torch.float32)
        before, _ = run(OPS[op].definition, args, options)
        args[index][0, ..., 80, :] = value
        after, _ = run(OPS[op].definition, args, options)
        assert not after[0, ..., 80, :].isfinite().all()
        torch.testing.assert_close(after[..., :80, :], before[..., :80, :], atol=1e-4, rtol=1e-4)
        assert after[1].isfinite().all()


def test_a_state_that_overflows_from_finite_inputs_does_so_at_its_own_token():
    args, options = make_inputs(CASES["ssm_scan"], torch.float32)
    args[0][0, :, 70], args[1][0, :, 70] = 1e25, 1e25
    out, state = run(OPS["ssm_scan"].definition, args, options)
    assert out[0].isfinite().all(-1).all(0).tolist() == [True] * 70 + [False] * 80
    assert not state[0].isfinite().all()


@pytest.mark.parametrize("op", FORMULAS)
def test_a_right_kernel_of_another_kind_passes_the_check(op):
    kernels.register(op, "mine")(FORMULAS[op])
    report = kernels.check("mine", device="cpu")
    assert report.passed, report


def test_a_chunked_kernel_may_spread_nan_within_its_head():
    @kernels.register("delta_rule", "mine")
    def spreading(*args):
        out = OPS["delta_rule"].definition(*args)
        return out + 0 * out.sum((2, 3), keepdim=True)

    assert kernels.check("mine", dtype="float32", device="cpu").passed


def forgets_between_chunks(*args):
    def part(start):
        own = of_tokens("ssm_scan", args, slice(start, start + 256))
        return ssm_by_token(*own[:-2], own[-2] * (start == 0), own[-1])

    return torch.cat([part(start) for start in range(0, args[0].shape[2], 256)], 2)


def updates_in_place(*args):
    out = delta_by_token(*args)
    args[-2].copy_(args[-1])
    return out


def tiled(x, times, axis):
    return torch.cat([x] * times, axis)


WRONG = {
    "no next state": (
        "delta_rule",
        lambda *a: delta_by_token(*a[:-1], a[-1].clone()),
        "next_state",
    ),
    "state ignored": ("delta_rule", lambda *a: delta_by_token(*a[:-2], 0 * a[-2], a[-1]), "wrong"),
    "tiled heads": ("delta_rule", lambda *a: delta_by_token(*a, spread=tiled), "wrong"),
    "in place": ("delta_rule", updates_in_place, "changed its input state"),
    "no skip": ("ssm_scan", lambda *a: ssm_by_token(*a[:5], 0 * a[5], *a[6:]), "wrong"),
    "chunks apart": ("ssm_scan", forgets_between_chunks, "wrong"),
    "reversed taps": ("conv", lambda x, w, *a: conv_by_torch(x, w.flip(1), *a), "wrong"),
}


@pytest.mark.parametrize("bug", WRONG)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_check_fails_a_wrong_kernel(bug, dtype):
    op, kernel, words = WRONG[bug]
    kernels.register(op, "mine")(kernel)
    failures = kernels.check("mine", dtype=dtype, device="cpu").failures
    assert failures
    assert words in failures[0].detail
