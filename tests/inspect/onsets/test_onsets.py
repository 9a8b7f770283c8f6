"""Faults planted in tiny models, each with the verdict that it must get."""

from functools import cache

import pytest
import torch

import llmlab
from llmlab import kernels
from llmlab.kernels import eager
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.model import engine_of
from llmlab.models.program.program import ops_of_unit
from llmlab.models.tiny_configs import CONFIGS
from tests.support import (
    DOWN,
    DTYPES,
    MIXED_LAYOUTS,
    edit_weight,
    layouts_with,
    load_config,
    overflow_qk,
    plant,
    tiny,
)

NAN, INF = torch.nan, torch.inf


def verdict(model, prompt="hello", **options):
    return llmlab.trace(model, prompt, **options).onset


def fill(value):
    return lambda x, site: torch.full_like(x, value)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("layout", "backend"), layouts_with("eager", "sdpa", "numba"))
def test_a_healthy_padded_run_raises_no_alarm(layout, dtype, backend):
    model = tiny(layout, dtype=dtype, kernels=backend, placement={"2": "disk"})
    run = llmlab.trace(model, ["a", "longer"], max_new_tokens=2)
    assert run.onsets == []
    assert run.stats.nan.sum() == run.stats.inf.sum() == 0


def test_an_overflow_in_a_masked_cell_is_no_onset(half):
    """Token 0's query times token 4's key is 16 × 300², but token 0 never sees token 4."""
    only = torch.zeros(5, 1, dtype=torch.float16)
    with (
        half.hook(
            "blocks.1.attn.rot_q", lambda x, site: x * 0 + only.index_fill(0, torch.tensor(0), 300)
        ),
        half.hook(
            "blocks.1.attn.rot_k", lambda x, site: x * 0 + only.index_fill(0, torch.tensor(4), 300)
        ),
    ):
        run = llmlab.trace(half, "hello", keep="blocks.1.attn.qk")
    assert run["blocks.1.attn.qk"][0, 0, 0, 4] == INF
    assert run.onsets == []


@pytest.mark.parametrize("backend", ["eager", "sdpa", "numba"])
def test_nan_at_a_pad_token_is_no_onset_and_reaches_nothing(backend):
    model = tiny(kernels=backend, placement={"1": "disk"})
    expected = model.generate(["a", "longer"], max_new_tokens=3)
    edit_weight(model, "model.embed_tokens.weight", 0, NAN)  # the id that pads
    run = llmlab.trace(model, ["a", "longer"], max_new_tokens=3)
    assert run.onsets == []
    assert run.token_ids == [generation.token_ids for generation in expected]


def test_nan_after_a_row_has_ended_is_no_onset(model):
    edit_weight(model, "model.embed_tokens.weight", 256, NAN)
    with model.hook("logits", plant((0, -1, 256), 1e4)):
        run = llmlab.trace(model, ["a", "b"], max_new_tokens=3)
    assert run.onsets == []
    assert [len(ids) for ids in run.token_ids] == [1, 3]


@pytest.mark.parametrize("sign", [1, -1])
def test_qk_overflows_before_scaling(half, sign):
    with (
        half.hook("blocks.2.attn.rot_q", fill(70 * sign)),
        half.hook("blocks.2.attn.rot_k", fill(70)),
    ):
        run = llmlab.trace(half, "hello", max_new_tokens=4)
        half.use_kernels("sdpa", blocks=2)
        assert llmlab.trace(half, "hello").onsets == []
    (onset,) = run.onsets
    assert (onset.site, onset.op, onset.cause) == ("blocks.2.attn.qk", "attention", "overflow")
    assert (onset.kind, onset.value) == ("+inf" if sign > 0 else "-inf", sign * 16 * 4900)
    assert (onset.token, onset.head, onset.channel, onset.count) == (0, 0, None, 6 * 15)
    assert "78,400" in str(onset)
    assert run.token_ids == []
    assert run.stats.site.iloc[-1] == "logits"


