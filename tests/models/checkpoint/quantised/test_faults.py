import math
import re

import pytest
import torch

import llmlab
from llmlab import CheckpointError
from llmlab.models.model import engine_of
from tests.models.checkpoint.quantised.writing import FORMATS, gpt_oss, quantised, state
from tests.support import UP, editing_tensors, load

pytestmark = pytest.mark.filterwarnings("ignore:.*also asks for")
MODULE = UP.removesuffix("weight")


@pytest.mark.parametrize(
    ("format", "part", "damage", "words"),
    [
        ("fp8 block", "weight_scale_inv", None, "is missing"),
        ("fp8 block", "weight_scale_inv", lambda t: t.T, r"is \[2, 7\], not \[7, 2\]"),
        ("fp8 block", "weight_scale_inv", lambda t: t[0, 0], r"is \[\], not \[7, 2\]"),
        ("fp8 row", "weight_scale", lambda t: t[:96], r"is \[96, 1\]"),
        ("fp8 row", "weight_scale", lambda t: t.T, r"is \[1, 160\]"),
        ("nvfp4", "weight_scale_2", None, "is missing"),
        ("nvfp4", "weight_scale", lambda t: t.float(), "is F32, not float8_e4m3fn"),
        ("gptq", "g_idx", lambda t: t + 1, r"\[64\] is 3, and there are 3 groups"),
        ("gptq", "g_idx", lambda t: t - 1, r"\[0\] is -1"),
        ("gptq v2, act-order", "g_idx", None, "is missing"),
        ("gptq", "qweight", lambda t: t.flatten(), "is .*should have 2 axes"),
        ("awq", "qzeros", lambda t: t[:, :0], "has 0 bytes"),
        ("awq", "scales", lambda t: t.T, r"is \[160, 3\], not \[3, 160\]"),
        ("ct int4 zeros", "weight_zero_point", None, "is missing"),
        ("ct int4", "weight_packed", lambda t: t[:, :5], r"is \[160, 5\], not \[160, 12\]"),
        ("ct nvfp4", "weight_global_scale", None, "is missing"),
        ("ct mxfp4", "weight_scale", None, "is missing"),
    ],
)
def test_a_malformed_weight_is_refused_by_tensor(tmp_path, format, part, damage, words):
    quantised(tmp_path, format, num_hidden_layers=2)
    with editing_tensors(tmp_path) as tensors:
        tensor = tensors.pop(MODULE + part)
        if damage:
            tensors[MODULE + part] = damage(tensor).contiguous()
    for tool in (load, llmlab.audit):
        with pytest.raises(CheckpointError, match=f"{MODULE}{part} ?{words}"):
            tool(tmp_path)


def test_a_weight_that_is_stored_twice_is_refused(tmp_path):
    widened = quantised(tmp_path, "awq")
    with editing_tensors(tmp_path) as tensors:
        tensors[UP] = widened[UP].contiguous()
    with pytest.raises(CheckpointError, match=f"{UP} is stored both as it is and as"):
        load(tmp_path)


def test_a_malformed_weight_that_the_model_skips_does_no_harm(tmp_path):
    quantised(tmp_path, "fp8 block", "deepseek_v3")
    with editing_tensors(tmp_path) as tensors:  # in the block that predicts draft tokens
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(4, 4).to(torch.float8_e4m3fn)
    assert load(tmp_path, kernels="eager")("Hello").isfinite().all()


