import bisect
import itertools
import re
import shlex

import pytest
import transformers

import llmlab
from llmlab import LlmlabError, SimulatedDevice
from llmlab.placement.llama_cpp import llama_cpp_command
from tests.support import LAYOUTS, MIXED_LAYOUTS, assert_logits_match, random_ids, tiny

A, B = SimulatedDevice("a", "1GiB"), SimulatedDevice("b", "1GiB")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_accelerate_takes_our_device_map_and_we_take_it_back(layout, tmp_path):
    model, ids = tiny(layout, placement={"1-2": "disk"}), random_ids(1, 7)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        model.path, device_map=llmlab.to_device_map(model), offload_folder=tmp_path
    )
    offloaded = {name for name, p in theirs.named_parameters() if p.is_meta}
    assert offloaded == {name for name in model.weights if ".1." in name or ".2." in name}
    assert_logits_match(theirs(ids).logits.detach(), model(ids))
    assert llmlab.from_device_map(theirs.hf_device_map, model.path) == model.placement


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_a_mixed_models_device_map_covers_each_of_its_modules(layout, tmp_path):
    model, ids = tiny(layout, placement={"1-2": "disk"}), random_ids(1, 7)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        model.path,
        device_map=llmlab.to_device_map(model),
        offload_folder=tmp_path,
        experts_implementation="eager",
    )
    for name, weight in theirs.named_parameters():
        assert weight.is_meta == bool(re.search(r"layers\.[12]\.", name)), name
    assert_logits_match(theirs(ids).logits.detach(), model(ids))
    assert llmlab.from_device_map(theirs.hf_device_map, model.path) == model.placement


def test_experts_in_a_device_map():
    model = tiny("qwen3_moe", placement={"2.experts": "disk"})
    with pytest.raises(LlmlabError, match="experts of block 2 are on disk"):
        llmlab.to_device_map(model)
    device_map = {"": 0, "model.layers.2.mlp.experts": "cpu", "model.layers.3.mlp.experts": 0}
    assert llmlab.from_device_map(device_map, model).parts == {"2.experts": "cpu"}
    streamed = llmlab.from_device_map(device_map, model.path, stream=True)
    assert (streamed[2], streamed["2.experts"]) == ("cuda:0", "cpu->cuda:0")
    with pytest.raises(LlmlabError, match="splits the experts of block 2 over cpu and disk"):
        llmlab.from_device_map(device_map | {"model.layers.2.mlp.experts.3": "disk"}, model)


def test_gpus_are_numbered(model):
    model.place({"embed,0": A, "1": B, "2": ("cpu", A), "3": "disk"})
    assert llmlab.to_device_map(model) == {
        "model.embed_tokens": 0,
        "model.layers.0": 0,
        "model.layers.1": 1,
        "model.layers.2": "cpu",
        "model.layers.3": "disk",
        "model.norm": "cpu",
        "lm_head": "cpu",
    }
    model.place({"2": ("cpu", B)})
    with pytest.raises(LlmlabError, match="first GPU"):
        llmlab.to_device_map(model)


def test_the_most_specific_entry_of_a_device_map_wins(model):
    device_map = {"": "cpu", "model.layers": 1, "model.layers.0": "0", "model.rotary_emb": 3}
    placement = llmlab.from_device_map(device_map, model)
    assert list(placement.values()) == ["cpu", "cuda:0", "cuda:1", "cuda:1", "cuda:1", "cpu"]


@pytest.mark.parametrize(
    ("device_map", "words"),
    [
        ({"": 0, "model.layers.1.mlp": 1}, "splits block 1"),
        ({"model": 0, "lm_head": 1}, "splits the head unit"),
        ({"model": 0}, "no device for lm_head"),
        ({"": 0, "model.layers.10": 1}, "another model"),
        ("auto", "maps module names"),
    ],
)
def test_a_device_map_that_does_not_convert(model, device_map, words):
    with pytest.raises(LlmlabError, match=words):
        llmlab.from_device_map(device_map, model)


def llama_cpp_assigns(flags, n_layers):
    """Each layer's GPU, or -1, by llama.cpp's rule. The head is the last layer."""
    offloaded = int(flags[1])
    ends = list(itertools.accumulate(map(int, flags[3].split(",")))) if offloaded else []
    shares = [end / ends[-1] for end in ends]
    return [-1] * (n_layers - offloaded) + [
        bisect.bisect(shares, i / offloaded) for i in range(offloaded)
    ]


@pytest.mark.parametrize("gpus", [[-1] * 5, [0] * 5, [-1, -1, 0, 1, 1], [-1, 0, 0, 0, 1]])
def test_llama_cpp_flags_reproduce_the_placement(model, gpus):
    model.place(dict(zip([0, 1, 2, 3, "head"], [(A, B, "disk")[gpu] for gpu in gpus], strict=True)))
    assert llama_cpp_assigns(llmlab.to_llama_cpp(model), 5) == gpus


