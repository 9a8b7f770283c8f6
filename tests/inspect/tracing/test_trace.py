import gc
import weakref

import pytest
import torch
from pandas.testing import assert_frame_equal

import llmlab
from llmlab import LlmlabError, OutOfMemoryError
from llmlab.models.model import engine_of
from tests.support import DTYPES, layouts_with, plant, random_ids, tiny


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("layout", "backend"), layouts_with("eager", "sdpa", "numba"))
def test_traced_equals_untraced_bit_for_bit(layout, dtype, backend):
    model, prompts, untraced = tiny(layout, dtype=dtype, kernels=backend), ["a", "longer"], []
    options = {"max_new_tokens": 3, "temperature": 0.8, "seed": 1}
    with model.hook("logits", lambda x, site: untraced.append(x)):
        generations = model.generate(prompts, **options)
    run = llmlab.trace(model, prompts, keep="*", **options)
    assert torch.equal(run["logits"], torch.cat(untraced, 1))
    assert torch.equal(run["logits", 0], model(prompts))
    assert run.text == [generation.text for generation in generations]


def test_statistics_are_those_of_the_kept_values(model):
    run = llmlab.trace(model, ["ab", "hello"], max_new_tokens=3, keep="*")
    table = run.stats.set_index(["step", "site"])
    causal = torch.ones(7, 7, dtype=torch.bool).tril()
    for site in model.sites:
        kept, stats = run[site].double(), run.by_token(site)
        assert stats.absmax.shape == (2, 7)
        assert stats.absmax[0, :3].tolist() == [0, 0, 0]  # padding
        prompt_values = []
        for row, token in [(0, t) for t in range(3, 7)] + [(1, t) for t in range(7)]:
            values = kept[row, ..., token, :]
            if site.endswith(("qk", "scores", "pattern")):
                values = values[:, causal[token] & (torch.arange(7) >= 3 * (row == 0))]
            assert stats.absmax[row, token] == values.abs().max()
            assert stats.rms[row, token].item() == pytest.approx(
                values.square().mean().sqrt().item(), rel=1e-5
            )
            prompt_values += [values.flatten()] * (token < 5)
        whole = torch.cat(prompt_values)
        assert table.rms[0, site] == pytest.approx(whole.square().mean().sqrt().item(), rel=1e-5)
        assert table.absmax[0, site] == whole.abs().max()


def test_the_stats_table(model):
    model.place({"3": "disk"})
    stats = llmlab.trace(model, "hi", max_new_tokens=2).stats
    columns = "step site block op backend device dtype absmax rms nan inf seconds"
    assert list(stats.columns) == columns.split()
    assert stats.site.tolist() == model.sites * 2
    row = stats[stats.site == "blocks.3.ln1"].iloc[1]
    assert row.tolist()[:7] == [1, "blocks.3.ln1", 3, "rms_norm", "eager", "disk", "float32"]
    assert row.seconds > 0


def test_statistics_cover_the_finite_values_and_cannot_overflow(model):
    values = torch.tensor([torch.nan, torch.nan, torch.inf, -torch.inf] + [3e38] * 253)
    with model.hook("logits", plant((0, 1), values)):
        run = llmlab.trace(model, "hi")
    stats = run.by_token("logits")
    assert (stats.nan.tolist(), stats.posinf.tolist(), stats.neginf.tolist()) == (
        [[0, 2]],
        [[0, 1]],
        [[0, 1]],
    )
    assert stats.absmax[0, 1].item() == stats.rms[0, 1].item() == pytest.approx(3e38)
    assert run.stats.iloc[-1][["nan", "inf"]].tolist() == [2, 2]
    assert run.stats.rms.iloc[-1] == pytest.approx(3e38 * (253 / 510) ** 0.5)


def test_kept_attention_joins_into_one_causal_matrix(model):
    sites = ["blocks.1.attn.scores", "blocks.1.attn.pattern"]
    run = llmlab.trace(model, "hello", max_new_tokens=4, keep=sites)
    whole = llmlab.trace(model, torch.tensor([[*b"hello", *run.token_ids[:-1]]]), keep=sites)
    for site in sites:
        torch.testing.assert_close(run[site], whole[site])


