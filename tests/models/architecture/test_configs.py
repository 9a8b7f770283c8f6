"""Configs as they were published, which is seldom how transformers saves them today."""

import json
import tracemalloc

import pytest
import torch
import transformers

import llmlab
from llmlab import CheckpointError
from llmlab.models.architecture.families import FAMILIES
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.models.oracle import reference
from tests.support import (
    assert_logits_match,
    editing_config,
    editing_tensors,
    load,
    random_ids,
    tiny,
)

ABSENT = object()
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"factor": 4.0, "original_max_position_embeddings": 16}
FACTORS = {"short_factor": [1, 1.1, 1.3, 1.6, 2, 2], "long_factor": [1.5, 2, 3, 5, 8, 9]}
PHI_LENGTHS = {"original_max_position_embeddings": 16, "max_position_embeddings": 64}
WIDE = {"hidden_size": 128, "num_attention_heads": 64, "num_key_value_heads": ABSENT}


def write(folder, layout, change):
    config = {k: v for k, v in (CONFIGS[layout] | change).items() if v is not ABSENT}
    write_checkpoint(folder, config, seed=0)


SPELLINGS = {
    "type": ("llama", {"rope_theta": 50, "rope_scaling": {"type": "yarn", **YARN}}),
    "version 5": ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 50, **YARN}}),
    "the inner base wins": ("llama", {"rope_theta": 9, "rope_parameters": {"rope_theta": 50}}),
    "rope_scaling replaces the base too": (
        "qwen2",
        {"rope_parameters": {"rope_theta": 50}, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
    "null scaling": ("qwen2", {"rope_parameters": {"rope_theta": 50}, "rope_scaling": None}),
    "yarn without its length": (
        "qwen3",
        {"max_position_embeddings": 32, "rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
    ),
    "neox 4": ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50}),
    "phi3 su": ("phi3", {**PHI_LENGTHS, "rope_scaling": {"type": "su", **FACTORS}}),
    "phi3 yarn": ("phi3", {**PHI_LENGTHS, "rope_scaling": {"type": "yarn", **FACTORS}}),
    "gemma3 bases": ("gemma3_text", {"rope_theta": 300, "rope_local_base_freq": 20}),
    "gemma3 layer_types win": ("gemma3_text", {"layer_types": [FULL, SLIDING, SLIDING, FULL]}),
    "gemma3 every sixth": (
        "gemma3_text",
        {"sliding_window_pattern": ABSENT, "num_hidden_layers": 7},
    ),
    "gemma ignores hidden_act": ("gemma2", {"hidden_act": "relu"}),
    "gemma2 absent caps": (
        "gemma2",
        dict.fromkeys(
            ("attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"), ABSENT
        ),
    ),
    "gemma absent heads": (
        "gemma3_text",
        dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim"), ABSENT),
    ),
    "mistral with layer_types": ("ministral", {"model_type": "mistral"}),
    "mistral absent KV heads": ("mistral", WIDE),
    "mistral null head_dim": ("mistral", {"head_dim": None}),
    "qwen absent KV heads": ("qwen2", WIDE),
    "qwen null KV heads": ("qwen2", {**WIDE, "num_key_value_heads": None}),
    "qwen3 absent head_dim": ("qwen3", {"head_dim": ABSENT}),
    "qwen unused window": ("qwen2", {"sliding_window": 4, "max_window_layers": 0}),
    "llama absent KV heads": ("llama", WIDE),
    "phi3 absent KV heads": ("phi3", {"num_key_value_heads": ABSENT}),
}


@pytest.mark.parametrize("case", SPELLINGS)
@pytest.mark.slow
def test_transformers_reads_the_same_model_and_we_read_what_it_saves(case, tmp_path):
    write(tmp_path, *SPELLINGS[case])
    ids, oracle = random_ids(1, 24), reference(tmp_path)
    ours = load(tmp_path, kernels="eager")(ids)
    assert_logits_match(ours, oracle(ids).logits)
    oracle.config.save_pretrained(tmp_path)
    assert "rope_theta" not in json.loads((tmp_path / "config.json").read_text())
    assert torch.equal(load(tmp_path, kernels="eager")(ids), ours)


