import json
import random
import re
from itertools import groupby

import pytest

import llmlab
from llmlab import LlmlabError, OutOfMemoryError, SimulatedDevice
from llmlab.placement import memory
from llmlab.sizes import parse_size
from tests.support import DTYPES, layouts_with, random_ids, tiny

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "torch_dtype": "float16",
}
GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_head": 12, "n_layer": 12}


@pytest.fixture
def big(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


def order(plan):
    return [device for device, _ in groupby(plan.placement.values())]


def test_a_70b_model_from_its_config_alone(big):
    plan = llmlab.plan(big, memory={"cuda:1": "24GiB", "cuda:0": "24GiB", "cpu": "32GiB"})
    usage = plan.usage
    assert order(plan) == list(usage.index) == ["cuda:1", "cuda:0", "cpu", "disk"]
    assert list(usage.columns) == ["weights", "cache", "working", "total", "budget"]
    assert usage.weights.sum() == 2 * 68_976_648_192
    assert usage.cache.sum() == 80 * 2 * 8 * 128 * 2048 * 2
    assert (usage.total == usage.weights + usage.cache + usage.working).all()
    one_block = 1_711_308_800 + 2 * 8 * 128 * 2048 * 2
    assert (usage.budget - usage.total).between(0, one_block).all()


def test_balance_fills_gpus_to_the_same_share(big):
    memory = {"cuda:0": "80GiB", "cuda:1": "80GiB", "cuda:2": "40GiB", "cpu": "99GiB"}
    assert order(llmlab.plan(big, memory=memory)) == ["cuda:0", "cuda:1"]
    usage = llmlab.plan(big, memory=memory, balance=True).usage
    shares = (usage.total / usage.budget).tolist()
    assert max(shares[:3]) - min(shares[:3]) < 0.05
    assert shares[3] == 0


def test_the_cache_and_the_logits_are_counted(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT2))
    plan = llmlab.plan(tmp_path, memory={"cpu": "16GB"}, batch=8)
    assert (plan.context, plan.dtype) == (1024, "float32")
    usage = plan.usage.loc["cpu"]
    assert (usage.weights, usage.cache) == (497_759_232, 603_979_776)
    assert usage.working > 8 * 1024 * 50257 * 4
    with pytest.raises(OutOfMemoryError):
        llmlab.plan(tmp_path, memory={"cuda:0": "1GB"}, batch=8)


def test_what_cannot_fit_says_by_how_much(big):
    needed = int(llmlab.plan(big, memory={"cuda:0": "1TiB"}).usage.total.iloc[0])
    assert order(llmlab.plan(big, memory={"cuda:0": needed})) == ["cuda:0"]
    with pytest.raises(OutOfMemoryError, match=r"cuda:0 is 3\.00 GiB short"):
        llmlab.plan(big, memory={"cuda:0": needed - 3 * 2**30}, attention="eager")
    with pytest.raises(OutOfMemoryError, match=r"even with weights on disk\. cpu is .* short"):
        llmlab.plan(big, memory={"cpu": "1GiB"})
    with pytest.raises(OutOfMemoryError, match=r"disk is .* short"):
        llmlab.plan(big, memory={"cpu": "64GiB", "disk": 0})


@pytest.mark.parametrize(("layout", "attention"), layouts_with("eager", "sdpa"))
def test_the_plan_is_what_is_then_allocated(layout, attention):
    rng, folder = random.Random(layout + attention), tiny(layout).path
    context, batch = rng.choice([24, 70, 300]), rng.randint(1, 3)
    options = {
        "dtype": rng.choice(DTYPES),
        "context": context,
        "batch": batch,
        "attention": attention,
    }
    whole = llmlab.plan(folder, memory={"cpu": "1TiB"}, **options).usage.loc["cpu"]
    size = int(whole.working + (whole.weights + whole.cache) * rng.uniform(0.4, 0.7))
    devices = [SimulatedDevice(name, size) for name in "ab"]
    plan = llmlab.plan(folder, memory={**dict.fromkeys(devices, size), "cpu": "1GiB"}, **options)
    assert order(plan)[:2] == ["a", "b"]

    model = llmlab.load(folder, placement=plan, dtype=options["dtype"], kernels=attention)
    usage = plan.usage.loc[["a", "b"]]
    assert [device.used for device in devices] == usage.weights.tolist()
    prompts = ["x" * (context - 2 - 3 * row) for row in range(batch)]
    stream = model.stream(prompts, max_new_tokens=2, stop_at_eos=False)
    next(stream)
    assert [device.used for device in devices] == (usage.weights + usage.cache).tolist()
    list(stream)
    llmlab.trace(model, random_ids(batch, context), max_new_tokens=0)
    assert all(device.peak <= total for device, total in zip(devices, usage.total, strict=True))


def test_a_plan_brings_its_dtype_to_load_and_refuses_another(model):
    plan = llmlab.plan(model.path, memory={"cpu": "1GiB"}, dtype="float16", context=8)
    assert set(llmlab.load(model.path, placement=plan).settings.dtypes.values()) == {"float16"}
    with pytest.raises(LlmlabError, match=r"made for float16.*float32"):
        model.place(plan)


