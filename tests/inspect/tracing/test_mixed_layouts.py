"""Traces of mixtures of experts, hybrids, Gemma 4 and latent attention."""

import pytest
import torch
from pandas.testing import assert_frame_equal

import llmlab
from llmlab.inspect.tracing.trace import trace_record
from tests.support import MIXED_LAYOUTS, plant, tiny

PROMPTS = ["hi", "hello there"]


def routing_from_hooks(model, prompts, steps):
    """The rows that `routing` must have, from an untraced run."""
    seen = {}

    def note(x, site):
        seen.setdefault(site, []).append(x.clone())

    with model.hook(["*.moe.chosen", "*.moe.weights"], note):
        model.generate(prompts, max_new_tokens=steps)
    length, rows = max(map(len, prompts)), []
    for row, prompt in enumerate(prompts):
        for site in (site for site in seen if site.endswith("chosen")):
            chosen, weights = (
                torch.cat(seen[name], 1)[row] for name in (site, site.replace("chosen", "weights"))
            )
            rows += [
                (max(0, token - length + 1), row, token, int(site.split(".")[1]), int(e), float(w))
                for token in range(length - len(prompt), len(chosen))
                for e, w in zip(chosen[token], weights[token], strict=True)
            ]
    return sorted(rows, key=lambda each: each[:4])


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_statistics_are_those_of_the_kept_values(layout):
    model = tiny(layout, dtype="float16")
    run = llmlab.trace(model, PROMPTS, max_new_tokens=3, keep="*")
    assert run.onsets == []
    assert run.token_ids == [g.token_ids for g in model.generate(PROMPTS, max_new_tokens=3)]
    sites, idle = trace_record(run).sites, len(PROMPTS[1]) - len(PROMPTS[0])
    for name in model.sites:
        value, absmax = run[name], run.by_token(name).absmax
        assert set(run.stats.dtype[run.stats.site == name]) == {str(value.dtype)[6:]}
        wanted = value.abs().amax((1, 3) if value.ndim == 4 else 2).float()
        if sites[name].axes == "state":
            assert absmax[:, :-3].isnan().all()
            assert torch.equal(absmax[:, -3:], wanted)
        elif sites[name].axes != "scores":
            assert torch.equal(absmax[:, idle:], wanted[:, idle:]), name


@pytest.mark.parametrize("layout", ["granitemoe", "lfm2_moe", "deepseek_v3"])
@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_routing_lists_each_tokens_experts_and_no_padding(layout, device):
    placement = "cpu" if device == "cpu" else llmlab.SimulatedDevice("t4", "1GiB")
    model = tiny(layout, placement=placement)
    routing = llmlab.trace(model, PROMPTS, max_new_tokens=4).routing
    assert list(routing) == ["step", "row", "token", "block", "expert", "weight"]
    assert list(routing.itertuples(index=False)) == routing_from_hooks(model, PROMPTS, 4)


@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_routing_is_what_the_hooks_left(device):
    placement = "cpu" if device == "cpu" else llmlab.SimulatedDevice("t4", "1GiB")
    model = tiny("granitemoe", placement=placement)
    with model.hook("blocks.1.moe.chosen", plant((..., 0), 5)):
        routing = llmlab.trace(model, "hello", max_new_tokens=2).routing
    assert set(routing[routing.block == 1].groupby("token").expert.first()) == {5}


def test_a_dense_model_has_no_routing():
    routing = llmlab.trace(tiny(), "hi").routing
    assert_frame_equal(routing, llmlab.trace(tiny("granitemoe"), "hi").routing[:0])


@pytest.mark.parametrize("layout", ["qwen3_5_moe", "nemotron_h"])
def test_an_accelerator_gives_the_same_statistics(layout):
    model = tiny(layout, kernels="eager")
    expected = llmlab.trace(model, PROMPTS, max_new_tokens=2)
    model.place(llmlab.SimulatedDevice("t4", "1GiB"))
    run = llmlab.trace(model, PROMPTS, max_new_tokens=2)
    for site in model.sites:
        ours, theirs = (vars(each.by_token(site)) for each in (run, expected))
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0, equal_nan=True)


def test_the_numbers_of_experts_are_no_magnitudes():
    model = tiny("granitemoe", dtype="float16")
    others = [site for site in model.sites if not site.endswith("chosen")]
    with model.hook(others, lambda x, site: x.clamp(-1, 1)):
        run = llmlab.trace(model, "hello")
    assert run.routing.expert.max() > 1
    assert trace_record(run).steps[0].worst.absmax.values.max() == 1
