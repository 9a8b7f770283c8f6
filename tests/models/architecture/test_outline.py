"""What is derived from the decoder follows it, and the decoder cannot compute behind its back."""

import pytest
import torch

import llmlab
from llmlab.models.architecture import decoder, outline
from llmlab.models.architecture.machine import At, UnrecordableError
from llmlab.models.model import engine_of
from tests.support import LAYOUTS, assert_logits_match, random_ids, tiny


@pytest.fixture
def edit_mlp(monkeypatch):
    """Passes the output of the decoder's MLP through a function of the machine and that output."""

    def edit(then, *, derive_again=True):
        plain = decoder.mlp
        monkeypatch.setattr(decoder, "mlp", lambda m, *args: then(m, plain(m, *args)))
        if derive_again:
            outline._outline.cache_clear()

    yield edit
    outline._outline.cache_clear()


ARITHMETIC = {
    "operator": lambda m, x: x * 0.22,
    "reflected": lambda m, x: 1 + x,
    "method": lambda m, x: x.mul_(0.22),
    "function": lambda m, x: torch.tanh(x),
    "with a tensor": lambda m, x: torch.ones(()) * x,
    "index": lambda m, x: x[..., :],
}


@pytest.mark.parametrize("how", ARITHMETIC)
def test_a_decoder_that_computes_outside_an_op_is_refused_at_load(edit_mlp, how):
    edit_mlp(ARITHMETIC[how])
    with pytest.raises(UnrecordableError, match="outside an op"):
        tiny()


@pytest.mark.parametrize("how", ARITHMETIC)
def test_the_fused_path_refuses_it_too(edit_mlp, how):
    model = tiny(kernels="numba")
    edit_mlp(ARITHMETIC[how], derive_again=False)
    with pytest.raises(UnrecordableError, match="outside an op"):
        model.generate("hi", max_new_tokens=2)


def test_one_new_line_in_the_decoder_reaches_every_tool(edit_mlp):
    ids = random_ids(1, 5)
    scaled = tiny(kernels="eager")
    for block in range(4):
        scaled.weights[f"model.layers.{block}.mlp.down_proj.weight"] *= 0.22
    expected = llmlab.trace(scaled, ids, max_new_tokens=4, keep="logits")
    before = llmlab.plan(scaled.path, memory={"cpu": "1GiB"}).usage.working["cpu"]

    edit_mlp(lambda m, x: m.run(At("mlp_damped"), "scale", x, 0.22))
    model = tiny(kernels="numba")
    run = llmlab.trace(model, ids, max_new_tokens=4, keep=["logits", "*.mlp_damped", "*.mlp_out"])
    assert_logits_match(run["logits"], expected["logits"])
    assert torch.equal(run["blocks.2.mlp_damped"], run["blocks.2.mlp_out"] * 0.22)
    assert set(run.stats[run.stats.site == "blocks.2.mlp_damped"].backend) == {"eager"}
    assert model.generate(ids, max_new_tokens=4).token_ids == expected.token_ids
    assert llmlab.compare(model, ids, max_new_tokens=3).passed
    assert llmlab.plan(model.path, memory={"cpu": "1GiB"}).usage.working["cpu"] > before


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_derived_shapes_are_those_of_a_real_pass(layout):
    model, seen = tiny(layout, kernels="eager"), {}
    with model.hook("*", lambda x, name: seen.update({name: tuple(x.shape)})):
        model(random_ids(2, 7))
    derived = {
        name: (2, *[site.heads] * (site.axes != "channels"), 7, site.width or 7)
        for name, site in engine_of(model).program.sites.items()
        if site.exposed
    }
    assert list(seen.items()) == list(derived.items())


def test_sites_say_what_they_hold():
    sites = engine_of(tiny("gemma3")).program.units[1].sites
    assert [name for name, site in sites.items() if site.cached] == ["attn.v", "attn.rot_k"]
    assert [name for name, site in sites.items() if site.holds == "queries"] == [
        "attn.q",
        "attn.q_norm",
        "attn.rot_q",
    ]
    outside = [name for name, site in sites.items() if not site.in_sublayer]
    joining = "resid_pre attn_out ln1_post resid_mid mlp_out ln2_post resid_post"
    assert " ".join(outside) == joining


def test_blocks_of_one_kind_share_an_outline():
    spec = engine_of(tiny("smollm3")).spec
    outlines = [outline.outline_of(spec, block) for block in range(4)]
    assert outlines[0] is outlines[1] is outlines[3]
    assert ["attn.rot_q" in each.nodes for each in outlines] == [True, True, False, True]
