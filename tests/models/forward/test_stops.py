"""A hook must not be able to tell a replayed block from one that runs op by op."""

import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

import llmlab
from llmlab.models.forward import tape
from tests.support import tiny

LAYOUTS = ["llama", "gpt2", "gemma4", "qwen3_5_moe", "nemotron_h", "deepseek_v3"]


def seen_by(model, sites, act, *, replays):
    """Each tensor that the hooks were given, as it was then and as it is after the run."""
    given, then, run = [], [], tape.Tape.run

    def hook(x, site):
        given.append((site, x))
        then.append((site, x.clone()))
        return act(x, site, given)

    with (
        mock.patch.object(tape.Tape, "run", autospec=True, side_effect=run) as replayed,
        nullcontext() if replays else mock.patch.object(tape, "replay", return_value=None),
        model.hook([*sites, "logits"], hook),
    ):
        model.generate(["hi", "hello"], max_new_tokens=3, stop_at_eos=False)
    assert bool(replayed.call_count) == replays
    return then + given


def assert_alike(make_model, sites, make_act):
    results = []
    for replays in (True, False):
        model = make_model()
        results.append(seen_by(model, sites, make_act(model), replays=replays))
    for (site, x), (other, y) in zip(*results, strict=True):
        assert (site, x.dtype) == (other, y.dtype)
        assert torch.equal(x, y), site


def meddler(model):
    """It reads, changes, replaces, and writes to tensors that it was given earlier."""
    dice = random.Random(0)

    def act(x, site, given):
        roll = dice.randrange(4)
        if site.endswith("chosen"):
            return x.flip(0) if roll else None
        if roll == 0:
            x.mul_(0.9)
        elif roll == 1:
            dice.choice(given[-8:])[1].mul_(0.7)
        return x * 0.8 if roll == 2 else None

    return act


@pytest.mark.parametrize("share", [1, 0.3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hooks_see_and_do_the_same_as_op_by_op(layout, share):
    model, dice = tiny(layout, dtype="float16"), random.Random(1)
    assert_alike(lambda: model, [site for site in model.sites if dice.random() < share], meddler)


def test_a_hook_can_run_the_model():
    def nesting(model):
        inside = []

        def act(x, site, given):
            if site == "blocks.1.attn_out" and not inside:
                inside.append(site)
                model.generate(["no", "other"], max_new_tokens=2, stop_at_eos=False)
                inside.clear()

        return act

    assert_alike(tiny, ["blocks.1.attn_out"], nesting)


def test_a_hook_can_change_the_settings():
    def changing(model):
        changes = iter([{}, {"2-3": "disk"}, {"*": "cpu"}])

        def act(x, site, given):
            if site != "logits" and (change := next(changes)):
                model.place(change)
                model.cast("bfloat16")

        return act

    assert_alike(lambda: tiny(dtype="float16"), ["blocks.1.ln2"], changing)


@pytest.mark.parametrize(
    ("site", "act", "error", "words"),
    [
        ("blocks.1.moe.chosen", lambda x: x + 99, llmlab.LlmlabError, "Give experts' numbers"),
        ("blocks.1.ln1", lambda x: x[..., 1:], llmlab.LlmlabError, "It must return None or"),
        ("blocks.1.delta.state", lambda x: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_hook_that_fails_in_a_replay_leaves_the_model_usable(site, act, error, words):
    model = tiny("qwen3_5_moe", dtype="float16")
    expected = model.generate("hi", max_new_tokens=4).token_ids
    stream = model.stream("hi", stop_at_eos=False)
    next(stream)
    with model.hook(site, lambda x, site: act(x)), pytest.raises(error, match=words):
        next(stream)
    assert model.generate("hi", max_new_tokens=4).token_ids == expected


def test_other_hooks_need_no_new_recording():
    model = tiny()
    model.generate("hi", max_new_tokens=2, stop_at_eos=False)
    with mock.patch.object(tape, "Recording", side_effect=AssertionError):
        for site in ("blocks.0.resid_pre", "blocks.3.resid_post"):
            hook = mock.Mock(return_value=None)
            with model.hook(site, hook):
                model.generate("hi", max_new_tokens=3, stop_at_eos=False)
            assert hook.call_count == 3
