import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import llmlab
from llmlab import LlmlabError
from llmlab.models.model import engine_of
from llmlab.models.program.hooks import Selection
from tests.support import LAYOUTS, layouts_with, tiny


@pytest.mark.parametrize(("layout", "backend"), layouts_with("eager", "sdpa", "numba"))
def test_sites_are_listed_in_execution_order(layout, backend):
    model, seen = tiny(layout, kernels=backend, placement={"1": "disk", "head": "disk"}), []
    with model.hook("*", lambda x, site: seen.append((site, x.shape[-2]))):
        model("hello")
    assert seen == [(site, 5) for site in model.sites]
    assert ("blocks.0.attn.qk" in model.sites) == (backend == "eager")
    assert model.sites[-3:] == ["head.transfer", "ln_final", "logits"]


def test_the_sites_of_a_llama_block(model):
    names = """resid_pre ln1 attn.q attn.k attn.v attn.rot_q attn.rot_k attn.qk attn.scores
        attn.pattern attn.z attn_out resid_mid ln2 mlp.pre mlp.pre_linear mlp.post
        mlp_out resid_post"""
    assert model.sites[:20] == ["embed", *(f"blocks.0.{name}" for name in names.split())]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_site_feeds_the_logits_in_the_way_the_graph_says(layout):
    """NaN at one site shows up exactly at the sites downstream of it."""
    model = tiny(layout, kernels="eager")
    graph = engine_of(model).program.sites
    for site in (s for s in model.sites if not s.startswith(("blocks.0", "blocks.2", "blocks.3"))):
        downstream = {site}
        for node in graph.values():
            if downstream.intersection(node.reads):
                downstream.add(node.name)
        seen = set()
        with (
            model.hook(site, lambda x, site: x * torch.nan),
            model.hook("*", lambda x, name, seen=seen: seen.add(name) if x.isnan().any() else None),
        ):
            model("ab")
        assert seen == downstream & set(model.sites)
        assert "logits" in seen


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("hook_embed", "embed"),
        ("blocks.1.hook_resid_pre", "blocks.1.resid_pre"),
        ("blocks.1.attn.hook_attn_scores", "blocks.1.attn.scores"),
        ("blocks.1.ln1.hook_normalized", "blocks.1.ln1"),
        ("blocks.[1].mlp.hook_post", "blocks.1.mlp.post"),
    ],
)
def test_transformerlens_spellings(model, theirs, ours):
    seen = []
    with model.hook([theirs, ours], lambda x, site: seen.append(site)):
        model("hi")
    assert seen == [ours]


def test_hooks_chain_and_each_leaves_alone(model):
    plain = model("hi")
    with model.hook("logits", lambda x, site: x + 1):
        with model.hook("logits", lambda x, site: x.mul_(2)):
            assert torch.equal(model("hi"), (plain + 1) * 2)
        assert torch.equal(model("hi"), plain + 1)
    assert torch.equal(model("hi"), plain)


@pytest.mark.parametrize("site", ["blocks.1.ln1", "blocks.1.attn.qk", "blocks.1.attn.pattern"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_in_a_hook_is_the_users_own_and_leaves_nothing(model, site, error):
    def fail(x, site):
        raise error

    expected = model("hi")
    with pytest.raises(error), model.hook(site, fail):
        llmlab.trace(model, "hi", max_new_tokens=2)
    assert torch.equal(model("hi"), expected)


@pytest.mark.parametrize("wrong", [lambda x: x[:, :1], lambda x: x.double(), lambda x: 1.0])
def test_a_replacement_must_match(model, wrong):
    with model.hook("embed", lambda x, site: wrong(x)), pytest.raises(LlmlabError, match="embed"):
        model("hi")


@pytest.mark.parametrize(
    ("sites", "words"),
    [
        ("blocks.1.resid_pos", "Did you mean 'blocks.1.resid_post'"),
        (["embed", "blocks.9.*"], "Unknown site"),
        ("blocks.1.transfer", "only where its device or dtype"),
        ("blocks.2.attn.pattern", r'use_kernels\("eager", op="attention", blocks="2"\)'),
        ("*.attn.qk", 'blocks="0-3"'),
        ([], "names no site"),
        (3, "names no site"),
    ],
)
def test_a_site_that_is_not_there(sites, words):
    with pytest.raises(LlmlabError, match=words):
        tiny().hook(sites, print)


def test_a_change_cannot_hide_a_site_that_a_hook_names(model):
    seen = []
    with model.hook("blocks.1.attn.qk", print), pytest.raises(LlmlabError, match="hook"):
        model.use_kernels("sdpa")
    with model.hook("*.attn.qk", lambda x, site: seen.append(site)):
        model.use_kernels("sdpa", blocks="1-")
        model("hi")
    assert seen == ["blocks.0.attn.qk"]


def test_a_hook_can_be_entered_again_and_must_take_two_arguments(model):
    seen = []
    hook = model.hook("embed", lambda x, site: seen.append(site))
    for _ in range(2):
        with hook:
            model("hi")
    assert seen == ["embed"] * 2
    for wrong in (lambda x: x, 3):
        with pytest.raises(LlmlabError, match="function of"):
            model.hook("embed", wrong)


@pytest.mark.parametrize("device", ["cpu", "disk"])
def test_a_weight_that_a_hook_sets_is_for_the_next_pass(device):
    model = tiny(placement=device)
    expected = model("hi")
    with model.hook(
        "embed", lambda x, site: model.weights.update({"model.norm.weight": torch.zeros(96)})
    ):
        assert torch.equal(model("hi"), expected)
    assert not model("hi").any()


def test_two_threads_can_resolve_one_selection(model):
    """The second thread asks while the first is in the middle of listing the sites."""
    unfused = engine_of(model).program
    selection = Selection("*.attn.qk", unfused)
    model.use_kernels("sdpa", blocks="1-")
    fused, answers = engine_of(model).program, []

    def sites():
        if threading.current_thread() is threading.main_thread():
            with ThreadPoolExecutor(1) as pool:
                answers.extend(pool.map(selection.resolve, [paused, unfused]))
        return fused.sites.values()

    paused = SimpleNamespace(sites=SimpleNamespace(values=sites))
    first, all_four = ["blocks.0.attn.qk"], [f"blocks.{block}.attn.qk" for block in range(4)]
    assert selection.resolve(paused) == first
    assert answers == [first, all_four]
    assert selection.resolve(unfused) == all_four
