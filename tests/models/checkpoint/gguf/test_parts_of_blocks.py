"""Files with experts, recurrent blocks, latent attention, and Gemma 4's parts."""

import warnings

import gguf
import pytest
import torch

import llmlab
from llmlab import CheckpointError, LlmlabError
from llmlab.kernels.formats.blocks import Blocks
from llmlab.models.checkpoint.gguf import file as gguf_file
from tests.models.checkpoint.gguf import respelling
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.models.checkpoint.gguf.models import MODELS, tiny_checkpoint
from tests.support import assert_logits_match, load, random_ids

pytestmark = pytest.mark.slow

IDS = random_ids(2, 12)


def assert_is_the_original(path, folder):
    with warnings.catch_warnings(action="error"):
        model, original = load(path, kernels="eager"), load(folder, kernels="eager")
    assert model.sites == original.sites
    assert_logits_match(model(IDS), original(IDS))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_is_the_original(tmp_path, path, name):
    folder = tiny_checkpoint(tmp_path, name)
    model = assert_is_the_original(convert(folder).write(path), folder)
    logits = model(IDS)
    model.place("disk")
    assert torch.equal(model(IDS), logits)


@pytest.mark.parametrize("architecture", ["qwen3vl", "qwen3vlmoe"])
def test_the_text_model_of_qwen3_vl(tmp_path, path, architecture):
    folder = checkpoint(tmp_path, "qwen3_moe" if "moe" in architecture else "qwen3")
    draft = convert(folder).set(rope__dimension_sections=[6, 3, 3, 0], n_deepstack_layers=3)
    old, draft.architecture = draft.architecture, architecture
    draft.metadata = {key.replace(old, architecture): v for key, v in draft.metadata.items()}
    assert_is_the_original(draft.write(path), folder)


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("qwen3_5", respelling.merged_projections),
        ("qwen3_next", respelling.grouped_projections),
        ("deepseek_v3", respelling.whole_kv_b),
        ("qwen3_5_moe", respelling.fused_experts),
        ("mixtral", respelling.experts_apart),
        ("qwen2_moe", respelling.quantiser_drops_axes),
        ("granitemoehybrid", respelling.quantiser_drops_axes),
        ("glm4_moe", respelling.draft_block),
        ("nemotron_h_moe", respelling.draft_block),
        ("gemma4", respelling.unused_keys),
    ],
)
def test_other_spellings_are_the_same_model(tmp_path, path, name, respell):
    folder = tiny_checkpoint(tmp_path, name)
    respell(draft := convert(folder))
    assert_is_the_original(draft.write(path), folder)


@pytest.mark.parametrize(
    ("name", "kind"), [("gpt_oss", "MXFP4"), ("qwen3_5_moe", "Q8_0"), ("deepseek_v3", "Q4_0")]
)
def test_quantised_tensors_are_their_widened_values(tmp_path, path, name, kind):
    draft = convert(tiny_checkpoint(tmp_path, name), kind=kind)
    model = load(draft.write(path), kernels="eager")
    for tensor, values in draft.tensors.items():
        draft.tensors[tensor] = gguf.dequantize(*values) if isinstance(values, tuple) else values
    wanted = load(draft.write(tmp_path / "wide.gguf"), kernels="eager")(IDS)
    assert torch.equal(model(IDS), wanted)
    model.place("disk")
    assert torch.equal(model(IDS), wanted)


def test_one_expert_is_read_without_widening_the_others(tmp_path, path, monkeypatch):
    convert(tiny_checkpoint(tmp_path, "gpt_oss"), kind="MXFP4").write(path)
    file, name, widened = gguf_file.GgufFile(path), "blk.1.ffn_up_exps.weight", []
    whole, widen = file.read(name), Blocks.widen
    monkeypatch.setattr(
        Blocks,
        "widen",
        lambda f, parts, n: widened.append(len(parts["blocks"])) or widen(f, parts, n),
    )
    assert torch.equal(file.view(name, torch.tensor([5, 2])), whole[[5, 2]])
    assert sum(widened) == 2 * whole.shape[1]


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4", "nemotron_h_moe", "deepseek_v2"])
def test_a_file_is_planned_as_its_original(tmp_path, path, name):
    folder = tiny_checkpoint(tmp_path, name)
    ours, theirs = (
        llmlab.plan(each, memory={"cpu": "1GB"}, context=64)
        for each in (convert(folder).write(path), folder)
    )
    assert ours.usage.equals(theirs.usage)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4", "granitemoehybrid", "deepseek_v2"])
