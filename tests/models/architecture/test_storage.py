"""The ways in which one model's tensors are named and stacked, and the tensors that are skipped."""

import pytest
import torch
import transformers

from llmlab import CheckpointError
from tests.models.architecture.cases import CASES, QWEN, WIDE
from tests.models.oracle import build_random
from tests.support import (
    assert_logits_match,
    editing_config,
    editing_tensors,
    load,
    random_ids,
    tiny,
)

IDS = random_ids(2, 11, 90)  # the ids above these stand for images and sound
TOKENS = {"image_token_id": 99, "video_token_id": 98}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 60, "num_position_embeddings": 4, "patch_size": 2}
GEMMA_TOWER = {**TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}
SOUND = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
PIXTRAL = {**TOWER, "model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 2}
SECTIONS = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN_VL = {**WIDE, "rope_parameters": SECTIONS}

# The outer model_type, the text model's, its options, and the outer options.
MULTIMODAL = {
    "qwen3_vl": ("qwen3_vl", "qwen3_vl_text", QWEN_VL, {"vision_config": QWEN_TOWER}),
    "qwen3_vl_moe": (
        *("qwen3_vl_moe", "qwen3_vl_moe_text", {**QWEN_VL, **QWEN}),
        {"vision_config": QWEN_TOWER},
    ),
    "qwen3_5": (
        *("qwen3_5", *CASES["qwen3_5"]),
        {"vision_config": QWEN_TOWER, "tie_word_embeddings": True},
    ),
    "qwen3_5_moe": ("qwen3_5_moe", *CASES["qwen3_5_moe"], {"vision_config": QWEN_TOWER}),
    "gemma4": ("gemma4", *CASES["gemma4"], {"vision_config": GEMMA_TOWER, "audio_config": SOUND}),
    "gemma4_unified": (
        *("gemma4_unified", *CASES["gemma4_unified"]),
        {"vision_config": {"mm_embed_dim": 8, "patch_size": 2}, "audio_config": {}},
    ),
    "mistral3": (
        *("mistral3", "mistral", {**WIDE, "sliding_window": None}),
        {"vision_config": PIXTRAL, "tie_word_embeddings": False},
    ),
    "ministral3": ("mistral3", *CASES["ministral3"], {"vision_config": PIXTRAL}),
    "mistral4": ("mistral3", *CASES["mistral4"], {"vision_config": PIXTRAL}),
    "kimi_k25": (
        *("kimi_k25", *CASES["deepseek_v3"]),
        {"vision_config": TOWER, "projection_hidden_size": 16, "tie_word_embeddings": False},
    ),
}


def save_multimodal(folder, case):
    outer, inner, text, options = MULTIMODAL[case]
    options = {**TOKENS, **options, "text_config": {**text, "model_type": inner}}
    made = build_random(outer, options)
    made.save_pretrained(folder)
    return made


def store(folder, state):
    with editing_tensors(folder) as tensors:
        tensors.clear()
        tensors.update({name: value.clone().contiguous() for name, value in state.items()})


@pytest.mark.parametrize("case", MULTIMODAL)
def test_the_text_model_within_a_multimodal_checkpoint(tmp_path, case):
    made = save_multimodal(tmp_path, case)
    model, expected = load(tmp_path, kernels="eager"), made(IDS).logits
    assert all("language_model." in name or name == "lm_head.weight" for name in model.weights)
    assert_logits_match(model(IDS), expected)
    store(tmp_path, made.state_dict())  # as a training script would save it
    assert_logits_match(load(tmp_path, kernels="eager")(IDS), expected)


def test_the_text_model_gives_the_dtype_and_end_token_that_the_outer_config_lacks(tmp_path):
    save_multimodal(tmp_path, "qwen3_5")
    (tmp_path / "generation_config.json").unlink()
    first = (
        load(tmp_path, dtype="bfloat16", kernels="eager")
        .generate(IDS[:1], max_new_tokens=1)
        .token_ids[0]
    )
    with editing_config(tmp_path) as config:
        del config["dtype"]
        config["text_config"].update(dtype="bfloat16", eos_token_id=first)
    model = load(tmp_path, kernels="eager")
    assert set(model.settings.dtypes.values()) == {"bfloat16"}
    assert len(model.generate(IDS[:1], max_new_tokens=5).token_ids) <= 1


def test_qwen3_5_that_was_loaded_for_text_alone_and_saved_again(tmp_path):
    expected = save_multimodal(tmp_path, "qwen3_5_moe")(IDS).logits
    text = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    text.save_pretrained(tmp_path / "text")
    assert_logits_match(load(tmp_path / "text")(IDS), expected)
    store(tmp_path, text.state_dict())  # beside the multimodal config
    assert_logits_match(load(tmp_path)(IDS), expected)


@pytest.mark.parametrize(
    "case",
    ["mixtral", "minimax_m2", "granitemoe", "granite4", "olmoe", "lfm2_moe", "nemotron_h-experts"],
)
def test_experts_as_transformers_holds_them_give_the_same_bits(tmp_path, case):
    made = build_random(*CASES[case])
    made.save_pretrained(tmp_path)
    published = load(tmp_path, kernels="eager")
    expected, names = published(IDS), set(published.weights)
    store(tmp_path, made.state_dict())
    stacked = load(tmp_path, kernels="eager")
    assert set(stacked.weights) != names
    assert torch.equal(stacked(IDS), expected)


@pytest.mark.parametrize("width", [22, 30, 60], ids=["apart", "square gate_up", "square down"])
def test_transposed_experts_are_told_by_the_shape_of_either_matrix(tmp_path, width):
    made = build_random("qwen3_moe", {**WIDE, **QWEN, "moe_intermediate_size": width})
    made.save_pretrained(tmp_path)
    state, expected = made.state_dict(), made(IDS).logits
    for flip in (False, True):
        store(tmp_path, {name: t.mT if flip and t.ndim == 3 else t for name, t in state.items()})
        assert_logits_match(load(tmp_path, kernels="eager")(IDS), expected)


@pytest.mark.parametrize(
    ("removed", "added", "words"),
    [
        ("experts.5.w3", None, r"Missing: model\.layers\.1\.block_sparse_moe\.experts\.5\.w3"),
        (None, "experts.8.w1", r"Unexpected: model\.layers\.1\.block_sparse_moe\.experts\.8\.w1"),
        (None, "experts.7.w2", r"Wrong shape: model\.layers\.1\.block_sparse_moe\.experts\.7\.w2"),
    ],
)
def test_one_wrong_expert_is_named(removed, added, words):
    folder = tiny("mixtral").path
    with editing_tensors(folder) as tensors:
        name = f"model.layers.1.block_sparse_moe.{removed or added}.weight"
        tensors.pop(name, None)
        if added:
            tensors[name] = torch.ones(40, 96)
    with pytest.raises(CheckpointError, match=words):
        load(folder)


@pytest.mark.parametrize(
    ("layout", "count", "draft"),
    [
        ("deepseek_v3", {"num_nextn_predict_layers": 2}, "model.layers.5."),
        ("glm4_moe", {}, "model.layers.4."),
        ("glm_moe_dsa", {"num_nextn_predict_layers": 1}, "model.layers.4."),
        ("minimax_m2", {"num_mtp_modules": 3}, "model.layers.6."),
        ("qwen3_next", {}, "mtp.layers.0."),
        ("qwen2", {"model_type": "mimo"}, "model.mtp_layers.0."),
        ("nemotron_h", {}, "mtp.layers.0."),
    ],
)
def test_draft_layers_are_skipped_but_no_other_extra_block_is(layout, count, draft):
    model = tiny(layout, kernels="eager")
    with editing_config(model.path) as config:
        config.update(count)
    with editing_tensors(model.path) as tensors:
        last = {name.partition("layers.3.")[2]: t for name, t in tensors.items() if "s.3." in name}
        tensors.update({draft + name: t.clone() for name, t in last.items()})
        tensors[f"{draft}eh_proj.weight"] = torch.ones(96, 192)
    assert torch.equal(load(model.path, kernels="eager")(IDS), model(IDS))
    with editing_tensors(model.path) as tensors:
        tensors["model.layers.7.input_layernorm.weight"] = torch.ones(96)
    with pytest.raises(CheckpointError, match=r"Unexpected: model\.layers\.7\.input_layernorm"):
        load(model.path)


def test_gemma4_skips_the_stored_keys_and_values_of_blocks_that_share():
    model = tiny("gemma4", kernels="eager")
    with editing_tensors(model.path) as tensors:
        for name in ("k_proj", "v_proj", "k_norm"):
            stored = f"model.layers.{{}}.self_attn.{name}.weight"
            tensors[stored.format(3)] = 2 * tensors[stored.format(1)]
    assert torch.equal(load(model.path, kernels="eager")(IDS), model(IDS))
