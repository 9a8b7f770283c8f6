"""Every layout against transformers, on checkpoints that transformers made and saved."""

import pytest
import torch
import transformers

import llmlab
from tests.models.oracle import check_against, reference, save_random
from tests.support import (
    ALL_LAYOUTS,
    BANANA,
    DENSE_LAYOUTS,
    GPT2,
    PYTHIA,
    SMOLLM,
    assert_logits_match,
    load,
    random_ids,
    tiny,
)

SIZES = {"hidden_size": 60, "num_attention_heads": 6, "num_hidden_layers": 3}
LLAMA = {**SIZES, "intermediate_size": 77}
GPT = {"n_embd": 60, "n_head": 6, "n_layer": 3, "n_positions": 64}
MPT = {"d_model": 60, "n_heads": 6, "n_layers": 3}
RW = {**SIZES, "multi_query": False, "parallel_attn": False, "bias": True}
GROUPED = {**SIZES, "new_decoder_architecture": True, "num_kv_heads": 2}
GQA = {**LLAMA, "num_key_value_heads": 2, "head_dim": 16}
WINDOWED = {**GQA, "sliding_window": 5}
QWEN_WINDOWS = {**WINDOWED, "use_sliding_window": True, "max_window_layers": 1}
GEMMA = {**WINDOWED, "query_pre_attn_scalar": 9}
PHI = {**LLAMA, "num_key_value_heads": 2, "pad_token_id": 0}
LAYER_TYPES = {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}
LINEAR = {"rope_type": "linear", "factor": 3.0}
MULTIPLIERS = {
    "embedding_multiplier": 3.3,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.4,
    "logits_scaling": 6.0,
}


def longrope(trained):
    factors = {"short_factor": [1, 1.1, 1.3, 1.6, 2], "long_factor": [1.5, 2, 3, 5, 8]}
    return {
        **PHI,
        "max_position_embeddings": 200,
        "original_max_position_embeddings": trained,
        "rope_scaling": {"type": "longrope", **factors},
    }


CASES = {
    "llama-linear": ("llama", {**GQA, "rope_scaling": LINEAR, "max_position_embeddings": 16}),
    "llama-llama3": ("llama", {**GQA, "rope_scaling": LLAMA3, "rope_theta": 50.0}),
    "llama-yarn": ("llama", {**GQA, "rope_scaling": YARN, "max_position_embeddings": 16}),
    "llama-yarn-options": (
        "llama",
        {
            **GQA,
            "rope_scaling": YARN
            | {"beta_fast": 2, "beta_slow": 0.1, "truncate": False}
            | {"mscale": 1.0, "mscale_all_dim": 0.4},
        },
    ),
    "neox-yarn": (
        "gpt_neox",
        {**LLAMA, "rotary_pct": 0.6, "rope_scaling": {**YARN, "attention_factor": 1.3}},
    ),
    "falcon-linear": ("falcon", {**SIZES, "rope_scaling": LINEAR}),
    "mistral": ("mistral", WINDOWED),
    "mistral-no-window": ("mistral", {**GQA, "sliding_window": None}),
    "ministral": ("ministral", {**WINDOWED, **LAYER_TYPES}),
    "qwen2": ("qwen2", {**WINDOWED, "max_window_layers": 0, "tie_word_embeddings": True}),
    "qwen2-windows": ("qwen2", QWEN_WINDOWS),
    "qwen3": ("qwen3", {**QWEN_WINDOWS, "attention_bias": True, "rope_scaling": YARN}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma2-no-caps": (
        "gemma2",
        {**GEMMA, **LAYER_TYPES, "attn_logit_softcapping": None, "final_logit_softcapping": None},
    ),
    "gemma3": ("gemma3_text", {**GEMMA, "sliding_window_pattern": 2, "rope_scaling": LINEAR}),
    "gemma3-two-original-lengths": (
        "gemma3_text",
        {**GEMMA, **LAYER_TYPES, "rope_scaling": LLAMA3, "original_max_position_embeddings": 4},
    ),
    "phi3": ("phi3", {**PHI, "sliding_window": 5, "partial_rotary_factor": 0.6}),
    "phi3-short": ("phi3", longrope(40)),
    "phi3-long": ("phi3", longrope(16)),
    "phi3-switching": ("phi3", longrope(26)),
    "granite": ("granite", {**GQA, **MULTIPLIERS, "attention_bias": True, "mlp_bias": True}),
    "granite-plain": ("granite", {**LLAMA, "tie_word_embeddings": True}),
    "smollm3": ("smollm3", {**PHI, "num_hidden_layers": 5}),
    "smollm3-windows": (
        "smollm3",
        {**PHI, "no_rope_layers": [0, 1, 0], "use_sliding_window": True, "sliding_window": 5},
    ),
    "olmo2": ("olmo2", {**PHI, "attention_bias": True}),
    "olmo3": ("olmo3", {**PHI, "num_hidden_layers": 5, "sliding_window": 5, "rope_scaling": YARN}),
    "olmo3-layer-types": ("olmo3", {**PHI, **LAYER_TYPES, "sliding_window": 5, "rope_theta": 50.0}),
    "glm4": ("glm4", {**GQA, "pad_token_id": 0}),
    "glm4-options": (
        "glm4",
        {**GQA, "pad_token_id": 0, "attention_bias": False, "partial_rotary_factor": 1.0},
    ),
    "cohere2": ("cohere2", {**PHI, "num_hidden_layers": 5, "sliding_window": 5}),
    "cohere2-options": (
        "cohere2",
        {**PHI, **LAYER_TYPES, "sliding_window": 5, "attention_bias": True, "logit_scale": 0.7},
    ),
    "llama-mha": ("llama", LLAMA),
    "llama-gqa": ("llama", {**LLAMA, "num_key_value_heads": 2, "rope_theta": 500.0}),
    "llama-options": (
        "llama",
        {
            **LLAMA,
            "num_key_value_heads": 1,
            "head_dim": 14,
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
            "rms_norm_eps": 0.01,
            "hidden_act": "gelu",
        },
    ),
    "gpt2": ("gpt2", GPT),
    "gpt2-options": (
        "gpt2",
        {
            **GPT,
            "n_inner": 77,
            "scale_attn_by_inverse_layer_idx": True,
            "reorder_and_upcast_attn": True,
            "activation_function": "relu",
            "tie_word_embeddings": False,
        },
    ),
    "gpt2-unscaled": ("gpt2", {**GPT, "scale_attn_weights": False}),
    "bigcode-mqa": ("gpt_bigcode", GPT),
    "bigcode-mha": ("gpt_bigcode", {**GPT, "multi_query": False}),
    "gptj": ("gptj", {**GPT, "rotary_dim": 6}),
    "neox": ("gpt_neox", {**LLAMA, "rotary_pct": 0.4, "rotary_emb_base": 300}),
    "neox-sequential": (
        "gpt_neox",
        {**LLAMA, "rotary_pct": 1.0, "use_parallel_residual": False, "attention_bias": False},
    ),
    "falcon-7b": ("falcon", SIZES),
    "falcon-40b": ("falcon", GROUPED),
    "falcon2": ("falcon", {**GROUPED, "num_ln_in_parallel_attn": 1, "rope_theta": 500042.0}),
    "falcon-rw": ("falcon", {**RW, "alibi": True}),  # six heads' slopes are exact in bfloat16
    "falcon-rw-rotary": ("falcon", {**RW, "ffn_hidden_size": 77}),
    "bloom": ("bloom", {"hidden_size": 60, "n_head": 12, "n_layer": 3}),
    "bloom-post-norm": (
        "bloom",
        {
            "hidden_size": 60,
            "n_head": 5,
            "n_layer": 3,
            "apply_residual_connection_post_layernorm": True,
        },
    ),
    "mpt": ("mpt", MPT),
    "mpt-options": ("mpt", {**MPT, "attn_config": {"clip_qkv": 0.8, "softmax_scale": 0.5}}),
}