def test_compare_finds_no_fault_in_a_faithful_file(tmp_path, path, name):
    folder = tiny_checkpoint(tmp_path, name)
    model = load(convert(folder).write(path), kernels="eager")
    assert llmlab.compare(model, "Hello there", reference=folder).first is None


def test_compare_finds_a_score_function_that_the_converter_left_out(tmp_path, path):
    """It writes none unless the config has `scoring_func`, and llama.cpp then takes a softmax."""
    folder = tiny_checkpoint(tmp_path, "deepseek_v3")
    model = load(convert(folder).set(expert_gating_func=None).write(path), kernels="eager")
    first = llmlab.compare(model, "Hello there", reference=folder).first
    assert first.site in ("blocks.1.moe.chosen", "blocks.1.moe.weights")
    assert first.cause == "config"


def test_an_indexer_limits_the_length(tmp_path, path):
    draft = convert(tiny_checkpoint(tmp_path, "glm_moe_dsa")).set(attention__indexer__top_k=8)
    with pytest.raises(LlmlabError, match="indexer"):
        load(draft.write(path), kernels="eager")(IDS)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("deepseek_v3", {"expert_gating_func": 4}, "expert_gating_func = 4 changes"),
        ("deepseek_v3", {"attention__temperature_scale": 0.1}, "temperature_scale = 0.1 changes"),
        ("deepseek_v3", {"attention__key_length": 48}, "key_length = 48 changes"),
        ("glm4_moe", {"nextn_predict_layers": 4}, "nextn_predict_layers = 4 must be"),
        ("granitemoe", {"expert_used_count": 9}, "expert_used_count = 9 must be"),
        ("granitemoe", {"expert_count": 7}, r"Wrong shape: blk\.0\.ffn_gate_exps"),
        ("olmo2", {"expert_count": 8}, "mixture of experts"),
        ("lfm2", {"attention__sliding_window": 4}, "sliding_window = 4 changes"),
        ("gemma4", {"attention__sliding_window_pattern": [True] * 4}, "last block a window"),
        ("qwen3_5", {"ssm__time_step_rank": 5}, "must divide"),
        ("qwen3_5", {"ssm__state_size": 8}, r"Wrong shape: blk\.0\.attn_qkv"),
        ("nemotron_h", {"ssm__norm_epsilon": 0.1}, "norm_epsilon = 0.1 changes"),
    ],
)
def test_what_cannot_be_run_is_refused(tmp_path, path, name, options, words):
    draft = convert(tiny_checkpoint(tmp_path, name)).set(**options)
    with pytest.raises(CheckpointError, match=rf"model\.gguf.*{words}"):
        load(draft.write(path))


def test_matrices_that_expect_rotated_activations_are_refused(draft, path):
    draft.metadata["prism.hadamard.version"] = 1
    with pytest.raises(CheckpointError, match=r"prism\.hadamard\.version = 1 changes"):
        load(draft.write(path))


def test_projections_that_were_fused_on_request_are_refused(draft, path):
    respelling.merge(draft, "attn_qkv", ("attn_q", "attn_k", "attn_v"), respelling.below)
    with pytest.raises(CheckpointError, match="without --fuse-qkv"):
        load(draft.write(path))


def test_a_rate_that_was_stored_unconverted_is_an_onset(tmp_path, path):
    draft = convert(tiny_checkpoint(tmp_path, "qwen3_5"))
    draft.tensors["blk.1.ssm_a"] *= -1
    onset = llmlab.trace(load(draft.write(path), kernels="eager"), "Hello").onset
    assert (onset.site, onset.cause) == ("blocks.1.delta.decay", "weights")
    assert "blk.1.ssm_a" in str(onset)