@pytest.mark.parametrize(
    ("layout", "dropped", "read"),
    [
        (
            "gemma3_text",
            {"rope_scaling": {"type": "linear", "factor": 3.0}},
            {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        ),
        (
            "gpt_neox",
            {"rope_theta": 50, "partial_rotary_factor": 0.5, "rotary_pct": ABSENT},
            {"rotary_emb_base": 50, "rotary_pct": 0.5},
        ),
    ],
)
def test_a_spelling_that_transformers_drops_takes_effect(tmp_path, layout, dropped, read):
    ids = random_ids(1, 24)
    write(tmp_path, layout, read)
    expected = reference(tmp_path)(ids).logits
    write(tmp_path, layout, dropped)
    assert_logits_match(load(tmp_path)(ids), expected)
    assert (reference(tmp_path)(ids).logits - expected).abs().max() > 0.01


def test_mistrals_window_is_4096_when_absent_and_none_when_null(tmp_path):
    small = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": ABSENT}
    ids, logits = random_ids(1, 4200), []
    for window in (ABSENT, None):
        write(tmp_path, "mistral", {**small, "sliding_window": window})
        oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
        logits.append(load(tmp_path)(ids))
        assert_logits_match(logits[-1], oracle(ids).logits)
    differs = (logits[0] - logits[1]).abs().amax(-1)[0] > 1e-4
    assert differs.nonzero()[0] == 4096


@pytest.mark.parametrize(
    ("layout", "legacy"),
    [
        ("falcon", {"model_type": "RefinedWebModel", "multi_query": True, "parallel_attn": True}),
        ("falcon_rw", {"model_type": "RefinedWebModel", "alibi": True, "bias": True}),
        ("falcon_40b", {"model_type": "RefinedWeb", "n_head_kv": 2, "parallel_attn": True}),
    ],
)
def test_legacy_falcon_loads_without_its_code(layout, legacy):
    folder, ids = tiny(layout).path, random_ids(1, 17)
    expected = reference(folder)(ids).logits
    sizes = {"hidden_size": 96, "n_head": 6, "n_layer": 4, "vocab_size": 257}
    code = {"AutoConfig": "rw.RWConfig", "AutoModelForCausalLM": "rw.RWForCausalLM"}
    (folder / "config.json").write_text(json.dumps({**sizes, **legacy, "auto_map": code}))
    (folder / "rw.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    assert_logits_match(load(folder)(ids), expected)
    assert not (folder / "ran").exists()


def test_another_architecture_is_told_what_there_is(model):
    with editing_config(model.path) as config:
        config.update(model_type="rwkv")
    with pytest.raises(CheckpointError, match=r"config\.json.*rwkv.*llmlab\.diff") as caught:
        load(model.path)
    assert all(family in str(caught.value) for family in FAMILIES)


def multimodal(folder, tied):
    text = {**CONFIGS["gemma3_text"], "vocab_size": 257, "tie_word_embeddings": tied}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, tie_word_embeddings=tied
    )
    torch.manual_seed(0)
    made = transformers.Gemma3ForConditionalGeneration(config).requires_grad_(False)
    for parameter in made.parameters():
        parameter.normal_(0, 0.15)
    made.save_pretrained(folder)
    return made


@pytest.mark.parametrize("tied", [True, False])
def test_gemma3_within_its_multimodal_checkpoint(tmp_path, tied):
    made, ids = multimodal(tmp_path, tied), random_ids(2, 17)
    model, expected = load(tmp_path), made(ids).logits
    assert "language_model.model.layers.0.self_attn.q_norm.weight" in model.weights
    assert all(name.startswith("language_model.") for name in model.weights)
    assert_logits_match(model(ids), expected)

    for part in (made, made.model) if tied else (made,):  # as a training script would save them
        with editing_tensors(tmp_path) as tensors:
            tensors.clear()
            tensors.update({name: value.clone() for name, value in part.state_dict().items()})
        assert_logits_match(load(tmp_path)(ids), expected)


def test_a_multimodal_placement_converts_to_a_device_map_and_back(tmp_path):
    multimodal(tmp_path, tied=True)
    model, ids = load(tmp_path, placement={"1-2": "disk"}), random_ids(1, 9)
    theirs = transformers.Gemma3ForConditionalGeneration.from_pretrained(
        tmp_path, device_map=llmlab.to_device_map(model), offload_folder=tmp_path / "offload"
    )
    assert_logits_match(theirs(ids).logits.detach(), model(ids))
    assert llmlab.from_device_map(theirs.hf_device_map, model) == model.placement


def test_gemma3_4b_leaves_most_of_its_sizes_to_the_defaults(tmp_path):
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = {"model_type": "gemma3", "torch_dtype": "bfloat16", "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        theirs = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**text))
    plan = llmlab.plan(tmp_path, memory={"cpu": "64GiB"})
    assert plan.usage.weights["cpu"] == 2 * theirs.num_parameters()


def refusal(folder, layout, change, call):
    """The error for a config that has no weights beside it, and so must fail by itself."""
    (folder / "config.json").write_text(json.dumps({"vocab_size": 257} | CONFIGS[layout] | change))
    with pytest.raises(CheckpointError) as caught:
        call(folder)
    assert str(folder / "config.json") in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("layout", "change", "words"),
    [
        ("gemma2", {"use_bidirectional_attention": True}, "llmlab.diff"),
        ("qwen3", {"is_causal": False}, "llmlab.diff"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3_text", {"sliding_window": None}, "sliding_window"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5}}, "must be under full_attention"),
        ("llama", {"rope_parameters": {FULL: {"rope_theta": 5}}}, "by layer type"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("qwen2", {"rope_scaling": {"type": "default", "mrope_section": [4, 4]}}, "mrope_section"),
        ("qwen2", {"layer_types": [SLIDING] * 4}, "Set use_sliding_window to true"),
        (
            "smollm3",
            {"layer_types": [SLIDING] * 4, "sliding_window": 6, "use_sliding_window": False},
            "Set use_sliding_window to true",
        ),
        (
            "mistral",
            {"layer_types": [SLIDING] * 4, "sliding_window": None},
            "needs a sliding_window, and none is in use",
        ),
        ("mistral", {"layer_types": [FULL]}, "each of the 4 blocks"),
        ("mistral", {"layer_types": ["chunked_attention"] * 4}, "layer_types"),
        ("phi3", {"rope_scaling": {"type": "su", **FACTORS, "long_factor": [1]}}, "list of 6"),
        ("falcon", {"model_type": "RefinedWeb", "new_decoder_architecture": False}, "new_decoder"),
        ("mpt", {"attn_config": {"qk_ln": True, "qk_gn": True}}, "contradicts"),
        ("mpt", {"attn_config": {"qk_ln": True}, "norm_type": "rmsnorm"}, "attn_config.qk_ln"),
        ("mpt", {"attn_config": {"rope": True, "rope_dail_config": {"type": "xpos"}}}, "xpos"),
        ("mpt", {"ffn_config": {"ffn_type": "mb_dmoe"}}, "ffn_config.ffn_type"),
        ("mpt", {"logit_scale": 2, "final_logit_softcapping": 30}, "logit_scale"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, layout, change, words):
    assert words in refusal(tmp_path, layout, change, load)


@pytest.mark.parametrize(
    ("layout", "key", "value"),
    [
        ("llama", "vocab_size", 2**24 + 1),
        ("llama", "hidden_size", 6 * 10**9),
        ("llama", "intermediate_size", 10**400),
        ("llama", "num_hidden_layers", 4097),
        ("llama", "num_attention_heads", 2**14 + 1),
        ("llama", "num_key_value_heads", 0),
        ("llama", "rope_scaling", [[[[2]]]]),
        ("llama", "max_position_embeddings", 2**31),
        ("llama", "rope_theta", float("inf")),
        ("llama", "rms_norm_eps", float("nan")),
        ("llama3", "head_dim", 2**30),
        ("gemma2", "query_pre_attn_scalar", 0),
        ("gemma3_text", "sliding_window_pattern", 0),
        ("mistral", "sliding_window", -5),
        ("gpt2", "n_inner", 1e12),
        ("mpt", "expansion_ratio", 1e12),
        ("mpt", "expansion_ratio", 1e-9),
    ],
    ids=lambda value: f"{value}"[:24],
)
def test_an_absurd_size_is_named_before_anything_is_built(tmp_path, layout, key, value):
    for call in (load, lambda folder: llmlab.plan(folder, memory={"cpu": "1GiB"})):
        assert f"{key} = " in refusal(tmp_path, layout, {key: value}, call)


@pytest.mark.slow
def test_the_largest_sizes_allowed_fail_against_the_weights_without_being_allocated():
    folder = tiny("llama3").path
    with editing_config(folder) as config:
        config.update(dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size"), 2**24))
        config.update(num_hidden_layers=4096, num_attention_heads=2**14, head_dim=2**14)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=r"Wrong shape.*config\.json"):
            llmlab.load(folder)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
