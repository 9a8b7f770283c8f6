"""The tools on a hybrid mixture whose experts are apart from their blocks, in each possible way."""

import pytest
import torch

import llmlab
from tests.support import MIXED_LAYOUTS, assert_logits_match, edit_weight, tiny, use

PROMPT = ["hi", "hello"]


@pytest.fixture
def apart(gpu_pair):
    first, second = gpu_pair
    blocks = {"embed,0-2": first, "3": "cpu", "head": second}
    experts = ["cpu", f"cpu->{first}", f"disk->{second}", second]
    return blocks | {f"{block}.experts": device for block, device in enumerate(experts)}


@pytest.fixture
def hybrid(apart):
    return tiny("qwen3_5_moe", placement=apart)


def logits(model):
    options = {"max_new_tokens": 2, "keep": "logits", "stop_at_eos": False}
    return llmlab.trace(model, PROMPT, **options)["logits"][:, 3:]


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_each_layout_runs_on_the_cards(layout, gpu_pair):
    model = tiny(layout, kernels="eager")
    expected = logits(model)
    model.use_kernels("auto")
    model.place({"embed,0-1": gpu_pair[0], "2": f"cpu->{gpu_pair[1]}", "3": f"disk->{gpu_pair[0]}"})
    assert_logits_match(logits(model), expected)


def test_running_and_moving(hybrid, apart, gpu_pair):
    expected, ids = tiny("qwen3_5_moe").generate("hi", max_new_tokens=4).token_ids, []
    changes = [{"*.experts": "disk", "0": gpu_pair[1]}, {"*.experts": None}, apart, "cpu"]
    for token, change in zip(hybrid.stream("hi", max_new_tokens=4), changes, strict=True):
        ids.append(token.token_id)
        hybrid.place(change)
    assert ids == expected


def test_kernels_are_bound_for_the_device_that_runs_them(gpu_pair):
    model = tiny("deepseek_v3", placement={"*": gpu_pair[0], "*.experts": "cpu"})
    backends = llmlab.trace(model, "hi").stats.set_index("site")[["backend", "device"]]
    assert backends.loc["blocks.3.moe.post"].tolist() == ["numba", "cpu"]
    assert backends.backend["blocks.3.mlp.post"] != "numba"
    assert "its experts are on cpu, with numba for activation" in model.kernels.notes[3]
    with pytest.raises(llmlab.UnsupportedError, match=f"on {gpu_pair[0]}"):
        model.use_kernels("numba", op="activation")


def test_only_streamed_experts_are_pinned(cards):
    model = tiny("granitemoe", placement={"*": "cuda:0", "1.experts": "cpu->cuda:0"})
    model("hi")
    assert len(cards.pinned) == 3
    model.place({"1.experts": "cpu"})
    model("hi")
    assert not cards.pinned


@pytest.mark.parametrize("block", range(4))
def test_tracing_and_zooming(hybrid, block, tmp_path):
    routing = llmlab.trace(hybrid, PROMPT).routing
    assert routing.expert.equals(llmlab.trace(tiny("qwen3_5_moe"), PROMPT).routing.expert)
    expert = int(routing[routing.block == block].expert.iloc[0])
    name = next(n for n in hybrid.weights if f".{block}.mlp.experts." in n and "down_proj" in n)
    if hybrid.weights[name].ndim == 3:
        edit_weight(hybrid, name, (expert, 1, 2), torch.nan)
    else:
        edit_weight(hybrid, name.replace("experts.0.", f"experts.{expert}."), (1, 2), torch.nan)

    run = llmlab.trace(hybrid, PROMPT, max_new_tokens=2, keep="*")
    onset, device = run.onset, hybrid.placement[f"{block}.experts"]
    assert (onset.site, onset.expert) == (f"blocks.{block}.moe.out", expert)
    assert (onset.cause, onset.device) == ("weights", device)
    run.save(tmp_path / "run.safetensors")
    assert llmlab.load_trace(tmp_path / "run.safetensors").settings == hybrid.settings
    assert llmlab.zoom(hybrid, run, block).differs is None


@pytest.mark.parametrize("block", [0, 2, 3])
def test_comparing(hybrid, block):
    if block == 0:
        assert llmlab.compare(hybrid, PROMPT, max_new_tokens=2).passed
    use(hybrid, "expert_linear", lambda *a: 1.1 * llmlab.kernels.get("expert_linear")(*a), block)
    fault = llmlab.compare(hybrid, PROMPT, max_new_tokens=2).first
    assert (fault.site, fault.cause) == (f"blocks.{block}.moe.pre", "kernel")
    assert fault.device == hybrid.placement[f"{block}.experts"]


def test_repairing(hybrid):
    hybrid.cast("float16")
    for name in hybrid.weights:
        if ".0.mlp.experts." in name:
            hybrid.weights[name] *= 1e-3 if "down_proj" in name else 400
    assert llmlab.trace(hybrid, "hello").onset.site == "blocks.0.moe.post"
    room = llmlab.headroom(hybrid, "hello")
    assert "blocks.0.moe.post" in list(room[room.used > 1].site)
    proposal = llmlab.repair(hybrid, "hello", max_new_tokens=2, progress=False)
    assert proposal.settings.placement == hybrid.placement
    hybrid.apply(proposal.settings)
    assert llmlab.trace(hybrid, "hello", max_new_tokens=2).onset is None


def test_the_lab(hybrid):
    pytest.importorskip("anywidget", reason="the tests of a real GPU need no Jupyter")
    lab = llmlab.Lab(hybrid, "hello")
    try:
        lab.wait()
        hybrid.place({"*.experts": "disk"})
        lab.wait()
        assert lab.trace.onset is None
        assert lab.trace.settings.placement["3.experts"] == "disk"
    finally:
        lab.close()
