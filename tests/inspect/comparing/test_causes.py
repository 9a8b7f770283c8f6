"""The cause of a fault is given on evidence, and an all-clear says what it covers."""

import json

import pytest
import torch

import llmlab
from llmlab.inspect.comparing import live
from llmlab.kernels import eager
from llmlab.models.engine import chunking
from llmlab.models.tiny_configs import CONFIGS
from llmlab.models.weights.store import WeightStore
from tests.support import DOWN, UP, editing_config, load, load_config, random_ids, tiny, use

GATE = "model.layers.1.mlp.gate_proj.weight"
MPT = CONFIGS["mpt"]


@pytest.mark.parametrize("backend", ["eager", "numba"])
def test_a_weight_that_underflows(backend):
    model = tiny(dtype="float16", kernels=backend)
    for name, factor in ((UP, 1e-7), (GATE, 200), (DOWN, 1e5)):
        model.weights[name] *= factor
    result = llmlab.compare(model, "hello")
    assert (result.first.site, result.first.cause) == ("blocks.1.mlp.pre_linear", "underflow")
    assert f"{UP} is too small for float16" in str(result.first)
    assert result.first.own > 0.95
    assert result.table[result.table.wrong].site.iloc[0] == result.first.site
    model.cast("bfloat16")
    assert llmlab.compare(model, "hello").first is None


def test_activations_that_underflow(half):
    for name, factor in ((UP, 3e-4), (GATE, 3e-4), (DOWN, 1e5)):  # only their product is too small
        half.weights[name] *= factor
    half.weights["model.embed_tokens.weight"] *= 0.02
    for block in (0, 1):
        half.weights[f"model.layers.{block}.self_attn.o_proj.weight"] *= 0.002
    half.weights["model.layers.0.mlp.down_proj.weight"] *= 0.002
    first = llmlab.compare(half, "hello").first
    assert (first.site, first.cause) == ("blocks.1.mlp.post", "underflow")


def test_an_underflow_that_does_no_harm_is_no_fault_and_hides_none(half):
    half.weights[UP] *= 1e-7  # the block's MLP then adds nothing, in any dtype
    assert llmlab.compare(half, "hello").passed
    use(half, "add", lambda a, b: a + 1.5 * b, 1)
    first = llmlab.compare(half, "hello").first
    assert (first.site, first.cause) == ("blocks.1.resid_mid", "kernel")


def test_a_harmless_underflow_takes_no_blame_for_a_later_fault_in_its_block(half):
    half.weights["model.layers.1.self_attn.v_proj.weight"] *= 1e-7
    with half.hook("blocks.1.mlp_out", lambda x, site: x * 3):
        first = llmlab.compare(half, "hello").first
    assert (first.site, first.cause) == ("blocks.1.mlp_out", "hook")


@pytest.fixture
def absorbing(tmp_path):
    """One bias is -inf, and ReLU makes zero of it."""
    model = load_config(tmp_path, CONFIGS["gpt2"] | {"activation_function": "relu"})
    bias = model.weights[name := "transformer.h.1.mlp.c_fc.bias"]
    bias[7] = -torch.inf
    model.weights[name] = bias
    return model


@pytest.mark.parametrize(
    ("op", "kernel", "site"),
    [
        ("linear", lambda x, w, b: eager.linear(x, w, b) * (1.4 if len(w) == 384 else 1), "pre"),
        ("activation", lambda x, gate, kind="relu": x.relu() * 1.4, "post"),
    ],
)
def test_an_absorbed_infinity_hides_no_fault_in_the_other_channels(absorbing, op, kernel, site):
    assert llmlab.compare(absorbing, "hello").passed
    use(absorbing, op, kernel, 1)
    first = llmlab.compare(absorbing, "hello").first
    assert (first.site, first.cause) == (f"blocks.1.mlp.{site}", "kernel")


def test_an_all_clear_names_what_an_absorbed_value_left_unjudged(absorbing):
    assert not any("could not be judged" in note for note in llmlab.compare(absorbing, "hi").notes)
    bias = absorbing.weights[name := "transformer.h.1.mlp.c_fc.bias"]
    absorbing.weights[name] = bias.fill_(-torch.inf)
    assert "From blocks.1.mlp.pre on" in " ".join(llmlab.compare(absorbing, "hi").notes)


@pytest.mark.parametrize("cause", ["weights", "kernel"])
def test_a_change_during_the_run_is_the_cause_and_blame_refuses(model, cause):
    llmlab.kernels.register("add", "wrong")(lambda a, b: a - b)
    passes = []

    def change(x, site):
        passes.append(site)
        if len(passes) == 2 and cause == "weights":
            model.weights[UP] *= 2
        elif len(passes) == 2:
            model.use_kernels("wrong", blocks=1)

    with model.hook("logits", change):
        result = llmlab.compare(model, "hello", max_new_tokens=5)
    assert (result.first.block, result.first.step, result.first.cause) == (1, 2, cause)
    with pytest.raises(llmlab.LlmlabError, match="changed during this run"):
        _ = result.blame


