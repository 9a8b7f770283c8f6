"""Verdicts on what only some families have: post norms, caps, windows, QK norms and scaling."""

import pytest
import torch

import llmlab
from llmlab import LlmlabError, NonFiniteError, UnsupportedError, kernels
from llmlab.inspect.records.divergence import kl_by_token
from llmlab.kernels import eager
from llmlab.models.tiny_configs import CONFIGS
from tests.models.oracle import reference
from tests.support import LONGROPE, edit_weight, editing_tensors, load, load_config, plant, tiny

pytestmark = pytest.mark.slow

PROMPT = "The capital of France is"


def verdict(found):
    return found.site, found.op, found.cause


@pytest.fixture(scope="module")
def massive():
    """Large norm weights add to one channel of the residual stream, block after block."""
    folder = tiny("gemma3").path
    with editing_tensors(folder) as tensors:
        for block in (1, 2):  # each alone stays in range
            tensors[f"model.layers.{block}.post_feedforward_layernorm.weight"][49] = 20_000
    return folder


@pytest.mark.parametrize("backend", ["eager", "sdpa", "numba"])
def test_gemma3_overflows_float16_in_the_residual_stream(massive, backend):
    model = load(massive, dtype="float16", kernels=backend)
    ids = torch.tensor([model.tokenizer.encode(PROMPT)])
    true, half = (
        reference(massive, dtype)(ids, output_hidden_states=True)
        for dtype in (torch.float32, torch.float16)
    )
    assert half.hidden_states[2].isfinite().all()
    (_, token, channel), *_ = (~half.hidden_states[3].isfinite()).nonzero().tolist()
    assert half.logits[0, -1].isnan().all()

    run = llmlab.trace(model, PROMPT, max_new_tokens=4)
    onset = run.onset
    assert verdict(onset) == ("blocks.2.resid_post", "add", "overflow")
    assert (run.onsets, onset.token, onset.channel) == ([onset], token, channel)
    assert onset.value == pytest.approx(true.hidden_states[3][0, token, channel].item(), rel=0.01)
    first = llmlab.compare(model, PROMPT).first
    assert (*verdict(first), first.token) == (*verdict(onset), token)
    with pytest.raises(NonFiniteError):
        model.generate(PROMPT)


def test_gemma3s_overflow_is_foreseen_and_repaired(massive):
    model = load(massive, dtype="bfloat16")
    assert llmlab.trace(model, PROMPT).onsets == []
    room = llmlab.headroom(model, PROMPT)
    assert room[room.used > 1].site.iloc[0] == "blocks.2.resid_post"

    model.cast("float16")
    fix = llmlab.repair(model, PROMPT, progress=False)
    assert [(change.blocks, change.dtype) for change in fix.changes] == [("2-3,head", "bfloat16")]
    model.apply(fix.settings)
    assert llmlab.trace(model, PROMPT).onsets == []


def test_the_scaling_of_an_embedding_overflows(tmp_path):
    model = tiny("gemma3", dtype="float16")
    edit_weight(model, "model.embed_tokens.weight", (ord("b"), 5), 8000)
    onset, first = llmlab.trace(model, "abc").onset, llmlab.compare(model, "abc").first
    assert verdict(onset) == verdict(first) == ("embed", "scale", "overflow")
    factor = torch.tensor(96**0.5).half().item()
    assert (onset.token, onset.channel, onset.value) == (1, 5, 8000 * factor)
    assert "in the scaling by 9.797" in str(onset)
    with pytest.raises(LlmlabError, match="no call to save"):
        onset.save(tmp_path / "call.safetensors")


def test_a_logit_scale_that_float16_cannot_hold_is_no_fault(tmp_path):
    model = load_config(tmp_path, {**CONFIGS["mpt"], "logit_scale": 1e-6}, dtype="float16")
    model.weights["transformer.norm_f.weight"] *= 1000
    assert llmlab.compare(model, PROMPT).first is None


@pytest.mark.parametrize("backend", ["eager", "numba"])
def test_a_head_that_is_normed_overflows_where_its_weight_is_large(backend, tmp_path):
    model = tiny("qwen3", dtype="float16", kernels=backend)
    name = "model.layers.1.self_attn.k_norm.weight"
    keys = llmlab.trace(model, PROMPT, keep="blocks.1.attn.k_norm")["blocks.1.attn.k_norm"]
    true = keys[0, :, :, 3].T.double() / model.weights[name][3] * 40_000  # [tokens, heads]
    token, head = (true.abs() > 65_504).nonzero()[0].tolist()
    edit_weight(model, name, 3, 40_000)
    onset = llmlab.trace(model, PROMPT).onset
    assert verdict(onset) == ("blocks.1.attn.k_norm", "rms_norm", "overflow")
    assert (onset.token, onset.head) == (token, head)
    assert onset.value == pytest.approx(true[token, head].item(), rel=0.01)
    onset.save(tmp_path / "call.safetensors")
    assert llmlab.replay(tmp_path / "call.safetensors", backend).output.shape == keys.shape


