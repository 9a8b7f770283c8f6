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
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "GPTQ"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "fp8"}}, "FP8"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "AWQ"),
        ({"compression_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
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


@pytest.mark.parametrize(
    ("file", "name"), [("quantize_config.json", "GPTQ"), ("quant_config.json", "AWQ")]
)
def test_a_folder_with_the_quantisers_own_file_names(model, file, name):
    (model.path / file).write_text("{}")
    (model.path / "model.safetensors").rename(model.path / "model-4bit-128g.safetensors")
    with pytest.raises(CheckpointError, match=f"quantised with {name}"):
        load(model.path)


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