def test_a_fused_kernel_overflows_in_an_intermediate(half):
    kernels.register("attention", "wrapped")(
        lambda q, k, v, **options: eager.attention(q, k, v, **options)
    )
    half.use_kernels("wrapped")
    with half.hook("blocks.2.attn.rot_?", fill(70)):
        onset = verdict(half)
    assert (onset.site, onset.cause, onset.value) == ("blocks.2.attn.z", "overflow", 78_400)
    assert "product of q and k" in str(onset)


def test_only_the_residual_sum_overflows(half):
    """Both output projections write 40,000 to one channel of every token."""
    with half.hook(["blocks.1.attn.z", "blocks.1.mlp.post"], fill(1.0)):
        edit_weight(half, "model.layers.1.self_attn.o_proj.weight", 7, 40_000 / 96)
        edit_weight(half, DOWN, 7, 40_000 / 136)
        onset = verdict(half)
    assert (onset.site, onset.op, onset.channel) == ("blocks.1.resid_post", "add", 7)
    assert (onset.cause, onset.value) == ("overflow", pytest.approx(80_000, rel=2e-3))


@pytest.mark.parametrize(
    ("family", "sites", "site"),
    [
        ("gpt_neox", ["blocks.1.attn_out", "blocks.1.mlp_out"], "blocks.1.resid_post"),
        ("gpt2", ["embed", "pos_embed"], "blocks.0.resid_pre"),
    ],
)
def test_a_sum_without_a_site_of_its_own_overflows(family, sites, site):
    model = tiny(family, dtype="float16")
    with model.hook(sites, plant((0, 2, 9), 40_000)):
        (onset,) = llmlab.trace(model, "hello").onsets
    assert (onset.site, onset.op, onset.token, onset.channel) == (site, "add", 2, 9)
    assert (onset.cause, onset.value) == ("overflow", 80_000)


def test_an_overflow_that_starts_while_decoding(half):
    steps = iter(range(9))
    with half.hook("blocks.2.mlp.pre*", lambda x, site: x * 0 + 300 if next(steps) >= 4 else None):
        run = llmlab.trace(half, "hello", max_new_tokens=8)
    assert (run.onset.step, run.onset.token, run.onset.site) == (2, 6, "blocks.2.mlp.post")
    assert (run.onset.value, len(run.token_ids), run.stats.step.max()) == (90_000, 2, 2)


def test_a_downcast_overflows_at_the_transfer(model):
    model.cast("float16", "2-")
    with model.hook("blocks.1.resid_post", plant((0, 3, 5), 1e5)):
        onset = verdict(model)
    assert (onset.site, onset.kind, onset.cause) == ("blocks.2.transfer", "+inf", "overflow")
    assert (onset.value, onset.dtype) == (1e5, "float16")


def test_a_cast_between_steps_overflows_the_cache(model):
    def cast(x, site):
        model.cast("float16", 1)

    def large_at_first(x, site):
        return plant((0, 0, 1, 0), 1e5)(x, site) if x.shape[2] > 1 else None

    with model.hook("logits", cast), model.hook("blocks.1.attn.v", large_at_first):
        onset = verdict(model, max_new_tokens=3)
    assert (onset.step, onset.site, onset.cause, onset.value) == (
        1,
        "blocks.1.attn.z",
        "overflow",
        1e5,
    )
    assert "cached values" in str(onset)


def test_float32_overflows_too():
    model = tiny("gpt2")
    with model.hook("blocks.1.resid_pre", lambda x, site: x * 1e30):
        onset = verdict(model)
    assert (onset.site, onset.cause) == ("blocks.1.ln1", "overflow")
    assert "sum of squares" in str(onset)


def test_a_large_finite_pattern_from_a_hook_is_an_overflow_not_a_kernel_fault(half):
    with half.hook("blocks.1.attn.pattern", fill(1000)), half.hook("blocks.1.attn.v", fill(20)):
        onset = verdict(half)
    assert (onset.site, onset.cause, onset.value) == ("blocks.1.attn.z", "overflow", 100_000)