def test_the_cap_absorbs_an_infinite_product_but_not_a_nan():
    model = tiny("gemma2", dtype="float16", kernels="eager")
    with (
        model.hook("blocks.1.attn.rot_q", plant((0, 2, 3), 200.0)),
        model.hook("blocks.1.attn.rot_k", plant((0, 0, 1), 200.0)),
    ):
        run = llmlab.trace(model, "abcde")
    (onset,) = run.onsets
    assert (*verdict(onset), onset.kind) == ("blocks.1.attn.qk", "attention", "overflow", "+inf")
    assert (onset.absorbed, run.onset) == (True, None)
    with model.hook("blocks.1.attn.qk", plant((0, 2, 3, 1), torch.nan)):
        onset = llmlab.trace(model, "abcde").onset
    assert verdict(onset) == ("blocks.1.attn.qk", "attention", "hook")


def test_the_cap_absorbs_an_overflow_of_the_logits():
    model = tiny("gemma2", dtype="float16")
    edit_weight(model, "model.embed_tokens.weight", 200, 30_000)  # tied, and not in the prompt
    run = llmlab.trace(model, PROMPT, keep="logits")
    (onset,) = run.onsets
    assert (*verdict(onset), onset.channel) == ("logits", "linear", "overflow", 200)
    assert (run.onset, run["logits"].abs().max()) == (None, 6)


@pytest.mark.parametrize("backend", ["eager", "sdpa", "numba"])
@pytest.mark.parametrize(("key", "inside"), [(3, False), (4, True)])
def test_a_product_outside_the_window_is_no_onset(backend, key, inside):
    model = tiny("mistral", dtype="float16", kernels=backend)
    with (
        model.hook("blocks.1.attn.rot_q", plant((0, 0, 9), 200.0)),
        model.hook("blocks.1.attn.rot_k", plant((0, 0, key), 200.0)),
    ):
        found = [verdict(onset) for onset in llmlab.trace(model, "0123456789").onsets]
    overflows = inside and backend == "eager"  # the fused kernels multiply in float32
    assert found == [("blocks.1.attn.qk", "attention", "overflow")] * overflows


@pytest.mark.parametrize(
    ("layout", "op", "option", "site", "token"),
    [
        ("gemma3_text", "attention", "window", "blocks.0.attn.z", 6),
        ("gemma3_text", "attention", "scale", "blocks.0.attn.z", 1),
        ("gemma2", "attention", "softcap", "blocks.0.attn.z", 1),
        ("gemma2", "rms_norm", "offset", "blocks.0.ln1", 0),
    ],
)
def test_a_kernel_that_drops_an_option_is_at_fault(layout, op, option, site, token, tmp_path):
    @kernels.register(op, "careless")
    def careless(*args, **options):
        del options[option]
        return kernels.get(op, "numba")(*args, **options)

    model = tiny(layout, kernels={op: "careless"})
    first = llmlab.compare(model, PROMPT).first
    assert (*verdict(first), first.backend, first.token) == (site, op, "kernel", "careless", token)
    first.save(path := tmp_path / "call.safetensors")
    assert [llmlab.replay(path, name).passed for name in ("careless", "eager")] == [False, True]


def test_a_kernel_that_lacks_an_option_is_refused_only_where_it_is_needed():
    @kernels.register("attention", "plain")
    def plain(q, k, v, scale):
        return eager.attention(q, k, v, scale=scale)

    model = tiny("gemma3")
    model.use_kernels("plain", blocks=2)
    with pytest.raises(UnsupportedError, match=r"block 1.*window"):
        model.use_kernels("plain", blocks=1)
    with pytest.raises(UnsupportedError, match="sdpa lacks the option softcap"):
        tiny("gemma2", kernels="sdpa")


def test_a_faulty_projection_shows_through_the_cap_on_the_logits():
    kernels.register("linear", "large")(lambda x, weight, bias: eager.linear(x, weight, bias) * 1.1)
    model = tiny("gemma2")
    model.use_kernels("large", blocks="head")
    result = llmlab.compare(model, PROMPT)
    assert (*verdict(result.first), result.first.backend) == ("logits", "linear", "kernel", "large")
    assert result.table.set_index("site").backend["logits"] == "large"


@pytest.mark.parametrize(
    ("layout", "change", "site"),
    [
        ("llama3", {"rope_scaling": None}, "blocks.0.attn.rot_q"),
        ("gemma3_text", {"rope_scaling": None}, "blocks.2.attn.rot_q"),
        ("gemma3_text", {"rope_local_base_freq": 1e6}, "blocks.0.attn.rot_q"),
        ("mistral", {"sliding_window": None}, "blocks.0.attn.z"),
        ("mistral", {"sliding_window": 5}, "blocks.0.attn.z"),
        ("gemma2", {"attn_logit_softcapping": 50}, "blocks.0.attn.z"),
        ("gemma2", {"final_logit_softcapping": 30}, "logits"),
    ],
)
@pytest.mark.parametrize("backend", ["eager", "numba"])
def test_a_config_that_differs_from_the_original_is_blamed(layout, change, site, backend, tmp_path):
    model = load_config(tmp_path, CONFIGS[layout] | change, kernels=backend)
    first = llmlab.compare(model, PROMPT, reference=tiny(layout).path).first
    if backend == "eager":
        site = site.replace("attn.z", "attn.scores")
    assert (first.site, first.cause) == (site, "config")
    assert "config.json" not in str(first)  # either may be a GGUF file


