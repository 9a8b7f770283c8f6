"""llama.cpp itself, on tiny random mixtures, hybrids, and models with latent attention."""

import pytest
import torch

import llmlab
from llmlab import LlamaCpp, LlmlabError
from tests.inspect.engines.gguf_files import quantise, runnable
from tests.models.checkpoint.gguf import respelling
from tests.models.checkpoint.gguf.models import MODELS, tiny_checkpoint
from tests.support import load

pytestmark = pytest.mark.full

IDS = torch.randint(256, (1, 11), generator=torch.Generator().manual_seed(0))
# llama.cpp has no node with these values.
UNRECORDED = {
    *("attn.qk", "attn.scores", "attn.pattern", "attn.q_full", "attn.k_full", "attn.z_latent"),
    *("delta.q_norm", "delta.state", "mamba.dt", "mamba.decay", "mamba.state"),
    *("attn.shared_k", "attn.shared_v", "layer_embed", "layer_proj_norm", "layer_input", "stream"),
    "moe.router_norm",
}
ALSO_UNRECORDED = {"qwen3_next": {"delta.k_norm"}, "gemma4_moe": {"moe.weights"}}
# llama.cpp always truncates, and gpt-oss does not.
TRUNCATED = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
# K types take rows of 256, and a quantised cache is rotated in heads of 64 or more.
WIDE = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 256}
WIDE |= {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
Q4_CACHE = {"type_k": "q4_0", "type_v": "q4_0", "flash_attn": True}


def checkpoint(parent, name, **changes):
    own = {"rope_scaling": TRUNCATED} if name == "gpt_oss" else {}
    return tiny_checkpoint(parent, name, **own | changes)


def local(site):
    return site.split(".", 2)[2] if site.startswith("blocks.") else site


@pytest.mark.parametrize(("index", "name"), list(enumerate(MODELS)))
def test_llama_cpp_computes_what_llmlab_does_at_every_site(tmp_path, index, name):
    folder = checkpoint(tmp_path, name)
    exact = {"flash_attn": False, "type_k": "f32", "type_v": "f32"}
    engine = LlamaCpp(runnable(folder).write(tmp_path / "f32.gguf"), n_ubatch=5, **exact)
    dump, model = llmlab.capture(engine, IDS, max_new_tokens=3), load(folder, kernels="eager")
    absent = UNRECORDED | ALSO_UNRECORDED.get(name, set())
    assert set(dump.sites) == {site for site in model.sites if local(site) not in absent}
    ours = {}
    with model.hook(list(dump.sites), lambda x, site: ours.update({site: x.clone()})):
        model(dump.token_ids)
    limit = 1e-2 if dump.arithmetic.gelu_table else 1e-4
    for site, x in ours.items():
        assert (dump[site] - x).abs().max() <= limit * x.abs().max(), site
    llmlab.verify(dump, model).assert_passed()

    path = runnable(folder, ("Q8_0", "F16", "Q8_0")[index % 3]).write(tmp_path / "rounded.gguf")
    engine = LlamaCpp(path, flash_attn=bool(index % 2))
    llmlab.verify(engine, model, IDS, max_new_tokens=2).assert_passed()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_5_moe", {"head_dim": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("gemma4", {"head_dim": 64, "global_head_dim": 128}),
        ("deepseek_v3", {"kv_lora_rank": 256, "qk_rope_head_dim": 64, "num_key_value_heads": 4}),
    ],
)
def test_k_types_and_a_quantised_cache_raise_no_alarm(tmp_path, name, changes):
    folder = checkpoint(tmp_path, name, **WIDE | changes | {"v_head_dim": 64})
    quantise(runnable(folder).write(tmp_path / "f32.gguf"), path := tmp_path / "q.gguf", "Q4_K_M")
    llmlab.verify(LlamaCpp(path, **Q4_CACHE), folder, IDS, max_new_tokens=2).assert_passed()


