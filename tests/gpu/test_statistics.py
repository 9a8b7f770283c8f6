"""A trace on a GPU has the statistics and the verdicts of one on the CPU."""

import numpy as np
import pytest
import torch

import llmlab
from llmlab.inspect.records import stats
from llmlab.inspect.tracing import queueing
from llmlab.kernels import eager, masks
from llmlab.kernels.triton import statistics
from tests.support import overflow_qk, tiny


def measured(values, device):
    there = [
        (x.to(device), mask and mask._replace(padding=mask.padding.to(device)))
        for x, mask in values
    ]
    return statistics.measure(there).cpu().numpy()


def test_any_dtype_layout_and_size(gpu_pair_with_kernels):
    noise = torch.randn(2, 2, 3, 1401, generator=torch.Generator().manual_seed(0))
    spoiled = noise.clone()
    spoiled[0, 1, 2, -1], spoiled[1, 0, 0, 0], spoiled[1, 0, 1, 5] = (
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    values = [x.to(dtype).transpose(1, 2) for x in (noise, spoiled) for dtype in statistics.DTYPES]
    values += [noise[:, :, 0] * scale for scale in (1e37, 1e-36, 0)]
    values += [noise[..., 0].half() * 1e-6, torch.full((2, 2, 1), torch.nan)]
    got = measured([(x, None) for x in values], gpu_pair_with_kernels[1])
    for x, measurement in zip(values, got, strict=True):
        wanted = stats.measure(stats.Cells(x if x.ndim == 4 else x[:, None], None))
        np.testing.assert_allclose(measurement[: stats.NAN], wanted[: stats.NAN], rtol=1e-6)
        np.testing.assert_array_equal(measurement[stats.NAN :].sum(0), wanted[stats.NAN :].sum(0))


def test_masked_scores(gpu_pair_with_kernels):
    padding = torch.arange(7) < torch.tensor([[0], [5]])
    seen = masks.visible(masks.distances(3, 7, torch.device("cpu")), padding, 4).expand(2, 2, 3, 7)
    scores = torch.randn(2, 2, 3, 7, generator=torch.Generator().manual_seed(0))
    cases = [
        (torch.nan, False, 0),
        (-torch.inf, True, 0),
        (torch.nan, True, 1),
        (torch.inf, True, 1),
    ]
    values = [
        (scores.masked_fill(~seen, fill), statistics.ScoreMask(padding, 4, applied))
        for fill, applied, _ in cases
    ]
    wanted = stats.measure(stats.Cells(scores * seen, seen))
    for (*_, leaks), got in zip(cases, measured(values, gpu_pair_with_kernels[0]), strict=True):
        np.testing.assert_allclose(got[: stats.NAN], wanted[: stats.NAN], rtol=1e-6)
        np.testing.assert_array_equal(got[stats.NAN], leaks * (~seen).sum((1, 3)))


def test_a_statistics_kernel_that_overlooks_nan_is_not_used(cards_with_kernels, monkeypatch):
    measure = statistics.measure

    def blind(values):
        out = measure(values)
        out[:, stats.NAN] = 0
        return out

    monkeypatch.setattr(statistics, "measure", blind)
    model = tiny(placement="cuda:0", kernels="eager", dtype="float16")
    overflow_qk(model.weights)
    with pytest.warns(UserWarning, match="statistics kernel failed its check on cuda:0"):
        assert llmlab.trace(model, "hello").onset.site == "blocks.2.attn.qk"


@pytest.mark.parametrize("staged", [0, 2**26], ids=["direct", "staged"])
def test_kept_values_and_transfers(gpu_pair, staged, model, monkeypatch):
    monkeypatch.setattr(queueing, "_MOST_STAGED", staged)
    options = {"max_new_tokens": 2, "keep": "*", "stop_at_eos": False}
    model.place({"0": "disk", "2-3": "disk"})  # so that it has the same transfers
    expected = llmlab.trace(model, ["hi", "hello"], **options)
    model.place({"0": gpu_pair[0], "1": f"cpu->{gpu_pair[1]}", "2-3": gpu_pair[1]})
    run = llmlab.trace(model, ["hi", "hello"], **options)
    assert run.onsets == []
    for site in model.sites:
        torch.testing.assert_close(run[site], expected[site], atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(run.stats.rms, expected.stats.rms, rtol=1e-4)
    assert list(run.transfers.bytes) == list(expected.transfers.bytes)


def test_a_transfer_that_changes_a_value_once_is_an_onset(gpu_pair, model, monkeypatch):
    calls, copy = [], torch.Tensor.copy_

    def flaky(dst, src, **options):
        copy(dst, src, **options)
        if dst.is_cuda and dst.shape == (1, 2, 96) and not calls:
            calls.append(dst[0, 1, 7].add_(1))
        return dst

    model.place({"2-": gpu_pair[0]})
    monkeypatch.setattr(torch.Tensor, "copy_", flaky)
    onset = llmlab.trace(model, "hi").onset
    assert (onset.site, onset.cause, onset.channel) == ("blocks.2.transfer", "transfer", 7)


def test_a_nan_that_does_not_come_back_is_no_all_clear(gpu_pair, model, monkeypatch):
    calls = []

    def flaky(x):
        calls.append(1)
        return torch.nn.functional.silu(x) * (torch.nan if len(calls) == 3 else 1)

    model.place(gpu_pair[0])
    monkeypatch.setitem(eager.ACTIVATIONS, "silu", flaky)
    with pytest.raises(llmlab.KernelError, match="finite when the step ran again") as caught:
        llmlab.trace(model, "hi")
    assert caught.value.site == "blocks.2.mlp.post"

    calls.clear()
    with model.hook("*.resid_pre", lambda x, site: None):  # as the error advises
        onset = llmlab.trace(model, "hi").onset
    assert onset.site == "blocks.2.mlp.post"


def test_hooks_and_users_kernels_run_once_even_when_there_is_a_nan(gpu_pair, half):
    calls = []
    overflow_qk(half.weights)
    half.place(gpu_pair[0])
    with half.hook("embed", lambda x, site: calls.append("hook")):
        assert llmlab.trace(half, "hello").onset.site == "blocks.2.attn.qk"
    llmlab.kernels.register("activation", "mine")(
        lambda x, gate: calls.append("kernel") or eager.activation(x, gate)
    )
    half.use_kernels("mine", blocks=0)
    assert llmlab.trace(half, "hello").onset.site == "blocks.2.attn.qk"
    assert calls == ["hook", "kernel"]


def test_a_kernel_may_write_over_what_it_has_reported(gpu_pair):
    @llmlab.kernels.register("attention", "mine")
    def attention(q, k, v, *, scale, tap):
        scores = tap("qk", q @ k.mT).mul_(scale)
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return tap.softmax(scores.masked_fill_(future, -torch.inf)) @ v

    model = tiny("llama_mha", kernels="eager")
    expected = llmlab.trace(model, "hello", keep="*.qk")
    model.use_kernels("mine")
    model.place(gpu_pair[0])
    run, site = llmlab.trace(model, "hello", keep="*.qk"), "blocks.1.attn.qk"
    torch.testing.assert_close(run[site], expected[site], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(run.by_token(site).rms, expected.by_token(site).rms)