@pytest.mark.parametrize(
    ("layout", "shorter"),
    [("gpt2", {"n_positions": 8}), ("mistral", {"max_position_embeddings": 8})],
)
def test_a_reference_is_not_run_past_its_context(layout, shorter, tmp_path):
    model, other = tiny(layout), load_config(tmp_path, CONFIGS[layout] | shorter)
    llmlab.compare(model, "0123456", reference=other, max_new_tokens=2)
    for prompt, new in (("012345678", 0), ("0123456", 3)):
        with pytest.raises(LlmlabError, match=r"takes in 9 tokens.*context length of .* is 8"):
            llmlab.compare(model, prompt, reference=other, max_new_tokens=new)


@pytest.mark.parametrize("layout", ["gemma2", "gemma3_text"])
def test_a_trace_is_saved_reported_and_drawn(layout, tmp_path):
    model = tiny(layout, dtype="float16")
    edit_weight(model, "model.embed_tokens.weight", (ord("b"), 5), 8000)
    run = llmlab.trace(model, ["abc", "a longer one"], keep=["embed", "logits"])
    run.save(tmp_path / "trace.safetensors")
    again = llmlab.load_trace(tmp_path / "trace.safetensors")
    assert (again.onsets, str(again.onset)) == (run.onsets, str(run.onset))
    again.report(tmp_path / "report.html")
    assert "in the scaling by" in (tmp_path / "report.html").read_text()


class TestPastLongropesThreshold:
    """Step 4 takes in the longer row's 13th token, and so runs all the tokens again."""

    prompts = ("9 tokens.", "short")

    @pytest.fixture
    def model(self, tmp_path):
        return load_config(tmp_path, LONGROPE, kernels="eager")

    @pytest.mark.parametrize("backend", ["eager", "numba"])
    def test_a_healthy_run_raises_no_alarm(self, model, backend, tmp_path):
        run = llmlab.trace(model, self.prompts, max_new_tokens=10, keep=["*.pattern", "logits"])
        assert (run.onsets, run["blocks.0.attn.pattern"].shape) == ([], (2, 6, 18, 18))
        run.save(saved := tmp_path / "trace.safetensors")
        model.use_kernels(backend)
        for other in (None, saved):
            result = llmlab.compare(model, self.prompts, reference=other, max_new_tokens=10)
            assert (result.first, result.top1) == (None, 1)
            assert result.kl < 1e-9
            assert result.table.total.max() < 1e-5
            assert result.by_token("logits").total[0].isfinite().tolist() == [True] * 18
        assert llmlab.repair(model, self.prompts, max_new_tokens=10, progress=False).changes == []
        assert llmlab.headroom(model, self.prompts, max_new_tokens=10).used.max() < 0.01

    def test_a_reference_that_alone_has_it_keeps_no_stale_keys(self, model, tmp_path_factory):
        plain = load_config(tmp_path_factory.mktemp("plain"), CONFIGS["phi3"], kernels="eager")
        result = llmlab.compare(plain, self.prompts[0], reference=model, max_new_tokens=8)
        new = plain.generate(self.prompts[0], max_new_tokens=7).token_ids
        ids = torch.tensor([plain.tokenizer.encode(self.prompts[0]) + new])
        kls = [kl_by_token(plain(ids[:, :n]), model(ids[:, :n]))[0, -1] for n in range(1, 17)]
        assert result.first.cause == "config"
        assert result.kl == pytest.approx(torch.stack(kls).mean().item(), rel=1e-4)

    def test_an_earlier_token_that_fails_only_then_is_named(self, model, tmp_path):
        @kernels.register("rope", "short")
        def short(x, cos, sin):
            out = eager.rope(x, cos, sin)
            return plant((0, 1, 10, 2), torch.nan)(out, None) if x.shape[2] > 12 else out

        model.use_kernels("short", blocks=2)
        run = llmlab.trace(model, self.prompts, max_new_tokens=10)
        result = llmlab.compare(model, self.prompts, max_new_tokens=10)
        for found in (run.onset, result.first):
            assert verdict(found) == ("blocks.2.attn.rot_q", "rope", "kernel")
            assert (found.step, found.row, found.token) == (4, 0, 10)
            assert "run again at longrope's threshold" in str(found)
        assert result.blame.index[0] == 2
        wrong = result.table[result.table.wrong].iloc[0]
        assert (wrong.site, wrong.step, wrong.token) == ("blocks.2.attn.rot_q", 4, 10)
        assert (result.by_token(wrong.site).excess > 1).nonzero().tolist() == [[0, 10]]
        run.report(tmp_path / "report.html")
