"""Plans for mixtures, hybrids, latent attention and Gemma 4."""

import json
import random

import pytest

import llmlab
from llmlab import OutOfMemoryError, SimulatedDevice
from llmlab.models.planning import plan as planning
from llmlab.models.tiny_configs import CONFIGS
from llmlab.placement.memory import HOST
from tests.support import DTYPES, MIXED_LAYOUTS, random_ids, tiny

# The sizes of Kimi K2: 61 blocks, of which all but the first have 384 experts.
TRILLION = CONFIGS["deepseek_v3"] | {
    "vocab_size": 163840,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 1,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
}
EXPERTS = 384 * 3 * 2048 * 7168 * 2  # the bytes of one block's


@pytest.fixture
def big(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TRILLION))
    return tmp_path


def experts(plan):
    return [plan.placement[f"{block}.experts"] for block in range(1, 61)]


def test_attention_stays_on_the_gpu_and_experts_spill_to_the_cpu_and_then_the_disk(big):
    plan = llmlab.plan(big, memory={"cuda:0": "141GiB", "cpu": "512GiB"})
    assert set(plan.placement.values()) == {"cuda:0"}
    assert experts(plan) == ["disk"] * 42 + ["cpu"] * 15 + ["cuda:0"] * 3
    usage = plan.usage
    assert usage.weights[["cpu", "disk"]].tolist() == [15 * EXPERTS, 42 * EXPERTS]
    assert usage.cache.tolist() == [61 * 2048 * (512 + 64) * 2, 0, 0]
    assert (usage.budget - usage.total).between(0, EXPERTS).all()
    assert llmlab.to_llama_cpp(plan) == ["-ngl", "62", "-ts", "62", "--n-cpu-moe", "58"]
    assert "'1-42.experts': 'disk', '43-57.experts': 'cpu'" in repr(plan)


@pytest.mark.parametrize("balance", [False, True])
def test_several_gpus_keep_as_many_experts_as_they_can(big, balance):
    memory = {"cuda:0": "80GiB", "cuda:1": "80GiB", "cuda:2": "80GiB", "cpu": "2TiB"}
    plan = llmlab.plan(big, memory=memory, balance=balance)
    assert experts(plan) == ["cpu"] * 55 + ["cuda:0"] + ["cuda:1"] * 2 + ["cuda:2"] * 2
    assert llmlab.to_llama_cpp(plan)[-2:] == ["--n-cpu-moe", "56"]


def test_blocks_leave_the_gpu_only_when_no_expert_is_left_on_it(big):
    plan = llmlab.plan(big, memory={"cuda:0": "16GiB", "cpu": "128GiB"})
    assert (plan.placement[0], plan.placement[60]) == ("cuda:0", "cpu")
    assert set(experts(plan)) == {"cpu", "disk"}
    assert (plan.usage.total <= plan.usage.budget).all()


def test_without_a_gpu_experts_are_the_first_to_stay_on_disk(big):
    plan = llmlab.plan(big, memory={"cpu": "128GiB"})
    assert set(plan.placement.values()) == {"cpu"}
    assert experts(plan) == ["disk"] * 58 + ["cpu"] * 2
    assert not llmlab.plan(big, memory={"cpu": "3TiB"}).placement.parts


def test_experts_that_have_nowhere_to_go(big):
    with pytest.raises(OutOfMemoryError, match='add "cpu"'):
        llmlab.plan(big, memory={"cuda:0": "141GiB"})
    with pytest.raises(OutOfMemoryError, match=r"disk is .* short"):
        llmlab.plan(big, memory={"cuda:0": "141GiB", "cpu": "512GiB", "disk": 0})
    with pytest.raises(llmlab.LlmlabError, match="placement uses cuda:1"):
        llmlab.plan(big, memory={"cpu": "3TiB"}, placement={"5.experts": "cuda:1"})


def test_a_device_that_cannot_run_experts_keeps_the_rest_of_their_blocks():
    device = SimulatedDevice("a", "1GiB", lacks=["expert_linear"])
    with pytest.warns(UserWarning, match="lacks expert_linear"):
        plan = llmlab.plan(tiny("gpt_oss").path, memory={device: "1GiB", "cpu": "1GiB"}, context=8)
    assert repr(plan.placement) == "{'*': 'a (simulated)', '*.experts': 'cpu'}"


def test_a_plan_with_experts_of_ones_own_is_written_out_as_code():
    placement = {"1-2.experts": "disk"}
    plan = llmlab.plan(tiny("gpt_oss").path, memory={"cpu": "1GiB"}, context=8, placement=placement)
    exec(plan.to_code(), made := {})
    assert made["model"].placement.parts == {"1.experts": "disk", "2.experts": "disk"}


def test_auto_spills_experts_and_warns_of_the_disk(monkeypatch):
    model, device = tiny("granitemoe"), SimulatedDevice("a", "1GiB")
    options = {"memory": {"cpu": "1GiB"}, "attention": "sdpa"}
    total = int(llmlab.plan(model.path, **options).usage.total.iloc[0])
    monkeypatch.setattr(planning, "machine_budgets", lambda _: {device: total - 1, HOST: total})
    model.place("auto")
    assert (set(model.placement.values()), model.placement.parts) == ({"a"}, {"0.experts": "cpu"})
    monkeypatch.setattr(planning, "machine_budgets", lambda _: {HOST: total - 1})
    with pytest.warns(UserWarning, match=r"so 0(-\d)?\.experts stay on disk"):
        model.place("auto")
    assert set(model.placement.values()) == {"cpu"}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_the_plan_is_what_is_then_allocated(layout, backend, streamed):
    rng, source = random.Random(f"{layout}{backend}{streamed}"), tiny(layout)
    context, batch = rng.choice([24, 70, 200]), rng.randint(1, 3)
    devices = a, b, c = [SimulatedDevice(name, "1GiB") for name in "abc"]
    placement = {"embed,0-1": a, "2-,head": ("cpu", b) if streamed else b}
    if "1.experts" in source.placement:
        placement["0-2.experts"] = ("disk", c) if streamed else c
    plan = llmlab.plan(
        source.path,
        memory=devices,
        placement=placement,
        dtype=rng.choice(DTYPES[streamed:]),
        context=context,
        batch=batch,
        attention="eager" if backend == "eager" else "sdpa",
    )
    model = llmlab.load(source.path, placement=plan, kernels=backend)
    usage = plan.usage.loc[["a", "b", "c"]]
    assert [device.used for device in devices] == usage.weights.tolist()
    prompts = ["x" * (context - 2 - 3 * row) for row in range(batch)]
    stream = model.stream(prompts, max_new_tokens=2, stop_at_eos=False)
    next(stream)
    assert [device.used for device in devices] == (usage.weights + usage.cache).tolist()
    list(stream)
    llmlab.trace(model, random_ids(batch, context), max_new_tokens=0)
    for device, total in zip(devices, usage.total, strict=True):
        assert device.peak <= total, device