@pytest.mark.parametrize(
    ("format", "part", "index", "value"),
    [
        ("fp8 block", "weight_scale_inv", (6, 1), math.nan),
        ("fp8 block e8m0", "weight_scale_inv", (2, 0), math.nan),
        ("fp8 tensor", "weight_scale", (), math.inf),
        ("nvfp4", "weight_scale", (7, 4), math.nan),
        ("nvfp4", "weight_scale_2", (), math.inf),
        ("gptq v2, act-order", "scales", (1, 9), math.inf),
        ("awq", "scales", (2, 131), math.nan),
        ("ct int4", "weight_scale", (9, 2), math.nan),
        ("ct mxfp4", "weight_scale", (9, 2), 255),
        ("ct nvfp4", "weight_global_scale", (0,), 0),
        pytest.param("nf4", "weight.absmax", (4,), math.nan, marks=pytest.mark.full),
        pytest.param("nf4 nested", "weight.nested_absmax", (0,), math.nan, marks=pytest.mark.full),
    ],
)
def test_a_bad_scale_is_found_from_each_value_that_it_spoils(tmp_path, format, part, index, value):
    quantised(tmp_path, format)
    assert not llmlab.audit(tmp_path).problems
    with editing_tensors(tmp_path) as tensors:
        scales = tensors[MODULE + part]
        scales[index] = torch.tensor(value).to(scales.dtype)
    model = load(tmp_path, kernels="eager")
    spoilt, store = ~model.weights[UP].isfinite(), engine_of(model).store
    for place in spoilt.nonzero()[[0, -1]].tolist():
        bad = [scale for scale in store.scales_of(UP, tuple(place)) if not scale.sound]
        assert [(scale.name, scale.index) for scale in bad] == [(MODULE + part, index)]
    if not spoilt.all():
        place = tuple((~spoilt).nonzero()[0].tolist())
        assert all(scale.sound for scale in store.scales_of(UP, place))
    onset = llmlab.trace(model, "Hello").onset
    assert (onset.site, onset.cause) == ("blocks.1.mlp.pre_linear", "weights")
    assert MODULE + part in str(onset)
    for source in (tmp_path, model):
        found = llmlab.audit(source)
        assert {problem.name for problem in found.problems} == {UP, MODULE + part}
        assert not found.unread


def test_a_bad_scale_of_one_expert(tmp_path):
    gpt_oss(tmp_path)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    with editing_tensors(tmp_path) as tensors:
        tensors[f"{name}_scales"][3, 17, 2] = 255
    (scale,) = engine_of(load(tmp_path)).store.scales_of(name, (3, 17, 70))
    assert (str(scale), scale.sound) == (f"{name}_scales[3, 17, 2]", False)
    assert f"{name}_scales[3, 17, 2] is NaN" in str(llmlab.audit(tmp_path))


def compressed_with(**weights):
    return {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("format", "change", "kind"),
    [
        ("gptq", {"bits": 3}, "3-bit GPTQ"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ in the order of marlin"),
        ("gptq", {"dynamic": {"+:.*mlp": {"bits": 3}}}, "3-bit GPTQ"),
        ("awq", {"version": "gemv"}, "AWQ in the order of gemv"),
        ("fp8 block", {"fmt": "e5m2"}, "FP8 as e5m2"),
        ("nvfp4", {"quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ("ct int4", {"format": "marlin-24"}, "compressed-tensors' format marlin-24"),
        (
            "ct int4",
            {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "compressed-tensors' spa",
        ),
        ("ct int4", {"transform_config": {"config_groups": {"R1": {}}}}, "compressed-tensors' tra"),
        ("ct int4", compressed_with(num_bits=3), "compressed-tensors' integers of 3 bits"),
        ("ct int4", compressed_with(num_bits=6, type="float"), "compressed-tensors' floats of 6"),
    ],
)
def test_other_variants_are_refused_by_name(model, format, change, kind):
    state(model.path, FORMATS[format][1] | change)
    words = f"quantised with {re.escape(kind)}.*Load the unquantised model"
    with pytest.raises(CheckpointError, match=words):
        load(model.path)
    with pytest.raises(CheckpointError, match=words):
        llmlab.plan(model.path, memory={"cpu": "1GiB"})


@pytest.mark.parametrize(
    ("format", "change"),
    [
        ("fp8 block", {"weight_block_size": [128, 0]}),
        ("fp8 block", {"modules_to_not_convert": "lm_head"}),
        ("gptq", {"group_size": "128"}),
        ("nvfp4", {"quant_algo": None}),
        ("nvfp4", {"quant_algo": "MIXED_PRECISION", "quantized_layers": []}),
        ("ct int4", {"ignore": ["re:*mlp"]}),
        ("ct int4", {"config_groups": ["all"]}),
    ],
)
def test_a_bad_option_is_named(model, format, change):
    state(model.path, FORMATS[format][1] | change)
    with pytest.raises(CheckpointError, match=f"{[*change][-1]} = "):
        llmlab.plan(model.path, memory={"cpu": "1GiB"})
