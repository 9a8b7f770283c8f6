"""The paths that only a real GPU reaches."""

import gc

import pytest
import torch

import llmlab
from tests.support import (
    EVERY_FEATURE,
    MIXED_LAYOUTS,
    assert_logits_match,
    edit_weight,
    layouts_with,
    tiny,
)

pytestmark = pytest.mark.gpu
GPU = "cuda:0" if torch.cuda.is_available() else "mps"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def logits(model):
    options = {"max_new_tokens": 4, "keep": "logits", "stop_at_eos": False}
    return llmlab.trace(model, ["hi", "there"], **options)["logits"][:, 3:]


@pytest.mark.parametrize(("layout", "backend"), layouts_with("eager", "sdpa"))
def test_a_split_matches_the_cpu(layout, backend):
    model = tiny(layout, kernels=backend)
    expected = logits(model)
    last = f"cuda:{torch.cuda.device_count() - 1}" if torch.cuda.is_available() else GPU
    for where in (GPU, {"1": "cpu", "2": "disk", "3,head": last}):
        model.place(where)
        assert_logits_match(logits(model), expected)


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_a_mixed_model_with_its_experts_on_the_cpu_matches_the_cpu(layout):
    model = tiny(layout, kernels="eager")
    expected = logits(model)
    model.place(GPU)
    assert_logits_match(logits(model), expected)
    if "1.experts" in model.placement:
        model.place({"*.experts": "cpu", "1.experts": "disk"})
        assert_logits_match(logits(model), expected)


@needs_cuda
@pytest.mark.parametrize("home", ["cpu", "disk"])
@pytest.mark.parametrize("layout", EVERY_FEATURE)
def test_streamed_weights_give_the_bits_of_resident_ones(layout, home):
    model = tiny(layout, placement="cuda:0", dtype="float16")
    expected = logits(model)
    model.place(f"{home}->cuda:0")
    assert torch.equal(logits(model), expected)


def test_a_move_in_the_middle_of_a_stream(model):
    expected, ids = model.generate("hello", max_new_tokens=6).token_ids, []
    for index, token in enumerate(model.stream("hello", max_new_tokens=6)):
        ids.append(token.token_id)
        model.place({index % 4: GPU, (index + 2) % 4: "cpu"})
    assert ids == expected


def test_an_onset_names_the_gpu(half):
    half.place({"2-": GPU})
    edit_weight(half, "model.layers.2.mlp.down_proj.weight", 3, 60_000.0)
    onset = llmlab.trace(half, "hello").onset
    assert (onset.site, onset.device, onset.cause) == ("blocks.2.mlp_out", GPU, "overflow")


@needs_cuda
def test_leaving_the_gpu_frees_its_memory(model):
    model.place("cuda:0")  # the first time, libraries take workspaces that they keep
    model.place("cpu")
    gc.collect()
    before = torch.cuda.memory_allocated()
    model.place("cuda:0")
    assert torch.cuda.memory_allocated() > before
    model.place("cpu")
    assert torch.cuda.memory_allocated() == before
