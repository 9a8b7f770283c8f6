import json
import warnings

import pytest
import torch

import llmlab
from llmlab import CheckpointError
from tests.models.checkpoint.saving import FORMATS, save, take_tensors
from tests.support import editing_config, load, tiny

UP = "model.layers.1.mlp.up_proj"
PACKED, SCALES = torch.zeros(12, 136, dtype=torch.int32), torch.ones(1, 136)
FP8 = torch.zeros(136, 96, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"quantization_config": {"quant_method": "exl2"}}, "EXL2"),
        ({"quantization_config": {"bits": 4}}, "an unnamed method"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "HQQ"),
        ({"compression_config": {"quant_method": "quark"}}, "quark"),
        ({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}}, "MLX"),
    ],
)
def test_a_config_that_says_it_is_quantised(model, change, name):
    with editing_config(model.path) as config:
        config.update(change)
    with pytest.raises(CheckpointError, match=f"quantised with {name} .*llmlab.verify"):
        load(model.path)
    with pytest.raises(CheckpointError, match=f"quantised with {name} "):
        llmlab.plan(model.path, memory={"cpu": "1GiB"})


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("stored", "words"),
    [
        ({"qweight": PACKED, "g_idx": PACKED[0], "scales": SCALES}, "with GPTQ"),
        ({"qweight": PACKED, "qzeros": PACKED, "scales": SCALES}, "with AWQ"),
        ({"weight": FP8.to(torch.int8), "SCB": SCALES}, "with bitsandbytes"),
        ({"weight": SCALES.bfloat16(), "weight.absmax": SCALES}, "with bitsandbytes"),
        ({"weight": FP8}, "with FP8"),
        ({"weight": FP8.float(), "weight_scale_inv": SCALES}, "with FP8"),
        ({"weight_scale": FP8, "weight_scale_2": SCALES}, "with NVFP4"),
        ({"weight": PACKED, "scales": SCALES, "biases": SCALES}, "with MLX"),
        ({"weight": FP8.to(torch.float8_e5m2)}, "(?i)with FP8 as .*E5M2"),
        ({"base_layer.weight": FP8.float(), "lora_A.default.weight": SCALES}, "PEFT adapter"),
    ],
)
def test_tensors_that_say_what_the_config_does_not(model, form, stored, words):
    tensors = take_tensors(model.path)
    del tensors[f"{UP}.weight"]
    save(model.path, tensors | {f"{UP}.{name}": t for name, t in stored.items()}, form)
    with pytest.raises(CheckpointError, match=words) as caught:
        load(model.path)
    assert UP in str(caught.value)


def test_an_adapter_is_refused_alone_and_never_passed_over_in_silence(model):
    settings, weights = model.path / "adapter_config.json", model.path / "adapter_model.bin"
    settings.write_text(json.dumps({"base_model_name_or_path": "some/base"}))
    torch.save({f"base_model.model.{UP}.lora_A.weight": SCALES}, weights)
    with pytest.warns(UserWarning, match="does not apply"):
        load(model.path)
    for removed in ("model.safetensors", "config.json"):
        (model.path / removed).unlink()
        for source in (model.path, settings, weights):
            with pytest.raises(CheckpointError, match=r"PEFT.*some/base.*merge_and_unload.*verify"):
                load(source)


def test_code_that_is_not_run_is_flagged_unless_it_is_the_familys_own(model):
    phi3 = tiny("phi3").path
    for folder in (model.path, phi3):
        with editing_config(folder) as config:
            config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    with pytest.warns(UserWarning, match=r"modeling_own\.OwnForCausalLM, .*never runs.*verify"):
        load(model.path)
    with warnings.catch_warnings(action="error"):
        load(phi3)


def test_the_makers_own_class_is_not_flagged_but_another_under_their_model_type_is():
    folder = tiny("deepseek_v3").path
    with editing_config(folder) as config:
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    with warnings.catch_warnings(action="error"):
        load(folder)
    with editing_config(folder) as config:
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    with pytest.warns(UserWarning, match="never runs"):
        load(folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "deepseek_v4"}, "several residual streams"),
        ({"model_type": "deepseek_ref", "hc_mult": 4}, "several residual streams"),
        ({"model_type": "qwen4_exp"}, "several residual streams"),
        ({"model_type": "glm5_next"}, "several residual streams"),
        ({"model_type": "llama4"}, "llmlab has: "),
    ],
)
@pytest.mark.parametrize("quantised", [None, {"quant_method": "fp8"}, {"quant_method": "hqq"}])
def test_a_missing_family_is_not_sent_to_an_unquantised_copy(tmp_path, change, words, quantised):
    (tmp_path / "config.json").write_text(json.dumps({**change, "quantization_config": quantised}))
    with pytest.raises(CheckpointError, match=f"{change['model_type']}.*{words}.*diff") as caught:
        load(tmp_path)
    assert "verify" not in str(caught.value)