def test_a_kept_value_is_safe_from_a_later_hook(model):
    with model.hook("blocks.1.resid_pre", lambda x, site: x.zero_()):
        run = llmlab.trace(model, "hi", keep=["blocks.0.resid_post", "blocks.1.resid_pre"])
    assert run["blocks.0.resid_post"].any()
    assert not run["blocks.1.resid_pre"].any()


def test_changes_during_the_run_are_recorded_by_step(model):
    before, steps = model.settings, iter(range(9))

    def change(x, site):
        if next(steps) == 1:
            model.use_kernels("sdpa")
            model.cast("bfloat16", "2-")

    with model.hook("blocks.0.ln1", change):
        run = llmlab.trace(model, "hi", max_new_tokens=4, keep=["blocks.3.attn.qk", "blocks.3.ln1"])
    assert (run.settings, run.changes) == (before, {2: model.settings})
    z = run.stats[run.stats.site == "blocks.3.attn.z"]
    assert z.backend.tolist() == ["eager", "eager", "sdpa", "sdpa"]
    assert z.dtype.tolist() == ["float32", "float32", "bfloat16", "bfloat16"]
    assert run["blocks.3.ln1"].shape == (1, 5, 96)
    assert run.by_token("blocks.3.attn.qk").absmax.isnan().tolist() == [[False] * 3 + [True] * 2]
    assert run["blocks.3.attn.qk", 1].shape == (1, 6, 1, 3)
    with pytest.raises(LlmlabError, match=r"only at the steps \[0, 1\]"):
        run["blocks.3.attn.qk"]


def test_a_keep_that_cannot_fit_is_refused_beforehand(model):
    """4 blocks × 1,024 rows × 6 heads × 2,048² cells × 4 bytes, for each of three sites."""
    with (
        model.hook("embed", lambda x, site: pytest.fail("the model ran")),
        pytest.raises(OutOfMemoryError, match=r"keep would take 1\.12 TiB"),
    ):
        llmlab.trace(model, random_ids(1024, 2048), keep=["*.qk", "*.scores", "*.pattern"])


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda m: llmlab.trace(m, "hi", keep="logit"), "Did you mean 'logits'"),
        (lambda m: llmlab.trace(m, "hi", temprature=1), "Did you mean 'temperature'"),
        (lambda m: llmlab.trace("gpt2", "hi"), "llmlab.load"),
        (lambda m: llmlab.trace(m, "hi")["logits"], 'keep="logits"'),
        (lambda m: llmlab.trace(m, "hi").by_token("blocks.0.attn.qk"), "use_kernels"),
        (lambda m: llmlab.trace(m, "hi").by_token("*.ln1"), "matches 4 sites"),
        (lambda m: llmlab.trace(m, "hi").plot("overveiw"), "Did you mean 'overview'"),
        (lambda m: llmlab.trace(m, "hi").plot(row=1), "row"),
    ],
)
def test_bad_requests(ask, words):
    with pytest.raises(LlmlabError, match=words):
        ask(tiny())


def test_a_trace_does_not_keep_its_model_alive():
    model = tiny()
    run, weight = (
        llmlab.trace(model, "hi"),
        weakref.ref(next(iter(engine_of(model).residency.tensors.values()))),
    )
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert run.onset is None


@pytest.mark.slow
def test_memory_is_flat_over_200_traces_without_the_cycle_collector(model):
    device = llmlab.SimulatedDevice("t4", "1GiB")
    model.place({"0": device, "1": ("disk", device)})
    model.use_kernels("numba", blocks="2-")

    def run(index):
        with model.hook("blocks.0.ln1", plant((0, 0, 0), torch.nan if index % 2 else 0.0)):
            llmlab.trace(model, "hi", max_new_tokens=2, keep="*")

    def live_tensors():
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    run(0), run(1), gc.collect(), gc.disable()
    try:
        before = live_tensors(), device.used
        for index in range(200):
            run(index)
        assert (live_tensors(), device.used) == before
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_measuring_in_chunks_gives_the_same_statistics(model, monkeypatch):
    def table():
        with model.hook("blocks.3.attn.v", plant((1, 0, 5, 0), torch.inf)):
            return llmlab.trace(model, ["abc", "a longer one"]).stats.drop(columns="seconds")

    whole = table()
    monkeypatch.setattr("llmlab.inspect.records.stats.CHUNK", 500)
    assert_frame_equal(table(), whole, rtol=1e-6)
