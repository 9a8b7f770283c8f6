import bisect
import itertools

import pytest
import transformers

import llmlab
from llmlab import LlmlabError, SimulatedDevice
from tests.support import LAYOUTS, assert_logits_match, random_ids, tiny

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
