import warnings

import numpy as np
import pytest
import torch

import llmlab
from llmlab import CheckpointError
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.support import assert_logits_match, load, random_ids

pytestmark = pytest.mark.slow

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 8 for i in range(6)],
    "long_factor": [2.0 + i for i in range(6)],
}
GEMMA3 = {"query_pre_attn_scalar": 24, "sliding_window_pattern": 6, "num_hidden_layers": 7}
NARROW = {"hidden_size": 12, "intermediate_size": 8, "head_dim": 4, "query_pre_attn_scalar": 2}
CASES = [
    ("llama", {}),
    ("llama_mha", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ("llama3", {}),
    ("mistral", {"sliding_window": None, "head_dim": 24, "rope_theta": 1e6}),
    ("qwen2", {}),
    ("qwen3", {"rope_scaling": YARN}),
    ("qwen3", {"rope_scaling": YARN | {"beta_fast": 2.0}}),
    ("gemma2", {"query_pre_attn_scalar": 24}),
    ("gemma2", NARROW | {"num_hidden_layers": 46}),
    ("gemma3_text", GEMMA3),
    ("gemma3_text", GEMMA3 | {"rope_local_base_freq": 500.0, "final_logit_softcapping": 3.0}),
    ("gemma3_text", GEMMA3 | NARROW | {"num_hidden_layers": 62}),
    ("phi3", {}),
    ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 16}),
    ("gpt2", {"n_inner": 160}),
    ("gpt_bigcode", {}),
    ("gpt_neox", {}),
    ("gpt_neox", {"use_parallel_residual": False, "hidden_size": 264, "rotary_pct": 0.69}),
    ("falcon", {}),
    ("falcon_40b", {}),
    ("falcon_40b", {"num_ln_in_parallel_attn": 1, "tie_word_embeddings": False}),
    ("bloom", {}),
    ("mpt", {"attn_config": {"alibi_bias_max": 16, "clip_qkv": 1.5}}),
    ("mpt", {"no_bias": False, "attn_config": {"alibi": False}}),
]


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_a_converted_model_is_the_original(tmp_path, path, family, changes):
    folder = checkpoint(tmp_path, family, **changes)
    convert(folder).write(path)
    with warnings.catch_warnings(action="error"):
        model, original = load(path, kernels="eager"), load(folder, kernels="eager")
    ids = random_ids(2, 24)
    assert model.sites == original.sites
    assert_logits_match(model(ids[:, :9]), original(ids[:, :9]))  # before longrope switches
    assert_logits_match(logits := model(ids), original(ids))
    model.place("disk")
    assert torch.equal(model(ids), logits)


def test_gemma3_may_have_no_window(tmp_path, path):
    folder = checkpoint(tmp_path, "gemma3_text", query_pre_attn_scalar=24, sliding_window_pattern=1)
    convert(folder).set(attention__sliding_window=None).write(path)
    ids = random_ids(1, 24)
    assert_logits_match(load(path, kernels="eager")(ids), load(folder, kernels="eager")(ids))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama3", "gemma2", "falcon_40b", "gpt2"])
def test_compare_finds_no_fault_in_a_faithful_file(tmp_path, path, family, dtype):
    folder = checkpoint(tmp_path, family, query_pre_attn_scalar=24)
    model = load(convert(folder).write(path), dtype=dtype, kernels="eager")
    assert llmlab.compare(model, "Hello there", reference=folder).first is None


def test_rounded_divisors_are_no_fault_at_late_positions(tmp_path, path):
    folder = checkpoint(tmp_path, "llama3", num_hidden_layers=1)
    model = load(convert(folder).write(path), kernels="sdpa")
    assert llmlab.compare(model, random_ids(1, 1500), reference=folder).first is None


@pytest.mark.parametrize(
    ("family", "changes", "site"),
    [("mistral", {}, "blocks.0.attn."), ("gpt_neox", {"rope_theta": 500.0}, "blocks.0.attn.rot_q")],
)
def test_compare_finds_what_the_converter_left_out(tmp_path, path, family, changes, site):
    folder = checkpoint(tmp_path, family, **changes)
    model = load(convert(folder).set(rope__freq_base=None).write(path), kernels="eager")
    first = llmlab.compare(model, "Past the window", reference=folder).first
    assert first.cause == "config"
    assert first.site.startswith(site)


