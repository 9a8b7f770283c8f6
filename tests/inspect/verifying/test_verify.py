"""`verify` on dumps of llmlab's own runs, which can have every family, site and fault."""

import gc
import weakref
from fnmatch import fnmatchcase

import numpy as np
import pytest
import torch

import llmlab
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.inspect.engines.arithmetic import Arithmetic
from llmlab.inspect.engines.roundings import rounded
from llmlab.inspect.replaying import replay
from llmlab.inspect.verifying import faults
from llmlab.models.tiny_configs import CONFIGS
from llmlab.models.weights.store import WeightStore
from tests.support import (
    DOWN,
    LAYOUTS,
    LONGROPE,
    UP,
    edit_weight,
    load_config,
    overflow_qk,
    plant,
    random_ids,
    tiny,
    use,
)

IDS = random_ids(1, 19)
BLOCKS = ("*.resid_post", "logits")


def dump_of(model, keep=("*",), ids=IDS):
    run = llmlab.trace(model, ids, keep=list(keep))
    names = [name for name in model.sites if any(fnmatchcase(name, each) for each in keep)]
    return {"token_ids": ids, **{name: run[name] for name in names}}


def eager(family="llama", **options):
    return tiny(family, kernels="eager", **options)


@pytest.fixture
def no_long_searches(monkeypatch):
    """As for a model of a real size."""
    monkeypatch.setattr(faults, "_MOST_WEIGHTS", 1000)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_family_passes_with_any_sites(layout):
    model = eager(layout)
    exact = llmlab.verify(dump_of(model), model)
    assert exact.passed
    assert exact.kl < 1e-9
    assert list(exact.table.site) == model.sites
    assert exact.table.total.max() < 1e-4  # so its ops are the decoder's
    model.cast("bfloat16")
    assert llmlab.verify(dump_of(model, BLOCKS), model).passed


@pytest.mark.parametrize(
    "config",
    [
        {**CONFIGS["mpt"], "attn_config": {"alibi": True, "clip_qkv": 0.5, "qk_ln": True}},
        LONGROPE,
    ],
    ids=["clipped, with a norm over all heads", "longrope"],
)
def test_rarer_features(config, tmp_path):
    model = load_config(tmp_path, config, kernels="eager")
    for keep in (["*"], ["logits"]):
        assert llmlab.verify(dump_of(model, keep), model).kl < 1e-9
        assert llmlab.verify(dump_of(model, keep), model).passed


def test_padding_is_left_out_even_if_it_is_not_finite():
    model = eager()
    run = llmlab.trace(model, [[1, 2, 3, 4, 5], [6, 7]], keep="*")
    dump = {name: run[name].clone() for name in model.sites}
    for x in dump.values():
        x[1][..., :3, :] = torch.nan
    dump["token_ids"] = [[1, 2, 3, 4, 5], [0, 0, 0, 6, 7]]
    dump["attention_mask"] = [[1] * 5, [0, 0, 0, 1, 1]]
    result = llmlab.verify(dump, model)
    assert result.passed
    assert len(result.positions) == 7


def test_an_error_is_owned_where_it_is_made():
    model = eager()
    with model.hook("blocks.2.mlp.post", plant((0, 7, slice(4, 9)), 3.0)):
        result = llmlab.verify(dump_of(model), model)
    assert list(result.table.query("wrong").site) == ["blocks.2.mlp.post"]
    assert (result.first.token, result.first.between, result.first.explanation) == (7, (), None)
    assert "the error is at token 7, in channels 4 to 8" in str(result.first)
    got, right = comparison_record(result).values("blocks.2.mlp.post", 0, 7)
    assert (got[0, 4:9] == 3).all()
    torch.testing.assert_close(got[0, 9:], right[0, 9:])


def test_the_pattern_names_heads():
    model = eager()
    with model.hook("blocks.1.attn.z", plant((0, 4, slice(5, None)), 1.0)):
        fault = llmlab.verify(dump_of(model), model).first
    assert "at every token from 5 on, only in head 4, across the channels" in str(fault)


def test_the_verdict_says_what_to_dump_next(no_long_searches):
    model = eager()
    with model.hook("blocks.2.mlp.post", plant((0, slice(None), slice(0, 40)), 1.0)):
        coarse, finer = (llmlab.verify(dump_of(model, k), model) for k in (["logits"], BLOCKS))
    assert coarse.first.site == "logits"
    assert "dump the resid_post of blocks 0 to 3 next" in str(coarse.first)
    assert finer.first.site == "blocks.2.resid_post"
    assert {name.split(".")[1] for name in finer.first.between} == {"2"}
    assert "blocks.2.mlp.post" in finer.first.between
    assert "blocks.2.attn_out, blocks.2.ln2 and blocks.2.mlp_out next" in str(finer.first)
    assert finer.blame.index[0] == 2
    assert finer.blame.kl.iloc[0] < 1e-9
    with pytest.raises(llmlab.LlmlabError, match="output of every unit"):
        _ = coarse.blame