@pytest.mark.parametrize(("layout", "backend"), layouts_with("eager", "sdpa", "numba"))
def test_a_nan_in_any_weight_is_found_by_name_and_index(layout, backend):
    model = tiny(layout, kernels=backend, placement="disk" if backend == "sdpa" else "cpu")
    generator = torch.Generator().manual_seed(0)
    for name in (n for n in model.weights if not any(f".{block}." in n for block in (0, 2, 3))):
        index = [int(torch.randint(n, (), generator=generator)) for n in model.weights[name].shape]
        if model.weights[name].shape[0] in (257, 2048):  # a row that the prompt reads
            index[0] = 1
        edit_weight(model, name, tuple(index), NAN)
        onset = verdict(model, torch.tensor([[5, 1, 7]]))
        assert onset.cause == "weights"
        assert f"{name}{index} is NaN" in str(onset)
        del model.weights[name]


def test_a_weight_that_the_dtype_cannot_hold(half):
    edit_weight(half, "model.layers.3.mlp.up_proj.weight", (4, 2), 1e5)
    onset = verdict(half)
    assert (onset.site, onset.cause, onset.channel) == ("blocks.3.mlp.pre_linear", "weights", 4)
    assert "100,000 exceeds float16's" in str(onset)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_is_blamed_at_every_site(model, in_place):
    def poison(x, site):
        x = x if in_place else x.clone()
        x[1, ..., 3, 2] = NAN
        return None if in_place else x

    model.place({"1": "disk"})
    for site in (s for s in model.sites if not s.startswith(("blocks.0", "blocks.2", "blocks.3"))):
        with model.hook(site, poison):
            (onset,) = llmlab.trace(model, ["hello", "abc"]).onsets
        assert (onset.site, onset.cause, onset.kind) == (site, "hook", "nan")
        assert (onset.row, onset.token, onset.absorbed) == (1, 3, False)


def test_a_hook_that_puts_nan_in_a_masked_score_is_blamed(model):
    with model.hook("blocks.1.attn.scores", plant((0, 2, 0, 4), NAN)):
        assert (verdict(model).site, verdict(model).cause) == ("blocks.1.attn.scores", "hook")


def test_a_hook_that_only_spreads_a_nan_is_not_blamed(model):
    edit_weight(model, DOWN, (0, 0), NAN)
    with model.hook("blocks.1.mlp_out", lambda x, site: x - x.mean()):
        assert [onset.cause for onset in llmlab.trace(model, "hello").onsets] == ["weights"]


@cache
def spec_of(layout):
    return engine_of(tiny(layout, placement="disk", kernels="eager")).spec


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", [op for op in KERNEL_OPS if op not in ("copy", "top_k")])
def test_a_kernel_that_makes_a_nan_is_blamed(op, dtype):
    """A NaN from `top_k` is no expert's number, and is refused at once."""

    @kernels.register(op, "buggy")
    def buggy(*args, **options):
        out = kernels.get(op)(*args, **options)
        out[..., -1, -1] = NAN
        return out

    for layout in ("gptj", *MIXED_LAYOUTS):
        spec = spec_of(layout)
        if blocks := [b for b in range(spec.n_blocks) if op in ops_of_unit(spec, b)]:
            break
    model = tiny(layout, dtype=dtype, kernels="eager")
    model.use_kernels("buggy", blocks=blocks[-1])
    onset = verdict(model, ["hello", "abc"])
    assert (onset.block, onset.op, onset.backend, onset.cause) == (
        blocks[-1],
        op,
        "buggy",
        "kernel",
    )
    assert (onset.row, onset.token) == (0, 4)


def test_zero_over_zero_is_undefined(tmp_path):
    model = load_config(tmp_path, {**CONFIGS["llama"], "rms_norm_eps": 0})
    edit_weight(model, "model.embed_tokens.weight", ord("l"), 0.0)
    onset = verdict(model)
    assert (onset.site, onset.token, onset.cause) == ("blocks.0.ln1", 2, "undefined")


