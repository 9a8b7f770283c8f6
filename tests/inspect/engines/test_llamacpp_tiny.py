"""llama.cpp itself, on tiny random models."""

import pytest
import torch
from torch.nn import functional as F

import llmlab
from llmlab import LlamaCpp, LlmlabError
from llmlab.inspect.engines.roundings import gelu_table, rounded
from tests.inspect.engines.gguf_files import runnable, tiny_file
from tests.support import editing_tensors

pytestmark = pytest.mark.full

IDS = torch.randint(256, (1, 11), generator=torch.Generator().manual_seed(0))
ROWS = ["Hello there, you", "Hi"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
WIDE_HEADS = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
MODELS = {
    "llama3": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"rope_scaling": YARN},
    "mpt": {"attn_config": {"alibi": True, "clip_qkv": 0.5}},
    **{family: {} for family in ("qwen3", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_bigcode")},
    **{family: {} for family in ("gpt_neox", "falcon", "falcon_40b", "bloom")},
}


def distance(got, wanted):
    return float(((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max())


@pytest.mark.parametrize(("index", "family"), list(enumerate(MODELS)))
def test_every_site_is_found_and_passes(tmp_path, family, index):
    path = tiny_file(tmp_path, family, **MODELS[family])
    engine = LlamaCpp(path, n_ubatch=5, flash_attn=bool(index % 2))
    model = llmlab.load(path.parent, placement="cpu", kernels="eager")
    dump = llmlab.capture(engine, IDS, max_new_tokens=3)
    scores = (".qk", ".scores", ".pattern")
    assert set(dump.sites) == {site for site in model.sites if not site.endswith(scores)}
    llmlab.verify(dump, model).assert_passed()


def test_rows_decode_greedily_as_llmlab_does(tmp_path):
    path = tiny_file(tmp_path)
    engine = LlamaCpp(path, n_ubatch=5, flash_attn=False, type_k="f32", type_v="f32")
    model = llmlab.load(path.parent, placement="cpu", kernels="eager")
    llmlab.verify(engine, model, ROWS, max_new_tokens=4).assert_passed()
    dump = llmlab.capture(engine, IDS, max_new_tokens=4)
    assert (dump.prompt_length, dump.token_ids.shape) == (11, (1, 14))
    logits = model(dump.token_ids)
    assert torch.equal(dump.token_ids[:, 11:], logits[:, 10:-1].argmax(-1))
    assert distance(dump["logits"], logits) < 1e-5


@pytest.mark.parametrize(
    ("family", "kind", "cache"),
    [("llama", "Q4_0", "q4_0"), ("llama", "BF16", "iq4_nl"), ("gpt_neox", "Q8_0", "q8_0")],
)
def test_the_declared_roundings_are_the_ones_that_it_makes(tmp_path, family, kind, cache):
    path = tiny_file(tmp_path, family, kind, **WIDE_HEADS)
    dump = llmlab.capture(LlamaCpp(path, type_k=cache, type_v=cache), IDS, max_new_tokens=3)
    declared, site = dump.arithmetic, {n.removeprefix("blocks.0."): x for n, x in dump.items()}
    z = F.scaled_dot_product_attention(
        rounded(site["attn.rot_q"], declared.queries),
        rounded(site["attn.rot_k"], declared.keys),
        rounded(site["attn.v"], declared.values),
        is_causal=True,
        enable_gqa=True,
    )
    assert distance(site["attn.z"], z) < 1e-5
    x = rounded(site["ln_final"], declared.inputs["logits"])
    assert distance(site["logits"], x @ dump.parameters.get("head", "logits.weight")[0].T) < 1e-5
    assert declared.gelu_table == (family == "gpt_neox")
    if declared.gelu_table:
        assert distance(site["mlp.post"], gelu_table(site["mlp.pre"])) < 1e-5


def test_llama_cpp_ignores_the_window_of_phi_3(tmp_path):
    path = tiny_file(tmp_path, "phi3", sliding_window=6)
    fault = llmlab.verify(LlamaCpp(path), path.parent, IDS).first
    assert (fault.site, fault.token, fault.explanation.kind) == ("blocks.0.attn.z", 6, "window")


def test_wrong_metadata_is_named(tmp_path):
    folder = tiny_file(tmp_path).parent
    path = runnable(folder).set(rope__freq_base=500.0).write(tmp_path / "wrong.gguf")
    fault = llmlab.verify(LlamaCpp(path), folder, IDS).first
    assert (fault.site, fault.cause) == ("blocks.0.attn.rot_q", "config")
    assert "the file's rotary base is 500" in str(fault)
    llmlab.verify(LlamaCpp(path, rope_freq_base=10_000), folder, IDS).assert_passed()


def test_an_overflow_of_the_cache_is_found(tmp_path):
    folder = tiny_file(tmp_path).parent
    with editing_tensors(folder) as tensors:
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 1e5
    result = llmlab.verify(LlamaCpp(runnable(folder).write(tmp_path / "loud.gguf")), folder, IDS)
    assert not result.passed
    assert (result.onset.site, result.onset.cause) == ("blocks.1.attn.z", "overflow")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_overrides": {"llama.block_count": 9999}}, r"(?s)ended with signal.*GGML_ASSERT"),
        ({"type_k": "q8_0"}, r"(?s)cannot run the file with these options.*does not divide"),
        ({"kv_overrides": {"llama.rope.freq_base": 500}}, "llama.cpp ignored kv_overrides"),
    ],
)
def test_its_failures_are_errors(tmp_path, options, words):
    with pytest.raises(LlmlabError, match=words):
        llmlab.capture(LlamaCpp(tiny_file(tmp_path), **options), IDS)
