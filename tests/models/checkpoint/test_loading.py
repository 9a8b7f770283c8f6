import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import llmlab
from llmlab import CheckpointError, LlmlabError
from tests.support import UP, editing_config, editing_tensors, load, random_ids, tiny


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda t: t.pop(UP), f"Missing: {UP}"),
        (lambda t: t.update({"model.extra": torch.ones(1)}), "Unexpected: model.extra"),
        (lambda t: t.update({UP: t[UP].T.contiguous()}), rf"{UP} is \[96, 136\], not \[136, 96\]"),
        (lambda t: t.update({UP: t[UP].to(torch.int8)}), f"{UP} is I8"),
        (lambda t: t.update({UP: t[UP].to(torch.float8_e4m3fn)}), f"{UP} is F8_E4M3"),
        (lambda t: t.pop("lm_head.weight"), "Missing: lm_head.weight"),
    ],
)
def test_a_wrong_tensor_is_named(model, damage, words):
    with editing_tensors(model.path) as tensors:
        damage(tensors)
    with pytest.raises(CheckpointError, match=words):
        load(model.path)


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("llama", {"rope_scaling": {"rope_type": "proportional"}}, "rope_scaling.rope_type"),
        ("llama", {"rope_scaling": {"type": "ntk", "factor": 2}}, "rope_scaling.type"),
        ("llama", {"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "no rope_parameters.factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act"),
        ("llama", {"quantization_config": {"quant_method": "exl2"}}, "quant_method.*exl2"),
        ("llama", {"model_type": "mamba"}, "mamba.*gpt_neox"),
        ("llama", {"num_key_value_heads": 4}, "KV heads"),
        ("llama", {"hidden_size": "96"}, "hidden_size"),
        ("llama", {"hidden_size": None}, "no hidden_size"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("llama", {"mlp_bias": "no"}, "mlp_bias"),
        ("llama", {"dtype": "float64"}, "dtype"),
        ("llama", {"eos_token_id": "end"}, "eos_token_id"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"hidden_size": 12}, "contradicts"),
        ("gptj", {"rotary_dim": 64}, "rotary_dim"),
        ("gptj", {"rope_theta": 5}, "rope_theta"),
        ("gpt_neox", {"partial_rotary_factor": 0.5}, "contradicts"),
        ("gpt_neox", {"rotary_pct": 0.2}, "rotary_pct"),
        ("falcon_40b", {"parallel_attn": False}, "parallel_attn"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "attn_config.prefix_lm"),
        ("mpt", {"logit_scale": "inv_d_model"}, "logit_scale"),
        ("mpt", {"norm_type": "batchnorm"}, "norm_type"),
    ],
)
def test_a_config_option_that_is_not_implemented_is_named(family, change, words):
    folder = tiny(family).path
    with editing_config(folder) as config:
        config.update(change)
    with pytest.raises(CheckpointError, match=words):
        load(folder)


def test_both_spellings_of_the_rotary_base_agree(model):
    ids, logits = random_ids(1, 9), []
    for spelling in (
        {"rope_theta": 50},
        {"rope_theta": None, "rope_parameters": {"rope_theta": 50}},
    ):
        with editing_config(model.path) as config:
            config.update(spelling)
        logits.append(load(model.path)(ids))
    assert torch.equal(*logits)
    assert not torch.allclose(logits[0], model(ids), atol=1e-2)


def test_without_a_tokenizer_it_takes_ids(model):
    (model.path / "tokenizer.json").unlink()
    bare, ids = load(model.path, kernels="eager"), random_ids(1, 5)
    assert bare.generate(ids).token_ids == model.generate(ids).token_ids
    assert llmlab.trace(bare, ids, max_new_tokens=2).text == ""
    with pytest.raises(LlmlabError, match="no tokenizer"):
        bare("hi")


@pytest.mark.parametrize(
    ("stated", "asked", "expected"),
    [
        ({"dtype": None}, "auto", torch.float32),
        ({"dtype": None, "torch_dtype": "float16"}, "auto", torch.float16),
        ({"dtype": "bfloat16", "torch_dtype": "float16"}, "auto", torch.bfloat16),
        ({}, "FP16", torch.float16),
        ({}, torch.bfloat16, torch.bfloat16),
    ],
)
def test_dtype(model, stated, asked, expected):
    with editing_config(model.path) as config:
        config.update(stated)
    assert load(model.path, dtype=asked)("hi").dtype == expected


def test_a_file_that_changes_spares_the_cpu_and_stops_the_disk(model):
    on_disk, expected = load(model.path, placement={"2": "disk"}), model("hi")
    on_disk("hi")
    save_file({"x": torch.zeros(1)}, model.path / "other")
    (model.path / "model.safetensors").write_bytes((model.path / "other").read_bytes())
    for action in (lambda: on_disk("hi"), lambda: model.cast("half"), lambda: model.place("disk")):
        with pytest.raises(CheckpointError, match=r"model\.safetensors has been changed"):
            action()
    model.place(llmlab.SimulatedDevice("t4", "1GiB"))  # copies what it holds
    assert torch.equal(model("hi"), expected)


def test_tiny_is_seeded_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    assert torch.equal(tiny(seed=3)("a"), tiny(seed=3)("a"))
    assert not torch.equal(tiny(seed=3)("a"), tiny(seed=4)("a"))
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(LlmlabError, match="Did you mean 'gpt_neox'"):
        tiny("gptneox")


FORKING = """
import os, sys, llmlab
folder = llmlab.tiny("gpt2", placement="disk", kernels="eager").path
if os.fork() == 0:
    sys.exit()
os.wait()
print((folder / "model.safetensors").exists())
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_only_the_process_that_made_a_tiny_checkpoint_removes_it(tmp_path):
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", FORKING], env=variables, text=True)
    assert printed == "True\n"
    assert list(tmp_path.glob("llmlab-*")) == []