def test_auto_plans_on_the_free_memory(monkeypatch):
    model = tiny("llama_mha")
    total = int(
        llmlab.plan(model.path, memory={"cpu": "1GiB"}, attention="sdpa").usage.total.iloc[0]
    )
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    monkeypatch.setattr(memory, "host_available", lambda: int((total - 500_000) / 0.9))
    assert model.place("auto").units == []  # what it holds counts as free
    with pytest.warns(UserWarning, match="stay on disk"):
        placement = llmlab.load(model.path).placement
    assert (placement["embed"], placement["head"]) == ("cpu", "disk")


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "sys/fs/cgroup/pod/app/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "9000\n",
            "sys/fs/cgroup/pod/memory.current": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 4000\nactive_file 300\ninactive_file 700\n",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/x\n4:memory:/docker/unmounted\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "total_active_file 0\ntotal_inactive_file 1000\n",
        },
    ],
    ids=["cgroup-2", "cgroup-1"],
)
def test_a_containers_limit_is_respected(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.host_available(tmp_path) == 5000


@pytest.mark.parametrize(
    ("size", "expected"),
    [("16GiB", 16 * 2**30), ("16 gb", 16 * 10**9), ("1.5MiB", 3 * 2**19), (" 7 ", 7), (2e3, 2000)],
)
def test_sizes(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": "16GiB"}, "must map devices"),
        ({"memory": {}}, "device that computes"),
        ({"memory": {"gpu": 1}}, "Unknown device"),
        ({"memory": {"cuda": 1, "cuda:0": 1}}, "twice"),
        ({"memory": {"cpu": "1,5GB"}}, "not a size"),
        ({"memory": {"cpu->cuda:0": 1}}, "two memories"),
        ({"memory": {SimulatedDevice("t4", 1): 2}}, "cannot be given"),
        ({"memory": {"cpu": 1}, "context": 0}, "context"),
        ({"memory": {"cpu": 1}, "attention": "flash"}, "Unknown backend"),
    ],
)
def test_bad_plans(big, options, words):
    with pytest.raises(LlmlabError, match=words):
        llmlab.plan(big, **options)


@pytest.mark.parametrize("lack", ["float16", "rope", "linear:float16", "copy", "copy:float16"])
def test_a_plan_loads_whatever_its_devices_lack(model, lack):
    options = {"dtype": "float16", "context": 8}
    size = llmlab.plan(model.path, memory={"cpu": "1GiB"}, **options).usage.total.iloc[0] * 3 // 4
    old = SimulatedDevice("old", size, lacks=lack)
    with pytest.warns(UserWarning, match=r"Passed over: old \(simulated\) lacks"):
        plan = llmlab.plan(model.path, memory={old: size, "cpu": "1GiB"}, **options)
    assert llmlab.load(model.path, placement=plan)("hi").isfinite().all()
    with pytest.raises(llmlab.UnsupportedError, match="lacks"):
        llmlab.plan(model.path, memory=[old, SimulatedDevice("new", size)], **options)


def test_a_refusal_says_what_would_fit_and_it_does(big):
    options = {"memory": {"cuda:0": "155GiB"}, "context": 4096, "batch": 4, "attention": "eager"}
    with pytest.raises(OutOfMemoryError, match="Working memory is the cause") as error:
        llmlab.plan(big, **options)
    found = re.search(r"at most ([\d,]+) tokens, or with a batch of at most (\d)", str(error.value))
    for name, most in zip(("context", "batch"), found.groups(), strict=True):
        most = int(most.replace(",", ""))
        assert order(llmlab.plan(big, **options | {name: most})) == ["cuda:0"]
        with pytest.raises(OutOfMemoryError):
            llmlab.plan(big, **options | {name: most + 1})


def test_a_placement_of_ones_own_is_sized_and_checked(big):
    memory = {"cuda:0": "24GiB", "cpu": "256GiB"}
    plan = llmlab.plan(big, memory=memory, placement={"70-79": "cuda:0"})
    assert order(plan) == ["cpu", "cuda:0", "cpu"]
    assert plan.usage.weights["cuda:0"] == 10 * 1_711_308_800
    with pytest.raises(OutOfMemoryError, match="cuda:0 would need"):
        llmlab.plan(big, memory=memory, placement="cuda:0")
    with pytest.raises(LlmlabError, match="uses cuda:1"):
        llmlab.plan(big, memory=memory, placement={0: "cuda:1"})


TWO_CARDS = {"memory": {"cuda:0": "80GiB", "cuda:1": "80GiB"}, "context": 4096, "batch": 4}


@pytest.mark.parametrize("placement", ["auto", {"*": "cuda:1", "embed,0-39": "cuda:0"}])
def test_a_plan_is_for_fused_attention_where_eager_cannot_fit(big, placement):
    with pytest.warns(UserWarning, match="this plan is for fused attention"):
        plan = llmlab.plan(big, **TWO_CARDS, placement=placement)
    asked = llmlab.plan(big, **TWO_CARDS, placement=placement, attention="sdpa")
    assert plan == asked
    assert plan.usage.equals(asked.usage)
    assert "with fused attention" in repr(plan)
    assert 'attention="sdpa"' in plan.to_code()
    with pytest.raises(OutOfMemoryError, match="or with fused attention"):
        llmlab.plan(big, **TWO_CARDS, placement=placement, attention="eager")


def test_a_plan_is_for_eager_where_that_fits_and_fails_where_nothing_does(big):
    short = TWO_CARDS | {"context": 512}
    plan = llmlab.plan(big, **short)
    assert plan.usage.equals(llmlab.plan(big, **short, attention="eager").usage)
    assert "fused" not in repr(plan)
    with pytest.raises(OutOfMemoryError, match="These sizes are for fused attention"):
        llmlab.plan(big, **TWO_CARDS | {"batch": 64})
