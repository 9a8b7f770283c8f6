"""Traces of mixtures of experts, hybrids, Gemma 4 and latent attention."""

import cProfile

import pytest
import torch
from pandas.testing import assert_frame_equal

import llmlab
from llmlab.inspect.tracing import keeping, plots
from llmlab.inspect.tracing.trace import trace_record
from llmlab.models.model import engine_of
from llmlab.placement.units import describe_unit
from tests.inspect.pictures import texts
from tests.support import GRANITE, MIXED_LAYOUTS, edit_weight, load, plant, tiny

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


def test_a_fused_pass_costs_no_python_for_each_site():
    def calls_in_a_pass(model):
        calls = []
        for length in (3, 3, 4):  # the first run records the tape
            with cProfile.Profile() as profile:
                llmlab.trace(model, "hello", max_new_tokens=length, stop_at_eos=False)
            calls.append(sum(e.callcount for e in profile.getstats() if "inspect/" in str(e.code)))
        return calls[2] - calls[1]

    few, many = (tiny(layout, kernels="numba") for layout in ("qwen3_moe", "qwen3_5_moe"))
    assert len(many.sites) > len(few.sites) + 50
    assert calls_in_a_pass(many) == calls_in_a_pass(few) > 0


def test_keep_counts_a_state_once_for_each_pass():
    model, site, prompt = tiny("qwen3_5_moe"), "blocks.0.delta.state", "a long prompt"
    needed = llmlab.trace(model, prompt, max_new_tokens=3, keep=site)[site].nbytes
    program = engine_of(model).program
    assert keeping.check_room([site], program, 1, len(prompt) + 2, 3) == needed


def test_the_plot_shows_each_experts_load():
    model = tiny("deepseek_v3")
    run = llmlab.trace(model, PROMPTS, max_new_tokens=3)
    for row, tokens in ((None, 17), (0, 4)):
        routing = run.routing if row is None else run.routing[run.routing.row == row]
        counts = routing.groupby(["block", "expert"]).size().unstack(fill_value=0)
        counts = counts.reindex(columns=range(12), fill_value=0)
        figure = run.plot("experts", row=row)
        shown = figure.axes[0].images[0].get_array()
        assert (shown.filled(0) * tokens).round().tolist() == counts.values.tolist()
        assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["1", "2", "3"]
        assert f"chosen by {counts.values.max()} of {tokens} tokens" in texts(figure)
    with pytest.raises(llmlab.LlmlabError, match="has no experts"):
        llmlab.trace(tiny(), "hi").plot("experts")


def test_the_plot_marks_a_failing_expert_and_a_tokens_experts():
    model = tiny("deepseek_v3", kernels="eager")
    with model.hook("blocks.2.moe.pre", plant((0, 1, 3, 0), torch.nan)):
        run = llmlab.trace(model, "hello")  # attention spreads it to every token of block 3
    shares = (figure := run.plot("experts")).axes[0].images[0].get_array()
    assert shares.mask.all(1).tolist() == [False, False, True]
    assert "Tokens routed on NaN are left out" in texts(figure).replace("\n", " ")
    token, onset = plots.picture(trace_record(run), "experts", token=1).axes[0].lines
    assert onset.get_xydata().tolist() == [[run.onset.expert, 1]]
    rows = run.routing[run.routing.token == 1]
    assert (
        token.get_xydata().tolist()
        == rows.assign(y=rows.block - 1)[["expert", "y"]].values.tolist()
    )


@pytest.mark.parametrize(
    ("block", "experts"), [("cpu", "disk"), ("t4", "cpu"), ("cpu", "t4"), ("t4", "disk->t4")]
)
def test_experts_on_their_own_device(block, experts):
    model, t4 = tiny("qwen3_5_moe", kernels="eager"), llmlab.SimulatedDevice("t4", "1GiB")
    expected = llmlab.trace(model, PROMPTS, max_new_tokens=2)
    devices = {"cpu": "cpu", "disk": "disk", "t4": t4, "disk->t4": ("disk", t4)}
    model.place({"*": devices[block], "1-.experts": devices[experts]})
    run = llmlab.trace(model, PROMPTS, max_new_tokens=2)
    assert_frame_equal(run.routing, expected.routing)
    assert_frame_equal(
        run.stats[["site", "absmax", "rms"]], expected.stats[["site", "absmax", "rms"]]
    )
    where = run.stats[run.stats.step == 0].set_index("site").device
    assert where[["blocks.0.moe.pre", "blocks.1.mlp.pre"]].tolist() == [block, block]
    assert where["blocks.1.moe.pre"] == run.costs.experts_device[1] == experts
    on_disk = 3 * 3 * 8 * 40 * 96 * 4 * experts.startswith("disk")
    assert expected.costs.resident_bytes.sum() - run.costs.resident_bytes.sum() == on_disk

    script = {}
    exec(run.to_code(), script)
    assert script["model"].placement == model.placement

    expert, token = run.routing[run.routing.block == 1].iloc[-1][["expert", "token"]].astype(int)
    name = f"model.layers.1.mlp.experts.{expert}.up_proj.weight"
    edit_weight(model, name, (3, 4), torch.nan)
    onset = llmlab.trace(model, PROMPTS, max_new_tokens=2).onset
    assert (onset.expert, onset.device, onset.cause) == (expert, experts, "weights")
    assert onset.token <= token


@pytest.mark.parametrize("layout", ["nemotron_h", "gemma4"])
def test_a_report_shows_the_failing_unit_and_any_experts(layout, tmp_path):
    model, site = tiny(layout), "layer_proj" if layout == "gemma4" else "blocks.1.moe.out"
    with model.hook(site, plant((..., 1, 0), torch.nan)):
        page = llmlab.trace(model, "hi").report(tmp_path / "report.html").path.read_text()
    assert f"at each site of {describe_unit('embed') if layout == 'gemma4' else 'block 1'}" in page
    assert ("<h2>Experts</h2>" in page) == (layout == "nemotron_h")


@pytest.mark.full
def test_granite_overflows_in_its_first_attention():
    model = load(GRANITE, dtype="float16", kernels="eager")
    run = llmlab.trace(model, "The capital of France is")
    onset = run.onset
    assert (onset.kind, onset.site, onset.token, onset.head) == ("+inf", "blocks.0.attn.qk", 0, 6)
    assert (onset.cause, onset.expert) == ("overflow", None)
    assert onset.value == pytest.approx(108_329, rel=2e-3)  # in float32
    assert run.onsets == [onset]
    assert len(run.routing) == 24 * 8 * run.by_token("embed").absmax.shape[1]