def test_experts_in_mxfp4_are_a_cost(tmp_path):
    folder = checkpoint(tmp_path, "gpt_oss")
    path = runnable(folder).quantise("MXFP4", "_exps").write(tmp_path / "f.gguf")
    result = llmlab.verify(LlamaCpp(path), folder, IDS)
    result.assert_passed()
    assert any("MXFP4" in name and kl > 0 for name, kl in result.costs.items())


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("qwen3_5", respelling.merged_projections),
        ("qwen3_next", respelling.grouped_projections),
        ("qwen3_5_moe", respelling.fused_experts),
        ("deepseek_v3", respelling.whole_kv_b),
    ],
)
def test_other_spellings_raise_no_alarm(tmp_path, name, respell):
    folder = checkpoint(tmp_path, name)
    respell(draft := runnable(folder))
    path = draft.quantise("Q8_0").write(tmp_path / "f.gguf")
    llmlab.verify(LlamaCpp(path), folder, IDS, max_new_tokens=2).assert_passed()


@pytest.mark.parametrize(
    ("name", "key", "value", "site", "kind"),
    [
        ("deepseek_v3", "expert_gating_func", 1, "moe.chosen", "router_score"),
        ("deepseek_v2", "expert_gating_func", 2, "moe.weights", "router_score"),
        ("glm4_moe_lite", "expert_weights_norm", False, "moe.weights", "router_norm"),
    ],
)
def test_a_wrong_router_is_located_and_explained(tmp_path, name, key, value, site, kind):
    folder = checkpoint(tmp_path, name)
    path = runnable(folder, "Q8_0").write(tmp_path / "f.gguf")
    engine = LlamaCpp(path, kv_overrides={f"deepseek2.{key}": value})
    fault = llmlab.verify(engine, folder, IDS).first
    assert (fault.site, fault.explanation.kind) == (f"blocks.1.{site}", kind)


def test_an_overridden_number_of_experts_is_named(tmp_path):
    folder = checkpoint(tmp_path, "granitemoe")
    path = runnable(folder).write(tmp_path / "f.gguf")
    engine = LlamaCpp(path, kv_overrides={"granitemoe.expert_used_count": 2})
    assert "gives each token 2 experts" in str(llmlab.verify(engine, folder, IDS).first)


def test_two_experts_that_changed_places_are_found(tmp_path):
    folder = checkpoint(tmp_path, "qwen3_moe")
    stack = (draft := runnable(folder)).tensors["blk.2.ffn_up_exps.weight"]
    stack[[3, 5]] = stack[[5, 3]]
    path = draft.quantise("Q8_0").write(tmp_path / "f.gguf")
    fault = llmlab.verify(LlamaCpp(path), folder, IDS).first
    assert (fault.site, fault.cause) == ("blocks.2.moe.pre_linear", "weights")
    assert fault.expert in (3, 5)


def test_value_heads_that_the_converter_did_not_reorder_are_found(tmp_path):
    folder = checkpoint(tmp_path, "qwen3_5")
    draft = runnable(folder)
    draft.tensors["blk.1.ssm_a"] = draft.tensors["blk.1.ssm_a"].reshape(3, 2).T.flatten()
    fault = llmlab.verify(LlamaCpp(draft.write(tmp_path / "f.gguf")), folder, IDS).first
    assert (fault.site, fault.cause) == ("blocks.1.delta.decay", "weights")


@pytest.mark.parametrize(
    ("name", "changes", "site", "words"),
    [
        ("gpt_oss", {}, "0.attn.rot_q", "YaRN"),
        ("deepseek_v2", {"n_group": 4, "topk_group": 2}, "1.moe.chosen", "their two best"),
        ("glm4_moe_lite", {"rms_norm_eps": 1e-4}, "0.attn.q_a_norm", "epsilon of 0.0001"),
    ],
)
def test_where_llama_cpp_computes_another_model(tmp_path, name, changes, site, words):
    folder = tiny_checkpoint(tmp_path, name, **changes)
    fault = llmlab.verify(LlamaCpp(runnable(folder).write(tmp_path / "f.gguf")), folder, IDS).first
    assert fault.site == f"blocks.{site}"
    assert words in str(fault.explanation)


def test_a_run_past_the_indexers_length_is_refused(tmp_path):
    folder = checkpoint(tmp_path, "deepseek_v32", index_topk=8)
    with pytest.raises(LlmlabError, match="indexer"):
        llmlab.verify(LlamaCpp(runnable(folder).write(tmp_path / "f.gguf")), folder, IDS)