def test_an_intermediate_that_overflows_to_a_finite_result(model):
    model.weights["model.embed_tokens.weight"] *= 1e21
    first = llmlab.compare(model, "hello").first
    assert (first.site, first.cause) == ("blocks.0.ln1", "overflow")
    assert "in the sum of squares" in str(first)


def test_an_error_that_eager_makes_too_is_not_the_kernels(model, monkeypatch):
    """Here the fault is in PyTorch itself."""
    monkeypatch.setitem(
        eager.ACTIVATIONS,
        "silu",
        lambda x: x * x.sigmoid().to(torch.bfloat16 if x.dtype == torch.float32 else x.dtype),
    )
    first = llmlab.compare(model, "hello").first
    assert (first.site, first.cause) == ("blocks.0.mlp.post", "unknown")


@pytest.mark.parametrize(
    ("ours", "theirs", "site", "words"),
    [
        (
            MPT | {"attn_config": {"alibi": True, "clip_qkv": 0.1}},
            MPT | {"attn_config": {"alibi": True, "clip_qkv": 8}},
            "blocks.0.attn.q",
            "attn_config.clip_qkv is 0.1 here and 8 in the reference",
        ),
        (
            CONFIGS["llama"],
            CONFIGS["llama"] | {"rope_parameters": {"rope_theta": 1e6}},
            "blocks.0.attn.rot_q",
            'rope_parameters is absent here and {"rope_theta": 1000000.0} in the reference',
        ),
        (
            CONFIGS["llama"] | {"rms_norm_eps": 0.01, "transformers_version": "4"},
            CONFIGS["llama"] | {"rms_norm_eps": 1e-5, "transformers_version": "5"},
            "blocks.0.ln1",
            "the config's rms_norm_eps is 0.01 here and 1e-05 in the reference;",
        ),
        (
            CONFIGS["granite"] | {"residual_multiplier": 0.3},
            CONFIGS["granite"],
            "blocks.0.resid_mid",
            "residual_multiplier is 0.3 here and 0.22",
        ),
        (
            CONFIGS["mistral"],
            CONFIGS["mistral"] | {"sliding_window": None},
            "blocks.0.attn.z",
            "sliding_window is 6 here and null",
        ),
    ],
)
def test_a_config_difference_names_its_key(tmp_path_factory, ours, theirs, site, words):
    model, other = (load_config(tmp_path_factory.mktemp("m"), each) for each in (ours, theirs))
    first = llmlab.compare(
        model, "abc", max_new_tokens=6, stop_at_eos=False, reference=other.path
    ).first
    assert (first.site, first.cause) == (site, "config")
    assert words in str(first)


def test_a_config_difference_that_the_tokens_do_not_show_is_noted(tmp_path):
    other = load_config(tmp_path, CONFIGS["mistral"] | {"sliding_window": 20})
    result = llmlab.compare(tiny("mistral"), "abc", reference=other)
    assert result.first is None
    assert "sliding_window is 6 here and 20 in the reference" in result.notes[0]


def test_configs_with_other_sites_are_refused_by_key():
    with pytest.raises(llmlab.LlmlabError, match=r"attn_config\.clip_qkv is absent here and 1\.5"):
        llmlab.compare(tiny("mpt"), "abc", reference=tiny("mpt_clipped"))


def test_wrong_weights_are_not_put_down_to_a_config_that_differs_too_little(model):
    original = tiny()
    with editing_config(model.path) as config:
        config["rms_norm_eps"] = 1.0001e-6
    model = load(model.path)
    model.weights["model.layers.0.input_layernorm.weight"] *= 2
    first = llmlab.compare(model, "abc", reference=original).first
    assert (first.site, first.cause) == ("blocks.0.ln1", "weights")
    assert "model.layers.0.input_layernorm.weight" in str(first)


def test_a_trace_is_compared_over_all_its_steps(model):
    run = llmlab.trace(model, "abc", max_new_tokens=6, keep="logits", stop_at_eos=False)
    use(model, "add", lambda a, b: a + b * (2 if a.shape[1] == 1 else 1), 1)
    result = llmlab.compare(model, "abc", reference=run)
    assert result.positions.step.max() == 5
    assert result.kl > 0.01
    assert llmlab.compare(model, "abc", reference=run, max_new_tokens=1).kl == 0


def test_tokenizers_that_differ_come_first(model):
    other = tiny()
    path = other.path / "tokenizer.json"
    document = json.loads(path.read_text())
    document["normalizer"] = {"type": "Replace", "pattern": {"String": "c"}, "content": "kk"}
    path.write_text(json.dumps(document))
    with pytest.warns(UserWarning, match="The tokenizers differ"):
        result = llmlab.compare(model, "abcd", reference=other.path)
    assert (result.first, result.kl, result.passed) == (None, 0, False)
    with pytest.raises(
        AssertionError, match=r"^The tokenizers differ: .*4 tokens here and 5 .*token 2"
    ):
        result.assert_passed()
    assert llmlab.compare(model, "abd", reference=other.path).passed
    assert llmlab.compare(model, [97, 98, 99], reference=other.path).passed