def test_an_all_clear_says_where_it_ends():
    model = eager()
    result = llmlab.verify(dump_of(model, ["blocks.1.resid_post"]), model)
    assert "Nothing after blocks.1.resid_post was checked" in repr(result)


def test_an_all_clear_counts_as_decoded_only_what_the_dump_says_was():
    model = eager()
    dump = dump_of(model, BLOCKS)
    assert "none known to be decoded" in repr(llmlab.verify(dump, model))
    dump["prompt_length"] = dump["token_ids"].shape[-1] - 2
    assert "2 of them decoded" in repr(llmlab.verify(dump, model))


def test_a_site_where_rounding_hides_much_is_named():
    model = eager(dtype="bfloat16")
    overflow_qk(model.weights, factor=30)
    result = llmlab.verify(dump_of(model, BLOCKS), model)
    assert result.first is None
    assert any("At blocks.2.resid_post, rounding explains over 25%" in n for n in result.notes)


def test_a_long_chain_of_large_blocks_is_not_searched(no_long_searches):
    model = eager()
    with model.hook("*.attn_out", lambda x, _: 2 * x):
        coarse, finer = (llmlab.verify(dump_of(model, k), model) for k in (["logits"], BLOCKS))
    assert coarse.first.explanation is None
    assert "no known misreading" not in str(coarse.first)
    assert (finer.first.explanation.kind, finer.first.explanation.value) == ("scale_factor", 2)


def test_the_precision_comes_from_the_values_or_from_dtype():
    model = eager(dtype="bfloat16")
    wide = {name: x if x is IDS else x.float() for name, x in dump_of(model, BLOCKS).items()}
    assert "within bfloat16's rounding" in repr(llmlab.verify(wide, model))
    hidden = {name: x if x is IDS else x * (1 + 2**-20) for name, x in wide.items()}
    strict = llmlab.verify(hidden, model)
    assert strict.first is not None
    assert any('dtype="bfloat16"' in note for note in strict.notes)
    assert llmlab.verify(hidden, model, dtype="bfloat16").passed


def test_the_logits_in_pieces_or_only_the_last(monkeypatch, no_long_searches):
    model = eager("gemma2")
    with model.hook("logits", plant((0, 18, 5), 9.0)):
        dump = dump_of(model, ["logits"])
    whole = llmlab.verify(dump, model)
    monkeypatch.setattr(replay, "_LOGITS", 4 * 257)
    pieces = llmlab.verify(dump, model)
    torch.testing.assert_close(pieces.by_token("logits").own, whole.by_token("logits").own)
    last = llmlab.verify({**dump, "logits": dump["logits"][0, -1]}, model)
    assert last.first.token == pieces.first.token == 18
    assert list(last.positions.token) == [18]


@pytest.mark.parametrize("keep", [["*"], BLOCKS])
def test_an_overflow_is_an_onset_with_its_cause(keep):
    model = eager(dtype="float16")
    overflow_qk(model.weights)
    result = llmlab.verify(dump_of(model, keep), model)
    assert (result.onset.block, result.onset.cause) == (2, "overflow")
    assert (result.first.site, result.first.cause) == (result.onset.site, "overflow")
    assert "product of q and" in str(result.onset)
    assert not result.passed


def test_a_nan_that_the_reference_has_too_is_no_all_clear():
    model = eager()
    edit_weight(model, UP, (3, 5), torch.nan)
    result = llmlab.verify(dump_of(model, BLOCKS), model)
    assert (result.onset.site, result.onset.cause) == ("blocks.1.resid_post", "weights")
    assert UP in str(result.onset)
    assert not result.passed


def test_a_nan_without_a_reason_has_the_cause_unknown():
    model = eager()
    with model.hook("blocks.1.ln2", plant((0, 3, 2), torch.nan)):
        onset = llmlab.verify(dump_of(model), model).onset
    assert (onset.site, onset.token, onset.channel) == ("blocks.1.ln2", 3, 2)
    assert onset.cause == "unknown"


def test_a_saved_dump_is_allowed_the_error_of_its_formats():
    model, right = eager(), eager()
    model.weights[UP] = rounded(model.weights[UP], "Q4_0")
    sites = dump_of(model)
    ids = sites.pop("token_ids")
    assert llmlab.verify({"token_ids": ids, **sites}, right).first.site == "blocks.1.mlp.pre_linear"
    arithmetic = Arithmetic(weights={"blocks.1.mlp.pre_linear": "Q4_0"})
    dump = llmlab.Dump(engine="theirs", token_ids=ids, sites=sites, arithmetic=arithmetic)
    result = llmlab.verify(dump, right)
    assert result.passed
    assert any("Q4_0 was allowed" in note for note in result.notes)


