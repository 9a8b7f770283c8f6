import gc
import math
import weakref

import pytest
import torch

import llmlab
from llmlab.inspect.judging import errors
from llmlab.kernels import eager, masks
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.model import engine_of
from llmlab.models.weights.store import WeightStore
from tests.inspect import campaign
from tests.inspect.pictures import texts
from tests.support import DOWN, UP, edit_weight, editing_config, load, plant, random_ids, tiny, use


def place_of(fault):
    return fault.site, fault.op, fault.backend, fault.cause


def test_kl_and_top1_are_those_of_the_logits(model):
    ids = random_ids(2, 9)
    p = model(ids).double().log_softmax(-1)
    with model.hook("blocks.1.mlp_out", lambda x, site: x * 2):
        q = model(ids).double().log_softmax(-1)
        result = llmlab.compare(model, ids)
    kl = (p.exp() * (p - q)).sum(-1)
    assert result.positions.kl.tolist() == pytest.approx(kl.flatten().tolist())
    assert result.kl == pytest.approx(kl.mean())
    assert 0 < result.top1 == (p.argmax(-1) == q.argmax(-1)).double().mean() < 1
    assert (result.first.site, result.first.cause) == ("blocks.1.mlp_out", "hook")
    assert result.blame.index[0] == 1


def test_own_error_is_apart_from_inherited_error(model):
    use(model, "rms_norm", lambda x, w, eps: eager.rms_norm(x, w, eps) * 1.01, 1)
    result = llmlab.compare(model, "hello")
    table = result.table.set_index("site")
    assert table.index[table.wrong].tolist() == ["blocks.1.ln1", "blocks.1.ln2"]
    assert table.own["blocks.1.ln1"] == pytest.approx(0.01, rel=1e-3)
    assert table.inherited["blocks.1.ln1"] < 1e-6
    assert table.own["blocks.1.attn.q"] < 1e-6
    assert table.inherited["blocks.1.attn.q"] == pytest.approx(0.01, rel=1e-3)
    assert (result.blame.index[0], result.blame.kl[1]) == (1, 0)
    assert result.blame.recovered[1] == pytest.approx(result.kl)
    assert "off by 1.0%" in repr(result)
    assert "blocks.1.ln1, bad" in texts(result.plot())
    assert "same top token" in texts(result.plot("position"))


def test_the_reference_is_fed_the_models_tokens(model):
    use(model, "add", lambda a, b: a - b, 0)
    tokens = model.generate("abc", max_new_tokens=4).token_ids
    result = llmlab.compare(model, "abc", max_new_tokens=4)
    whole = llmlab.compare(model, torch.tensor([[*b"abc", *tokens[:3]]]))
    assert result.positions.step.tolist() == [0, 0, 0, 1, 2, 3]
    assert result.positions.kl.tolist() == pytest.approx(whole.positions.kl.tolist(), rel=1e-3)


@pytest.mark.parametrize("seed", [*range(0, 33, 4), *range(73, campaign.N_ROUND, 10)])
def test_a_sample_of_the_campaign(seed):
    assert campaign.healthy(seed).first is None
    assert campaign.planted(seed).located


@pytest.mark.full
def test_the_campaign():
    faults = [campaign.planted(seed) for seed in range(campaign.N_FAULTS)]
    assert sum(f.change > campaign.THRESHOLDS[f.dtype] for f in faults) >= 0.75 * len(faults)
    assert [fault for fault in faults if not fault.located] == []
    assert {fault.op for fault in faults} == set(KERNEL_OPS)
    variety = {"layout": len(campaign.ALL_LAYOUTS), "block": 4, "kind": 9, "step": 2}
    for field, n_values in variety.items():
        assert len({getattr(fault, field) for fault in faults}) >= n_values
    runs = list(map(campaign.healthy, range(campaign.N_HEALTHY)))
    assert [run for run in runs if run.first] == []
    assert any(run.flips for run in runs)


def test_a_norm_that_squares_in_float16(half):
    edit_weight(half, "model.embed_tokens.weight", (ord("c"), 7), 300)
    use(half, "rms_norm", lambda x, w, eps: x * (x.square().mean(-1, True) + eps).rsqrt() * w, 2)
    first = llmlab.compare(half, "abcd").first
    assert place_of(first) == ("blocks.2.ln1", "rms_norm", "bad", "kernel")
    assert (first.token, first.count, first.own) == (2, 1, pytest.approx(1))


def test_the_wrong_rotary_pairing(half):
    use(half, "rope", lambda x, cos, sin: eager.rope(x, cos, sin, interleaved=True), 3)
    first = llmlab.compare(half, "abcd").first
    assert (*place_of(first), first.token) == ("blocks.3.attn.rot_q", "rope", "bad", "kernel", 1)


def _rope_at_rounded_positions(x, cos, sin):
    rounded = torch.arange(cos.shape[1]).bfloat16().long().clamp(max=cos.shape[1] - 1)
    return eager.rope(x, cos[:, rounded], sin[:, rounded])