def llama_cpp_assigns_experts(flags, block):
    """The GPU of a block's experts, or -1. The first pattern that is found in a name applies."""
    options = dict(zip(flags[::2], flags[1::2], strict=True))
    if block < int(options.get("--n-cpu-moe", 0)):
        return -1
    for override in filter(None, options.get("--override-tensor", "").split(",")):
        pattern, buffer = override.split("=")
        assert not re.search(pattern, f"blk.{block}.ffn_up_shexp.weight")
        assert not re.search(pattern, f"blk.1{block}.ffn_up_exps.weight")
        if all(re.search(pattern, f"blk.{block}.ffn_{x}_exps.weight") for x in ("up", "gate_up")):
            return -1 if buffer == "CPU" else int(buffer.removeprefix("CUDA"))
    return llama_cpp_assigns(flags, 5)[block]


@pytest.mark.parametrize(
    ("experts", "flag"),
    [
        ([0, 0, 1, 1], []),
        ([-1, -1, -1, 1], ["--n-cpu-moe"]),
        ([-1, -1, -1, -1], ["--n-cpu-moe"]),
        ([0, -1, 1, -1], ["--override-tensor"]),
        ([-1, 1, 0, 1], ["--override-tensor"]),
    ],
)
def test_llama_cpp_flags_reproduce_the_experts_placement(experts, flag):
    parts = {f"{block}.experts": (A, B, "disk")[gpu] for block, gpu in enumerate(experts)}
    model = tiny("granitemoe", placement={"0-1": A, "2-,head": B, **parts})
    flags = llmlab.to_llama_cpp(model)
    assert flags[::2] == ["-ngl", "-ts", *flag]
    assert [llama_cpp_assigns_experts(flags, block) for block in range(4)] == experts
    assert shlex.split(llama_cpp_command(model.placement, 8, 1))[:-4] == flags


def test_n_cpu_moe_counts_dense_blocks_and_inexact_flags_keep_the_counts():
    model = tiny("nemotron_h", placement={"*": A, "1.experts": "cpu"})
    assert llmlab.to_llama_cpp(model) == ["-ngl", "5", "-ts", "5", "--n-cpu-moe", "2"]
    model.place({"1.experts": ("cpu", A)})
    with pytest.raises(LlmlabError, match="no flag"):
        llmlab.to_llama_cpp(model)
    model = tiny("granitemoe", placement={"0-2": A, "0-1.experts": "cpu"})
    flags = llmlab.to_llama_cpp(model, exact=False)
    assert [llama_cpp_assigns_experts(flags, block) for block in range(4)] == [-1, -1, -1, 0]


def test_a_placement_that_llama_cpp_cannot_express(model):
    model.place({"0-2": A})
    with pytest.raises(LlmlabError, match="exact=False"):
        llmlab.to_llama_cpp(model)
    assert llmlab.to_llama_cpp(model, exact=False) == ["-ngl", "3", "-ts", "3"]
    plan = llmlab.plan(model.path, memory={"cuda:1": "1GiB"}, context=8)
    assert llmlab.to_llama_cpp(plan) == ["-ngl", "5", "-ts", "0,5"]
    model.place({"0": ("disk", A)})
    with pytest.raises(LlmlabError, match="no flag"):
        llmlab.to_llama_cpp(model, exact=False)


def test_offloaded_units_can_compute_where_accelerate_runs_them(model):
    device_map = {"": 1, "model.layers.1": 0, "model.layers.2": "cpu", "model.layers.3": "disk"}
    streamed = llmlab.from_device_map(device_map, model, stream=True)
    assert [streamed[block] for block in range(1, 4)] == ["cuda:0", "cpu->cuda:1", "disk->cuda:1"]
    assert [llmlab.from_device_map(device_map, model)[block] for block in (2, 3)] == ["cpu", "disk"]
    assert set(llmlab.from_device_map({"": "cpu"}, model, stream=True).values()) == {"cpu"}


def test_it_takes_a_transformers_model_with_or_without_a_map(model, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs = load(model.path)
    assert not hasattr(theirs, "hf_device_map")
    assert llmlab.from_device_map(theirs, model) == model.placement
    theirs.lm_head.to("meta")
    with pytest.raises(LlmlabError, match="on 2 devices"):
        llmlab.from_device_map(theirs, model)

    model.place({"1": "disk"})
    theirs = load(model.path, device_map=llmlab.to_device_map(model), offload_folder=tmp_path)
    assert llmlab.from_device_map(theirs, model) == model.placement