@pytest.mark.parametrize("sites", [("attn.v", "attn.z"), ("mlp.pre", "mlp.pre_linear", "mlp.post")])
def test_another_order_of_inner_channels_is_a_note(sites):
    model = eager()
    dump = dump_of(model)
    for name in (f"blocks.{block}.{local}" for block in (1, 2) for local in sites):
        dump[name] = dump[name].roll(3, -1)
    result = llmlab.verify(dump, model)
    assert result.passed
    assert f"{sites[0]} has its channels in another order (in 1-2)" in result.notes[0]
    with model.hook(f"blocks.1.{sites[0]}", lambda x, _: x.roll(3, -1)):  # and nothing undoes it
        fault = llmlab.verify(dump_of(model), model).first
    assert (fault.site, fault.explanation.kind) == (f"blocks.1.{sites[0]}", "channel_order")


def test_a_small_factor_does_not_cancel_just_because_it_does_not_show_later():
    model = eager(dtype="bfloat16")
    model.weights[DOWN] = model.weights[DOWN] / 100
    with model.hook("blocks.1.mlp.pre_linear", lambda x, _: x * 1.25):
        dump = dump_of(model, ["*.ln2", "*.mlp.pre_linear", *BLOCKS])
    assert llmlab.verify(dump, model).first.site == "blocks.1.mlp.pre_linear"


def test_it_holds_one_unit_of_the_reference_at_a_time(monkeypatch):
    model, held, most = eager(), [], 0
    dump, load = dump_of(model, ["logits"]), WeightStore.load

    def counted(store, param, *where):
        nonlocal most
        tensor = load(store, param, *where)
        if param.name.endswith("down_proj.weight"):
            held.append(weakref.ref(tensor))
            most = max(most, sum(each() is not None for each in held))
        return tensor

    monkeypatch.setattr(WeightStore, "load", counted)
    gc.disable()  # so that only what is dropped at once counts
    try:
        result = llmlab.verify(dump, model)
        comparison_record(result).values("logits", 0, 0)
    finally:
        gc.enable()
    assert (len(held), most) == (8, 1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model, dump: llmlab.verify(model, model, "a"), "llmlab.compare"),
        (lambda model, dump: llmlab.verify(dump, model, "a"), "own token_ids"),
        (lambda model, dump: llmlab.verify(dump, torch.nn.ReLU()), "llmlab.diff"),
        (lambda model, dump: llmlab.verify("model.gguf", model, "a"), "LlamaCpp"),
        (lambda model, dump: llmlab.verify(torch.nn.ReLU(), model), "needs a prompt"),
        (lambda model, dump: llmlab.verify(torch.nn.ReLU(), model, "a"), "llmlab.diff"),
        (lambda model, dump: llmlab.verify(dump, model, dtype="int8"), "Unknown dtype"),
        (lambda model, dump: llmlab.capture(model, "a"), "llmlab.trace"),
    ],
)
def test_bad_arguments(call, words):
    model = eager()
    with pytest.raises(llmlab.LlmlabError, match=words):
        call(model, dump_of(model, ["logits"]))


@pytest.mark.parametrize("ids", [[5, 6, 7], (5, 6, 7), [[5, 6, 7]], np.array([5, 6, 7], np.uint16)])
def test_a_list_or_an_array_of_ids_is_a_prompt(ids):
    model = eager()
    assert model(ids).equal(model(torch.tensor([[5, 6, 7]])))
    assert llmlab.trace(model, ids).prompt == [[5, 6, 7]]


def _rope(x, cos, sin):
    return llmlab.kernels.get("rope")(x, cos, sin, interleaved=True)


def _tiled(q, k, v):
    return llmlab.kernels.get("attention")(q, k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1))