def _alibi_at_rounded_positions(q, k, v, slopes, scale, upcast=False):
    distance = masks.distances(q.shape[2], k.shape[2], q.device)
    bias = slopes[:, None, None] * torch.arange(k.shape[2]).bfloat16().float()
    scores = (q.float() @ k.float().mT * scale + bias).masked_fill(distance < 0, -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


@pytest.mark.parametrize(
    ("family", "op", "kernel"),
    [
        pytest.param("llama", "rope", _rope_at_rounded_positions, marks=pytest.mark.slow),
        ("bloom", "attention", _alibi_at_rounded_positions),
    ],
)
def test_positions_rounded_to_bfloat16(family, op, kernel):
    model = tiny(family, dtype="bfloat16")
    use(model, op, kernel, 1)
    result = llmlab.compare(model, random_ids(1, 300 if op == "attention" else 640))
    assert (result.first.block, result.first.op, result.first.token) == (1, op, 257)
    own = result.by_token(result.first.site).own[0]
    assert own[257:].mean() > 10 * own[:256].mean()
    if op == "rope":
        assert own[512:].mean() > 1.5 * own[256:512].mean()


def test_one_huge_token_hides_nothing(half):
    edit_weight(half, "model.embed_tokens.weight", (ord("a"), 7), 24_000)

    def add(a, b):
        out = a + b
        out[:, 2] *= 1.03
        return out

    use(half, "add", add, 1)
    first = llmlab.compare(half, "abcd").first
    assert (first.site, first.token, first.count) == ("blocks.1.resid_mid", 2, 1)


@pytest.mark.parametrize("part", [slice(None), slice(90, None)])
def test_a_copy_that_zeroes(half, part):
    def copy(src, dst):
        dst.copy_(src)[..., part] = 0

    half.place({"2-": llmlab.SimulatedDevice("t4", "1GiB")})
    use(half, "copy", copy, 2)
    first = llmlab.compare(half, "abcd").first
    assert place_of(first) == ("blocks.2.transfer", "copy", "bad", "transfer")


def _assumes_contiguous(x, cos, sin):
    return eager.rope(x.as_strided(x.shape, torch.empty(x.shape).stride()), cos, sin)


def _writes_past_the_row(x, gate):
    out = eager.activation(x, gate)
    out[:, 1:, :8] = 0  # what is left of the last tile of the row before
    return out


def _offsets_wrap(x, weight, bias):  # at 2¹², since a real one needs 2³¹ elements
    rows = torch.arange(x.shape[1]) * x.shape[2] % 2**12 // x.shape[2]
    return eager.linear(x[:, rows], weight, bias)


def _loses_old_keys(q, k, v):
    return eager.attention(q, k, v, window=8 if q.shape[2] == 1 else None)


def _changes_reported_scores(q, k, v, tap):
    seen = masks.visible(masks.distances(q.shape[2], k.shape[2], q.device), None, None)
    scores = (eager.grouped_product(q, k.mT) * q.shape[-1] ** -0.5).masked_fill(~seen, -torch.inf)
    return eager.grouped_product(tap.softmax(tap("scores", scores) * 2), v)


def _sees_the_future(q, k, v, tap):
    scores = tap("scores", eager.grouped_product(q, k.mT) * q.shape[-1] ** -0.5)
    return eager.grouped_product(tap.softmax(scores), v)


@pytest.mark.parametrize(
    ("op", "kernel", "tokens", "site", "step"),
    [
        ("rope", _assumes_contiguous, 5, "attn.rot_q", 0),
        ("activation", _writes_past_the_row, 5, "mlp.post", 0),
        ("linear", _offsets_wrap, 50, "attn.q", 0),
        ("attention", _loses_old_keys, 6, "attn.z", 3),
        ("attention", _changes_reported_scores, 5, "attn.pattern", 0),
        ("attention", _sees_the_future, 5, "attn.scores", 0),
    ],
)
def test_kernel_bugs_are_located_and_replay(half, tmp_path, op, kernel, tokens, site, step):
    use(half, op, kernel, 2)
    first = llmlab.compare(half, random_ids(1, tokens), max_new_tokens=step and 5).first
    assert (*place_of(first), first.step) == (f"blocks.2.{site}", op, "bad", "kernel", step)
    first.save(tmp_path / "call")
    assert not llmlab.replay(tmp_path / "call", "bad").passed
    assert llmlab.replay(tmp_path / "call", "eager").passed


def test_a_sum_without_a_site_is_shown_at_the_next_site():
    model = tiny("gpt2")
    use(model, "add", lambda a, b: a + b * 1.01, "embed")
    result = llmlab.compare(model, "abc")
    assert place_of(result.first) == ("blocks.0.resid_pre", "add", "bad", "kernel")
    assert result.table[result.table.wrong].site.tolist() == ["blocks.0.resid_pre"]


def test_an_overflow_is_not_blamed_on_the_kernel(half):
    half.weights[DOWN] *= 1e5
    result = llmlab.compare(half, "abc", max_new_tokens=3)
    assert place_of(result.first) == ("blocks.1.mlp_out", "linear", "eager", "overflow")
    assert result.kl == math.inf
    assert result.table.wrong.sum() == 1
    assert "not finite" in texts(result.plot())


def test_a_nan_in_both_runs_is_not_called_healthy(model):
    edit_weight(model, UP, (3, 4), math.nan)
    assert "logits are not finite" in repr(llmlab.compare(model, "abc"))
    first = llmlab.compare(model, "abc", reference=model.path).first
    assert place_of(first) == ("blocks.1.mlp.pre_linear", "linear", "eager", "weights")


def test_padding_does_not_count(half):
    at_pads = plant((1, slice(-5, -2)), 50.0)  # it finds none in a pass of one token
    with half.hook("blocks.0.mlp_out", at_pads):
        result = llmlab.compare(half, ["hello", "hi"], max_new_tokens=2)
    assert result.first is None
    assert len(result.positions) == 5 + 2 + 2


def test_settings_as_the_reference(half):
    result = llmlab.compare(half, "abc", reference=half.settings, max_new_tokens=3)
    assert (result.first, result.kl, result.table.total.max()) == (None, 0, 0)
    coarse = half.settings.with_dtype("bfloat16").with_kernels("sdpa")
    half.cast("float32")
    result = llmlab.compare(half, "abc", reference=coarse)
    assert result.first is None
    assert result.kl > 0


def test_another_checkpoint_as_the_reference(model):
    original = tiny()
    model.weights["model.layers.2.self_attn.o_proj.weight"] *= 1.1
    assert llmlab.compare(model, "abc").kl == 0  # what is set is part of the default reference
    result = llmlab.compare(model, "abc", reference=original)
    assert place_of(result.first) == ("blocks.2.attn_out", "linear", "eager", "weights")
    assert (result.blame.index[0], result.blame.kl[2] < 1e-9) == (2, True)

    with editing_config(model.path) as config:
        config["rope_theta"] = 500_000
    first = llmlab.compare(load(model.path, kernels="eager"), "abc", reference=original.path).first
    assert place_of(first) == ("blocks.0.attn.rot_q", "rope", "eager", "config")


def test_a_saved_trace_as_the_reference(model, tmp_path):
    path, prompt = tmp_path / "run.safetensors", ["abc", "hello"]
    keep = ["*.resid_post", "blocks.0.attn.scores", "logits"]
    run = llmlab.trace(model, prompt, max_new_tokens=3, keep=keep, temperature=1, seed=0)
    run.save(path)
    assert llmlab.compare(model, prompt, reference=run, max_new_tokens=3).table.total.max() == 0

    use(model, "add", lambda a, b: a + b * 1.1, 2)
    result = llmlab.compare(model, prompt, reference=path, max_new_tokens=3)
    off = result.table[result.table.total > 0]
    assert off.site.unique().tolist() == ["blocks.2.resid_post", "blocks.3.resid_post", "logits"]
    assert off.step.unique().tolist() == [0, 1, 2]
    assert result.kl > 0
    assert result.first is None
    assert "no op was judged" in texts(result.plot())
    with pytest.raises(llmlab.LlmlabError, match="cannot be run"):
        _ = result.blame
    with pytest.raises(llmlab.LlmlabError, match="other tokens"):
        llmlab.compare(model, "xyz", reference=path)


def test_bad_arguments(model):
    for reference, words in [
        (3, "cannot be a reference"),
        (tiny("gpt2"), "same architecture"),
        (llmlab.trace(model, "a"), "kept no values"),
    ]:
        with pytest.raises(llmlab.LlmlabError, match=words):
            llmlab.compare(model, "a", reference=reference)
    with pytest.raises(llmlab.LlmlabError, match=r"use llmlab\.verify.*diff.*watch finds a NaN"):
        llmlab.compare(torch.nn.ReLU(), "a")


def test_judging_in_chunks_changes_nothing(half, monkeypatch):
    whole = llmlab.compare(half, ["hello there", "hi"]).table
    monkeypatch.setattr(errors, "_CELLS", 700)
    parts = llmlab.compare(half, ["hello there", "hi"]).table
    for column in ("own", "limit", "total"):
        assert parts[column].tolist() == pytest.approx(whole[column].tolist())


def test_it_holds_one_unit_of_the_reference_and_leaves_the_model_alone(monkeypatch):
    model = tiny(dtype="float16")
    before, resident = model("abc"), dict(engine_of(model).residency.tensors)
    alive, most, read = weakref.WeakSet(), [0], WeightStore.load

    def counting(*args):
        alive.add((tensor := read(*args)).untyped_storage())
        most[0] = max(most[0], len(alive))
        return tensor

    monkeypatch.setattr(WeightStore, "load", counting)
    result = llmlab.compare(model, "abc", max_new_tokens=2)
    assert len(result.blame) == 6
    assert most[0] == len(engine_of(model).store.params[0])
    assert len(alive) == 0
    assert all(engine_of(model).residency.tensors[key] is t for key, t in resident.items())
    assert torch.equal(model("abc"), before)

    engine = weakref.ref(engine_of(model))
    del model
    gc.collect(0)
    assert engine() is None