@pytest.mark.parametrize("case", CASES)
def test_tiny_models_match_transformers(case, tmp_path):
    save_random(tmp_path, *CASES[case])
    assert (tmp_path / "model.safetensors.index.json").exists()
    check_against(reference(tmp_path), load(tmp_path), random_ids(2, 23, 101), 8)


@pytest.mark.parametrize("family", ALL_LAYOUTS)
def test_tiny_writes_the_published_layout(family):
    model = tiny(family)
    oracle, report = transformers.AutoModelForCausalLM.from_pretrained(
        model.path, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(report.values())
    ids = random_ids(1, 17)
    assert_logits_match(model(ids), oracle(ids).logits.detach())


@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
def test_eager_overflows_where_transformers_does(layout):
    """q·k is 100,000 in block 0: too much for float16 until it is scaled."""
    model = tiny(layout, kernels="eager", dtype="float16")
    ids = random_ids(1, 1)
    largest = llmlab.trace(model, ids).by_token("blocks.0.attn.qk").absmax.item()
    norms = [n for n in model.weights if ".0." in n and ("ln_" in n or "norm" in n)]
    # Where q and k have norms of their own, those set their size.
    scaled = [n for n in norms if "q_norm" in n or "k_norm" in n]
    scaled = scaled or {norms[0], norms[0].replace("weight", "bias")} & set(model.weights)
    offset = 1 if "gemma" in layout else 0
    factor = (100_000 / largest) ** 0.5
    oracle = reference(model.path, torch.float16)
    for name in scaled:
        model.weights[name] = (model.weights[name] + offset) * factor - offset
        oracle.get_parameter(name).copy_(model.weights[name])
    survives = layout in (
        "gptj",
        "bloom",
        "gemma2",
        "mpt_clipped",
    )  # by float32, fusion, cap, clamp
    assert bool(oracle(ids).logits.isfinite().all()) == survives
    assert bool(model(ids).isfinite().all()) == survives


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gemmas_scale_and_norm_round_as_they_do_in_transformers(dtype):
    model, ids = tiny("gemma3", kernels="eager", dtype=dtype), random_ids(1, 17)
    theirs = reference(model.path, dtype).model
    run = llmlab.trace(model, ids, keep=["embed", "blocks.0.ln1"])
    assert torch.equal(run["embed"], theirs.embed_tokens(ids))
    assert torch.equal(run["blocks.0.ln1"], theirs.layers[0].input_layernorm(run["embed"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOLLM, PYTHIA])
def test_published_weights_match_transformers(name):
    model = load(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for text in (BANANA, " naïve 香蕉 🍌\n\nno.12345"):
        assert model.tokenizer.encode(text) == tokenizer(text).input_ids
    ids = torch.tensor([model.tokenizer.encode(BANANA)])
    check_against(reference(name), model, ids, 8)
    assert_logits_match(model(["Hello", BANANA])[1:], model(ids))


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOLLM, PYTHIA])
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_disk_equals_cpu_on_misaligned_files(name, dtype):
    model = load(name, dtype=dtype)

    def logits():
        return llmlab.trace(model, BANANA, max_new_tokens=3, keep="logits")["logits"]

    expected = logits()
    model.place("disk")
    assert torch.equal(logits(), expected)