def _stale(q, k, v):
    past = slice(None) if q.shape[2] > 1 else slice(-1)
    return llmlab.kernels.get("attention")(q, k[:, :, past], v[:, :, past])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("op", "kernel", "kind", "value"),
    [
        ("rope", _rope, "rope_pairing", None),
        ("attention", _tiled, "kv_head_order", None),
        ("attention", _stale, "stale_cache", None),
        (
            "attention",
            lambda q, k, v: llmlab.kernels.get("attention")(q, k, v, scale=0.5),
            "attention_scale",
            0.5,
        ),
        (
            "rms_norm",
            lambda x, w, eps: llmlab.kernels.get("rms_norm")(x, w + 1, eps),
            "norm_offset",
            1,
        ),
        ("activation", lambda x, gate: x.relu() * gate, "activation", None),
        ("activation", lambda x, gate: x.sin() * gate, None, None),
    ],
)
def test_compare_says_what_a_kernel_does_instead(op, kernel, kind, value, dtype):
    model = eager(dtype=dtype)
    use(model, op, kernel, 2)
    fault = llmlab.compare(model, IDS, max_new_tokens=2).first
    assert (fault.block, fault.cause) == (2, "kernel")
    found = fault.explanation
    assert ((found.kind, found.value) if found else (None, None)) == (kind, value)
    assert str(found or "") in str(fault)


@pytest.mark.parametrize(("extra", "passed"), [(-30.0, True), (30.0, False), (torch.nan, False)])
def test_logits_beyond_the_vocabulary_must_never_win(extra, passed):
    model = eager()
    logits = torch.nn.functional.pad(model(IDS), (0, 7), value=extra)
    result = llmlab.verify({"token_ids": IDS, "logits": logits}, model)
    assert result.passed == passed
    assert "has 264 logits and the reference 257" in repr(result)


def test_a_cut_vocabulary_must_keep_what_the_reference_favours():
    model = eager()
    logits = model(IDS)
    assert (logits.argmax(-1) >= 140).any()
    fault = llmlab.verify({"token_ids": IDS, "logits": logits[..., :140]}, model).first
    assert "the reference favours the id" in str(fault)


def test_a_skipped_block_is_not_taken_for_a_huge_epsilon():
    model = eager()
    with model.hook(["blocks.1.attn_out", "blocks.1.mlp_out"], lambda x, _: 0 * x):
        fault = llmlab.verify(dump_of(model, BLOCKS), model).first
    assert (fault.site, fault.explanation.kind) == ("blocks.1.resid_post", "skipped")


def test_other_ids_get_a_hint_and_none_about_precision():
    model = eager()
    dump = dump_of(model, ["embed", "logits"]) | {"token_ids": IDS.roll(1)}
    assert [note[:26] for note in llmlab.verify(dump, model).notes[:1]] == [
        "Check first that token_ids"
    ]


def test_a_run_that_is_not_finite_has_no_blame():
    model = eager()
    with model.hook("blocks.1.mlp_out", plant((0, 3, 2), torch.inf)):
        result = llmlab.verify(dump_of(model, BLOCKS), model)
    with pytest.raises(llmlab.LlmlabError, match="onset"):
        _ = result.blame


def turned(x, offsets):
    """As if each row's positions were further on."""
    angles = torch.tensor(offsets)[:, None, None] / 1e4 ** (torch.arange(0, 16, 2) / 16).double()
    return llmlab.kernels.get("rope")(x.double(), angles.cos(), angles.sin()).float()


PAIRED = torch.arange(16).view(2, -1).T.flatten()
Q, K = ("attn.q", "attn.rot_q"), ("attn.k", "attn.rot_k")
ROTATED, REST = ("*.attn.rot_?",), ("*.attn.z", *BLOCKS)


@pytest.mark.parametrize(
    ("family", "keep", "changes"),
    [
        ("llama", ROTATED + REST, [((Q[1], K[1]), lambda x: turned(x, [500, 500]))]),
        ("llama", (f"*.{K[1]}", *BLOCKS), [((K[1],), lambda x: turned(x, [3, 0]))]),
        ("llama", ROTATED + REST, [((Q[1], K[1]), lambda x: turned(x, [1, 1])[..., PAIRED])]),
        (
            "llama",
            ("*.attn.[qk]", *ROTATED, *REST),
            [(Q + K, lambda x: x[..., PAIRED]), (Q, lambda x: x / 4)],
        ),
        ("llama", ("*.attn.[qk]",), [(Q + K, lambda x: x[..., PAIRED])]),
        ("llama", ("*.attn.v", *REST), [(("attn.v", "attn.z"), lambda x: 2 * x)]),
        ("qwen3", ("*.attn.q", "*.attn.q_norm", *REST), [(Q[:1], lambda x: 2 * x)]),
    ],
    ids=[
        "far",
        "by row",
        "order and offset",
        "order and scale",
        "q and k alone",
        "v",
        "before a norm",
    ],
)
def test_conventions_that_cancel(family, keep, changes):
    model = eager(family)
    dump = dump_of(model, keep, random_ids(2, 9))
    for sites, change in changes:
        for name in [name for name in dump if name.endswith(sites)]:
            dump[name] = change(dump[name])
    result = llmlab.verify(dump, model)
    assert result.passed, result
    assert "(in 0-3), which cancels" in result.notes[0]
