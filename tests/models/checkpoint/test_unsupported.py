import json
import warnings

import pytest
import torch
import transformers

import llmlab
from llmlab import CheckpointError
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.models.checkpoint.saving import FORMATS, save, take_tensors
from tests.support import (
    assert_logits_match,
    editing_config,
    editing_tensors,
    load,
    random_ids,
    tiny,
)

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
        ({"weight_scale": FP8, "weight_scale_2": SCALES}, "with NVFP4"),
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


def as_mxfp4(tensors):
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        shape = experts, rows, columns // 32
        tensors[f"{name}_blocks"] = random_ids(1, 16 * experts * rows * shape[2]).byte()
        tensors[f"{name}_blocks"] = tensors[f"{name}_blocks"].view(*shape, 16)
        tensors[f"{name}_scales"] = torch.full(shape, 123, dtype=torch.uint8)
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


def as_fp8(tensors):
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = (4 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full([n // 4 for n in tensors[name].shape], 0.25)
    return {"quant_method": "fp8", "weight_block_size": [4, 4]}


@pytest.mark.parametrize(
    ("layout", "quantise", "advised"),
    [("gpt_oss", as_mxfp4, "Mxfp4Config"), ("deepseek_v3", as_fp8, "FineGrainedFP8Config")],
)
def test_the_advice_works_for_a_model_published_only_quantised(tmp_path, layout, quantise, advised):
    write_checkpoint(tmp_path, CONFIGS[layout] | {"intermediate_size": 64}, seed=0)
    with editing_tensors(tmp_path) as tensors:
        options = quantise(tensors)
    with pytest.raises(CheckpointError, match=r"quantised with (MXFP4|FP8) "):
        load(tmp_path)
    with editing_config(tmp_path) as config:
        config["quantization_config"] = options
    with pytest.raises(CheckpointError, match=rf"{advised}\(dequantize=True\).*save_pretrained"):
        load(tmp_path)

    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=getattr(transformers, advised)(dequantize=True)
    )
    theirs.save_pretrained(tmp_path / "widened")
    ids = random_ids(1, 9)
    assert_logits_match(load(tmp_path / "widened")(ids), theirs.float()(ids).logits.detach())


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
@pytest.mark.parametrize("quantised", [None, {"quant_method": "fp8"}])
def test_a_missing_family_is_not_sent_to_an_unquantised_copy(tmp_path, change, words, quantised):
    (tmp_path / "config.json").write_text(json.dumps({**change, "quantization_config": quantised}))
    with pytest.raises(CheckpointError, match=f"{change['model_type']}.*{words}.*diff") as caught:
        load(tmp_path)
    assert "verify" not in str(caught.value)


def test_a_plan_says_so_when_only_a_side_file_shows_a_quantisation(model):
    (model.path / "hf_quant_config.json").write_text("{}")
    with pytest.warns(UserWarning, match=r"hf_quant_config\.json.*same model, unquantised"):
        llmlab.plan(model.path, memory={"cpu": "1GiB"})
