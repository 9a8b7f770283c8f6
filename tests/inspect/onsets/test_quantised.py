"""Onsets in models whose weights or caches are quantised."""

import math

import numpy as np
import pytest

import llmlab
from tests.inspect.quantised_models import as_gguf, as_safetensors, live, original, resident
from tests.support import DOWN, UP, edit_weight, editing_tensors, load, plant

pytestmark = pytest.mark.filterwarnings("ignore:.*also asks for quantised activations")
PROMPT = "Hello there"


def with_scale(name, row, value):
    """Sets the float16 scale of the second Q8_0 block in a row."""

    def damage(draft):
        draft.tensors[name][0][row][34:36] = np.array([value], np.float16).view(np.uint8)

    return damage


@pytest.mark.parametrize(
    ("value", "dtype", "placement", "words"),
    [
        (math.nan, "float32", "cpu", "the scale of its q8_0 block"),
        (math.inf, "bfloat16", "disk", "the scale of its q8_0 block"),
        (60_000, "float16", "cpu", "exceeds float16's"),
    ],
)
def test_a_bad_scale_in_a_gguf_file(tmp_path, value, dtype, placement, words):
    name = "blk.1.ffn_down.weight"
    path = as_gguf(original(tmp_path / "original"), "Q8_0", with_scale(name, 7, value))
    onset = llmlab.trace(load(path, dtype=dtype, placement=placement), PROMPT).onset
    assert (onset.site, onset.cause, onset.channel) == ("blocks.1.mlp_out", "weights", 7)
    assert f"{name}[7, 3" in str(onset)
    assert words in str(onset)
    onset.save(tmp_path / "call.safetensors")
    assert llmlab.replay(tmp_path / "call.safetensors").op == "linear"


def test_only_a_chosen_experts_scale_matters(tmp_path):
    folder, name = original(tmp_path / "original", "granitemoe"), "blk.1.ffn_down_exps.weight"
    routing = llmlab.trace(load(as_gguf(folder, "Q8_0")), [65]).routing
    chosen = set(routing[routing.block == 1].expert)
    for expert in (max(chosen), max(set(range(8)) - chosen)):
        model = load(as_gguf(folder, "Q8_0", with_scale(name, (expert, 7), math.nan)))
        onset = llmlab.trace(model, [65]).onset
        if expert in chosen:
            assert (onset.cause, onset.expert) == ("weights", expert)
            assert f"{name}[{expert}, 7, 32]" in str(onset)
        else:
            assert onset is None
            assert llmlab.compare(model, [65], reference=folder).first is None


@pytest.mark.parametrize(
    ("format", "scale", "value"),
    [
        ("fp8 block", "weight_scale_inv", math.nan),
        ("fp8 block", "weight_scale_inv", 1e6),
        ("nvfp4", "weight_scale_2", math.inf),
        ("gptq", "scales", math.nan),
    ],
)
def test_a_bad_scale_names_its_stored_tensor(tmp_path, format, scale, value):
    folder = as_safetensors(original(tmp_path / "original"), format)
    with editing_tensors(folder) as tensors:
        tensors[name := DOWN.replace("weight", scale)].view(-1)[-1] = value
    onset = llmlab.trace(load(folder, dtype="float16"), PROMPT).onset
    assert (onset.site, onset.cause) == ("blocks.1.mlp_out", "weights")
    assert name in str(onset)


@pytest.mark.parametrize(
    ("format", "value", "words"),
    [("q8_0", math.nan, "is NaN"), ("q4_0", 1e9, "too large"), ("nvfp4", math.inf, "is +inf")],
)
def test_one_bad_weight_spoils_those_that_share_its_scale(tmp_path, format, value, words):
    model = live(tmp_path, format)
    edit_weight(model, DOWN, (7, 40), value)
    onset = llmlab.trace(model, PROMPT).onset
    assert onset.cause == "weights"
    assert f"{DOWN}[7, 40], which" in str(onset)
    assert words in str(onset)
    assert "written over" not in str(onset)


def test_a_scale_that_was_written_over(tmp_path):
    model = live(tmp_path, "q8_0")
    resident(model, UP).numpy()[:2] = 255
    onset = llmlab.trace(model, PROMPT).onset
    assert onset.cause == "weights"
    assert "written over" in str(onset)


@pytest.mark.parametrize(
    ("format", "value", "kind", "words"),
    [
        ("float16", 1e5, "+inf", "exceeds float16's"),
        ("q4_0", 1e6, "+inf", "the float16 scales of q4_0"),
        ("fp8", 1e3, "changed", "clipped to fp8's 448"),
    ],
)
@pytest.mark.parametrize("site", ["blocks.1.attn.rot_k", "blocks.1.attn.v"])
def test_a_value_too_large_for_the_cache(tmp_path, format, value, kind, words, site):
    model = load(original(tmp_path))
    model.cast_cache(format)

    def hook(x, name):
        if x.shape[2] > 1:
            x[0, 1, 2, 5] = value

    with model.hook(site, hook):
        run = llmlab.trace(model, PROMPT, max_new_tokens=2)
        result = llmlab.compare(model, PROMPT)
    (onset,) = run.onsets
    assert (onset.site, onset.cause, onset.kind, onset.value) == (site, "overflow", kind, value)
    assert (onset.token, onset.head, onset.absorbed) == (2, 1, False)
    assert words in str(onset)
    assert result.onset == onset


def test_clipping_alone_withholds_the_all_clear(tmp_path):
    model = load(original(tmp_path))
    model.weights["model.layers.1.self_attn.v_proj.weight"] *= 200
    model.weights["model.layers.1.self_attn.o_proj.weight"] /= 200
    model.cast_cache("fp8")
    result = llmlab.compare(model, PROMPT)
    assert (result.first, result.onset.cause, result.passed) == (None, "overflow", False)


def test_a_change_of_format_between_steps_overflows_the_cache(tmp_path):
    model = load(original(tmp_path))

    def hook(x, name):
        if x.shape[2] > 1:
            x[0, 1, 2, 5] = 1e5
            model.cast_cache("float16")

    with model.hook("blocks.1.attn.v", hook):
        onset = llmlab.trace(model, PROMPT, max_new_tokens=2).onset
    assert (onset.step, onset.cause) == (1, "overflow")
    assert "cached values were cast" in str(onset)


def test_an_input_too_large_for_int8(tmp_path):
    model = live(tmp_path, "q8_0")
    model.use_kernels("int8")
    with model.hook("blocks.1.mlp.post", plant((0, 2, 5), 1e7)):
        onset = llmlab.trace(model, PROMPT).onset
    assert (onset.site, onset.cause, onset.value) == ("blocks.1.mlp_out", "overflow", 1e7)


def test_an_infinite_weight_that_packing_turns_to_nan_is_named_as_infinite(tmp_path):
    model = live(tmp_path, "q8_0")
    edit_weight(model, DOWN, (7, 32), math.inf)
    assert f"{DOWN}[7, 32], which is +inf" in str(llmlab.trace(model, PROMPT).onset)
