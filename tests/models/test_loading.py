import json
import os
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import llmlab
from llmlab import CheckpointError, LlmlabError
from tests.support import PYTHIA, editing_config, editing_tensors, load, random_ids, tiny

UP = "model.layers.1.mlp.up_proj.weight"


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
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.rope_type"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.type"),
        ("llama", {"rope_scaling": {"factor": 2}}, "rope_scaling.factor"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.rope_type"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*gptq"),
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
        ("mpt", {"attn_config": {"qk_ln": True}}, "attn_config.qk_ln"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "attn_config.prefix_lm"),
        ("mpt", {"logit_scale": "inv_sqrt_d_model"}, "logit_scale"),
        ("mpt", {"norm_type": "rmsnorm"}, "norm_type"),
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


def test_junk_buffers_and_a_missing_prefix():
    model = tiny("gpt2")
    with editing_tensors(model.path) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.bool)
    assert torch.equal(load(model.path)("hi"), model("hi"))
    with editing_tensors(model.path) as tensors:
        del tensors["h.0.attn.c_attn.bias"]  # its name ends like the junk's
    with pytest.raises(CheckpointError, match=r"h\.0\.attn\.c_attn\.bias"):
        load(model.path)


@pytest.mark.parametrize(("stored", "factor"), [("twice", 1), ("as head", 1), ("different", 2)])
def test_tied_heads(stored, factor):
    model = tiny("gpt2")
    with editing_tensors(model.path) as tensors:
        tensors["lm_head.weight"] = tensors["transformer.wte.weight"] * factor
        if stored == "as head":
            del tensors["transformer.wte.weight"]
    again = load(model.path)
    assert torch.equal(again("hi"), model("hi") * factor)
    assert len(again.weights) == len(model.weights) + (stored == "different")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (lambda data: data[:8] + b"[" + data[9:], "not valid JSON"),
        (lambda data: data.replace(b'"shape"', b'"shope"', 1), "malformed"),
        (lambda data: data.replace(b"[257,96]", b"[257,95]", 1), "does not match its shape"),
    ],
)
def test_a_damaged_file_is_named(model, damage, words):
    path = model.path / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=rf"model\.safetensors.*{words}"):
        load(model.path)


@pytest.mark.parametrize(("shard", "words"), [("b.safetensors", "missing"), ("../b", "outside")])
def test_a_bad_index(model, shard, words):
    (model.path / "model.safetensors").rename(model.path / "a.safetensors")
    index = {"weight_map": {"x": "a.safetensors", "y": shard}}
    (model.path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=words):
        load(model.path)


def test_ways_to_name_a_checkpoint(model, monkeypatch):
    monkeypatch.setenv("HOME", str(model.path.parent))
    config = model.path / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    for source in (
        str(model.path),
        f"~/{model.path.name}",
        config,
        model.path / "model.safetensors",
    ):
        assert torch.equal(load(source, kernels="eager")("hi"), model("hi"))


def test_a_source_that_is_not_a_checkpoint(model, tmp_path):
    with pytest.raises(CheckpointError, match="does not exist"):
        load(tmp_path / "nothing")
    with pytest.raises(CheckpointError, match=r"no config\.json"):
        load(tmp_path)
    with pytest.raises(LlmlabError, match="not a checkpoint"):
        load(None)
    with pytest.raises(LlmlabError, match="revision"):
        load(model.path, revision="main")
    (model.path / "model.safetensors").rename(model.path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"only pytorch_model\.bin"):
        load(model.path)


def test_an_unreachable_hub(monkeypatch):
    def unreachable(*args, **options):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(CheckpointError, match=r"some/model.*connection"):
        load("some/model")


@pytest.mark.slow
def test_a_downloaded_model_loads_offline():
    load(PYTHIA, placement="disk")
    code = (
        f"import llmlab; print(llmlab.load({PYTHIA!r}, placement='disk').tokenizer.encode('Hello'))"
    )
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "[12092]\n"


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


def test_a_partial_download_is_not_mistaken_for_the_whole_repository(model, monkeypatch):
    def unreachable(*args, **options):
        raise ConnectionError

    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, **k: model.path / "config.json"
    )
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unreachable)
    (model.path / "tokenizer.json").unlink()
    with pytest.warns(UserWarning, match="no tokenizer"):
        load("some/model")
    (model.path / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="have not been downloaded"):
        load("some/model")