def test_blame_is_of_the_kernels_as_they_were_run(model):
    use(model, "add", lambda a, b: a + 2 * b, 2)
    result = llmlab.compare(model, "abc")
    llmlab.kernels.register("add", "bad")(lambda a, b: a + b)
    assert (result.blame.index[0], result.blame.recovered[2]) == (2, pytest.approx(result.kl))


def test_an_all_clear_states_its_scope(model):
    assert "within rounding on 3 tokens, with no decoding" in repr(llmlab.compare(model, "abc"))
    result = llmlab.compare(model, ["abc", "d"], max_new_tokens=3, stop_at_eos=False)
    assert "within rounding on 8 tokens, 4 of them decoded" in repr(result)
    assert result.notes == ()

    model.weights[UP] = (model.weights[UP] * 8).round() / 8
    (note,) = llmlab.compare(model, "abc").notes
    assert "the reference has the edits too" in note
    assert "reference=model.path" in note
    assert llmlab.compare(model, "abc", reference=model.path).first.cause == "weights"


def test_a_large_kl_that_rounding_the_logits_explains_leads_to_the_head():
    model = tiny("gptj", dtype="bfloat16")
    model.weights["lm_head.bias"] += 800
    result = llmlab.compare(model, "hello")
    assert (result.first, result.passed) == (None, False)
    assert "within rounding" not in repr(result)
    assert "The predictions are far" in repr(result)
    assert "It arises in the head" in repr(result)


def test_of_two_faults_the_earlier_pass_comes_first(model):
    llmlab.kernels.register("add", "late")(lambda a, b: a + b * (2 if a.shape[1] == 1 else 1))
    model.use_kernels("late", blocks=0)
    use(model, "activation", lambda x, gate: eager.activation(x, gate) * 1.1, 3)
    result = llmlab.compare(model, "abc", max_new_tokens=3, stop_at_eos=False)
    assert (result.first.site, result.first.step) == ("blocks.3.mlp.post", 0)
    assert set(result.table[result.table.wrong].block) == {0, 3}


def test_a_nan_in_a_later_pass_hides_no_earlier_fault_in_attention(model):
    use(model, "attention", lambda q, k, v: eager.attention(q, k, v) * 1.1, 2)
    with model.hook("blocks.2.attn.v", lambda x, site: x * torch.nan if x.shape[2] == 1 else None):
        first = llmlab.compare(model, "abc", max_new_tokens=3, stop_at_eos=False).first
    assert (first.site, first.step, first.cause) == ("blocks.2.attn.z", 0, "kernel")


def test_the_reference_reads_each_weight_once_and_the_model_runs_once(half, monkeypatch):
    reads, passes, read = [], [], WeightStore.load
    monkeypatch.setattr(WeightStore, "load", lambda *args: reads.append(args[1]) or read(*args))
    with half.hook("blocks.0.resid_pre", lambda x, site: passes.append(x.shape[1])):
        llmlab.compare(half, "abc", max_new_tokens=9, stop_at_eos=False)
    assert passes == [3, *[1] * 8]
    assert len(reads) == len(set(reads))


@pytest.mark.parametrize("layout", ["gemma2", "gpt2"])
@pytest.mark.parametrize("backend", ["eager", "numba"])
@pytest.mark.parametrize(("room", "passes"), [(1, 256), (60_000, 256), (2**28, 4)])
def test_how_the_run_is_cut_up_changes_nothing(monkeypatch, layout, backend, room, passes):
    model, prompt = tiny(layout, dtype="float16", kernels=backend), ["a longer prompt", "hi"]
    options = {"max_new_tokens": 7, "stop_at_eos": False}
    whole = llmlab.compare(model, prompt, **options)
    monkeypatch.setattr(live, "_MOST_BYTES", room)
    monkeypatch.setattr(live, "_MOST_PASSES", passes)
    monkeypatch.setattr(chunking, "MANY_SCORES", 1)
    parts = llmlab.compare(model, prompt, **options)
    assert parts.first is whole.first is None
    assert parts.positions.kl.tolist() == pytest.approx(
        whole.positions.kl.tolist(), rel=0.02, abs=1e-9
    )
    for site in ("blocks.3.attn.z", "logits"):
        for name in ("own", "total"):
            a, b = (getattr(each.by_token(site), name) for each in (parts, whole))
            torch.testing.assert_close(a, b, rtol=0.02, atol=0, equal_nan=True)


def test_a_sampled_failure_can_be_repeated(model):
    options = {"max_new_tokens": 5, "temperature": 2.0, "seed": 3, "top_k": 20}
    ids = model.generate(random_ids(1, 3), **options).token_ids
    result = llmlab.compare(model, random_ids(1, 3), **options)
    assert result.positions.text.tolist()[3:] == [model.tokenizer.token_text(i) for i in ids[:-1]]