def test_minus_infinity_beside_a_finite_score_is_absorbed(model):
    with model.hook("blocks.1.attn.qk", plant((0, 2, -1, 0), -INF)):
        run = llmlab.trace(model, "hello", max_new_tokens=3)
    assert [(o.step, o.kind, o.absorbed) for o in run.onsets] == [
        (s, "-inf", True) for s in range(3)
    ]
    assert run.onset is None
    assert len(run.token_ids) == 3
    assert "absorbed" in str(run.onsets[0])


@pytest.mark.parametrize("later", ["attn.scores", "attn.pattern", "attn.v", "attn_out"])
def test_an_absorbed_value_is_not_blamed_for_another_in_its_sublayer(model, later):
    with (
        model.hook("blocks.1.attn.qk", plant((0, 2, 3, 0), -INF)),
        model.hook(f"blocks.1.{later}", plant((..., 4, 1), NAN)),
    ):
        run = llmlab.trace(model, "hello")
    assert run.onset.site == f"blocks.1.{later}"
    assert sorted(onset.absorbed for onset in run.onsets) == [False, True]


def test_the_sentence_names_the_value_that_survives(model):
    with model.hook("blocks.1.attn.qk", plant((0, 2, [1, 4], 0), torch.tensor([-INF, INF]))):
        onset = verdict(model)
    assert (onset.token, onset.kind, onset.count) == (1, "-inf", 2)
    assert 'but not the +inf at token 4 "o", head 2' in str(onset)


def test_a_key_that_is_absorbed_at_first_is_blamed_when_it_surfaces(model):
    def keys(x, site):
        return plant((0, 0, 1, 0), INF)(x, site) if x.shape[2] > 1 else None

    with (
        model.hook("blocks.1.attn.rot_k", keys),
        model.hook("blocks.1.attn.rot_q", lambda x, site: x.abs() * (-1 if x.shape[2] > 1 else 1)),
    ):
        assert verdict(model) is None
        run = llmlab.trace(model, "hello", max_new_tokens=4)
    assert [(o.step, o.site, o.absorbed) for o in run.onsets] == [(0, "blocks.1.attn.rot_k", False)]
    assert run.stats.step.max() == 1


def test_a_clamp_absorbs_an_infinity(tmp_path):
    config = {**CONFIGS["mpt"], "attn_config": {"clip_qkv": 6}}
    model = load_config(tmp_path, config)
    with model.hook("blocks.1.attn.v", plant((0, 0, 1, 0), INF)):
        assert [onset.absorbed for onset in llmlab.trace(model, "hello").onsets] == [True]


def test_an_overflow_and_a_corruption_in_one_transfer_are_both_found(model):
    kernels.register("copy", "faulty")(lambda src, dst: dst.copy_(src)[:, :2].zero_())
    model.cast("float16", "2-")
    model.use_kernels("faulty", blocks=2)
    with model.hook("blocks.1.resid_post", plant((0, 4, 5), 1e5)):
        onsets = llmlab.trace(model, "hello").onsets
    assert [(o.cause, o.token) for o in onsets] == [("transfer", 0), ("overflow", 4)]


@pytest.mark.parametrize("backend", ["eager", "sdpa", "numba"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_partial_sum_past_float32_is_not_the_kernels_fault(backend, dtype):
    model = tiny(dtype=dtype, kernels=backend)
    overflow_qk(model.weights, 1, 1e19)
    assert verdict(model, "hello there").cause == "overflow"


def test_a_weight_overwritten_in_memory_is_not_blamed_on_the_checkpoint(model):
    @kernels.register("linear", "scribbler")
    def scribbler(x, weight, bias):
        weight.numpy()[0, 0] = NAN
        return eager.linear(x, weight, bias)

    model.use_kernels("scribbler", blocks="head")
    onset = verdict(model)
    assert onset.cause == "kernel"
    assert "a kernel has written over it, as this one does" in str(onset)