@pytest.mark.parametrize("pattern", [3, [True, True, False, True]])
def test_a_stated_pattern_of_windows_is_followed(tmp_path, path, pattern):
    folder = checkpoint(tmp_path, "gemma3_text", query_pre_attn_scalar=24)
    convert(folder).set(attention__sliding_window_pattern=pattern).write(path)
    assert_logits_match(
        *(load(each, kernels="eager")("Past the window") for each in (path, folder))
    )


def test_a_vocabulary_without_its_padding_is_still_compared(tmp_path, path):
    folder = checkpoint(tmp_path, "gemma2", query_pre_attn_scalar=24, vocab_size=321)
    draft = convert(folder)
    draft.tensors["token_embd.weight"] = draft.tensors["token_embd.weight"][:257]
    model, original = load(draft.write(path), kernels="eager"), load(folder, kernels="eager")
    result = llmlab.compare(model, "Hello", reference=original, max_new_tokens=2)
    assert result.first is None
    assert result.blame.kl.max() < 1e-9
    assert "first 257 logits" in repr(result)
    assert original("Hello").shape[-1] == 321


def test_bloom_has_no_context_limit(tmp_path, path):
    """Its converter writes the hidden size in place of one."""
    model = load(convert(checkpoint(tmp_path, "bloom")).write(path), kernels="eager")
    assert model(random_ids(1, 100)).shape[1] == 100


def test_an_option_that_is_not_applied_is_flagged(draft, path):
    draft.set(vocab_size=257, expert_count=0, logit_scale=0.5, attention__scale=0.1).write(path)
    with pytest.warns(UserWarning, match=r": llama\.attention\.scale, llama\.logit_scale\.$"):
        load(path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"expert_count": 8, "expert_used_count": 2}, r"no matrix blk\.0\.ffn_down_exps"),
        ({"swiglu_clamp_exp": [0.0, 0.0, 7.0, 0.0]}, "swiglu_clamp_exp = .* changes"),
        ({"attention__causal": False}, "only causal"),
        ({"pooling_type": 1}, "for embeddings"),
        ({"attention__value_length": 8}, "value_length = 8 changes"),
        ({"block_count": None}, r"no llama\.block_count"),
        ({"block_count": 2**30}, r"llama\.block_count = .* from 1 to"),
        ({"block_count": 5}, r"Missing: blk\.4.* convert the file again"),
        ({"block_count": 3}, r"Unexpected: blk\.3"),
        ({"attention__head_count_kv": [2, 2, 1, 1]}, "differs between blocks"),
        ({"attention__head_count_kv": [2, 2]}, "for each of the 4 blocks"),
        ({"attention__head_count_kv": 3}, r"Wrong shape: blk\.0\.attn_k"),
        ({"attention__layer_norm_rms_epsilon": float("nan")}, "epsilon = NaN must be"),
        ({"rope__dimension_count": 8}, "changes the model's mathematics"),
        ({"rope__scaling__type": "new"}, "is not implemented"),
        ({"rope__scaling__type": "longrope"}, "scaling is unknown"),
    ],
)
def test_what_cannot_be_run_is_refused(draft, path, options, words):
    with pytest.raises(CheckpointError, match=rf"model\.gguf.*{words}"):
        load(draft.set(**options).write(path))


@pytest.mark.parametrize("divisors", [[1.0] * 7, [0.0] * 8, [np.inf] * 8])
def test_bad_divisors_are_refused(draft, path, divisors):
    draft.tensors["rope_freqs.weight"] = np.float32(divisors)
    with pytest.raises(CheckpointError, match=r"rope_freqs\.weight must hold 8 numbers"):
        load(draft.write(path))


@pytest.mark.parametrize(
    ("architecture", "kind", "words"),
    [
        ("mamba", "model", "mamba.*llmlab has: llama.*llmlab.diff"),
        ("llama", "adapter", "LoRA adapter"),
        ("clip", "mmproj", "projector"),
        ("llama", "imatrix", "imatrix"),
        ("llama", "model", "no matrix token_embd"),
    ],
)
def test_other_kinds_of_file_are_named(draft, path, architecture, kind, words):
    draft.architecture, draft.metadata["general.type"], draft.tensors = architecture, kind, {}
    with pytest.raises(CheckpointError, match=words):
        load(draft.write(path))
