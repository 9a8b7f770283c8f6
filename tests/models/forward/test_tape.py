"""A replayed block must be indistinguishable from one that runs op by op."""

import weakref

import pytest
import torch
from pandas.testing import assert_frame_equal

import llmlab
from llmlab.inspect.tracing.recorder import Recorder
from llmlab.inspect.tracing.trace import trace_record
from llmlab.kernels.numba import machine
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.forward import tape
from llmlab.models.forward.state import RecurrentState
from llmlab.models.model import engine_of
from llmlab.models.program.events import RunAgain
from tests.support import DOWN, DTYPES, EVERY_FEATURE, MIXED_LAYOUTS, edit_weight, tiny

OPTIONS = {"max_new_tokens": 5, "keep": "*", "stop_at_eos": False}


@pytest.fixture
def replayed(monkeypatch):
    """The blocks that have been replayed."""
    blocks, run = [], tape.Tape.run
    monkeypatch.setattr(
        tape.Tape, "run", lambda t, *a: blocks.extend(b.unit for b in t.blocks) or run(t, *a)
    )
    return blocks


def op_by_op(model, prompt, **options):
    with model.hook("*.resid_pre", lambda x, site: None):
        return llmlab.trace(model, prompt, **options)


def assert_same(a, b, sites):
    assert_frame_equal(
        a.stats.drop(columns="seconds"), b.stats.drop(columns="seconds"), check_exact=True
    )
    for site in sites:
        torch.testing.assert_close(a[site], b[site], rtol=0, atol=0, equal_nan=True)
    assert (a.onsets, a.token_ids) == (b.onsets, b.token_ids)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", EVERY_FEATURE)
def test_a_replay_gives_the_same_bits_and_statistics(layout, dtype, replayed):
    model = tiny(layout, dtype=dtype)
    expected = op_by_op(model, ["hi", "hello"], **OPTIONS)
    assert replayed == []
    run = llmlab.trace(model, ["hi", "hello"], **OPTIONS)
    assert replayed == [*range(engine_of(model).spec.n_blocks)] * 4
    assert_same(run, expected, model.sites)
    assert (run.stats[run.stats.op == "linear"].seconds > 0).all()


@pytest.mark.slow
def test_tapes_serve_other_prompts_batches_and_a_growing_cache():
    model = tiny()
    for prompt, new in (("abc", 270), (["ab", "cd"], 3), (["a", "bcd"], 3), ("x", 3)):
        options = {"max_new_tokens": new, "keep": "logits", "stop_at_eos": False}
        assert_same(
            llmlab.trace(model, prompt, **options), op_by_op(model, prompt, **options), ["logits"]
        )


@pytest.mark.parametrize("layout", ["llama", "qwen3_5_moe", "deepseek_v3"])
def test_two_streams_share_the_tapes(layout):
    model = tiny(layout)
    expected = [model.generate(prompt, max_new_tokens=6).token_ids for prompt in ("ab", "other")]
    streams = [model.stream(prompt, max_new_tokens=6) for prompt in ("ab", "other")]
    pairs = [(a.token_id, b.token_id) for a, b in zip(*streams, strict=True)]
    assert pairs == list(zip(*expected, strict=True))


def test_only_the_blocks_that_need_python_go_op_by_op(replayed):
    model = tiny(dtype="float32")
    model.use_kernels("eager", op="add", blocks=0)
    with model.hook("blocks.2.mlp.post", lambda x, site: None):
        model.generate("hi", max_new_tokens=2)
        assert replayed == [1, 2, 3]
        replayed.clear()
        llmlab.trace(model, "hi", max_new_tokens=2)
    assert replayed == [1, 3]


def test_a_nan_in_a_replay_gets_the_same_verdict(replayed):
    model = tiny(dtype="float16")
    edit_weight(model, "model.layers.2.input_layernorm.weight", 3, 9_000.0)
    token = model.generate("hi", max_new_tokens=1).token_ids[0]
    edit_weight(model, "model.embed_tokens.weight", (token, 3), 65_000.0)
    run = llmlab.trace(model, "hi", **OPTIONS)
    assert (run.onset.step, run.onset.site, run.onset.cause) == (1, "blocks.2.ln1", "overflow")
    assert 2 in replayed
    assert_same(run, op_by_op(model, "hi", **OPTIONS), model.sites)


def test_a_weight_set_between_two_tokens_takes_effect():
    model = tiny()
    stream = model.stream("hi", stop_at_eos=False)
    next(stream), next(stream)
    edit_weight(model, DOWN, (0, 0), torch.nan)
    with pytest.raises(llmlab.NonFiniteError):
        next(stream)


@pytest.mark.parametrize("layout", ["llama", *MIXED_LAYOUTS])
def test_all_the_blocks_of_a_step_are_one_native_call(layout, monkeypatch):
    model, calls, start = tiny(layout), [], machine.start
    stream = model.stream("hi", stop_at_eos=False)
    next(stream)
    monkeypatch.setattr(machine, "start", lambda *args: calls.append(1) or start(*args))
    next(stream)
    units = engine_of(model).program.units
    outside = [site for name in ("embed", "head") for site in units[name].sites.values()]
    assert len(calls) == 1 + sum(site.op in KERNEL_OPS for site in outside)


def test_a_tape_does_not_keep_the_run_that_it_was_recorded_in():
    model = tiny()
    run = llmlab.trace(model, "hi", max_new_tokens=3, stop_at_eos=False)
    step = weakref.ref(trace_record(run).steps[0])
    del run
    assert step() is None


def test_a_tape_does_not_keep_the_recurrent_state_of_a_run(monkeypatch):
    model, states, pair = tiny("qwen3_5"), [], RecurrentState.pair

    def noting(*args):
        states.extend(map(weakref.ref, both := pair(*args)))
        return both

    monkeypatch.setattr(RecurrentState, "pair", noting)
    llmlab.trace(model, "hi", **OPTIONS)
    assert states
    assert all(state() is None for state in states)


@pytest.mark.parametrize("how", ["op by op", "replayed again"])
@pytest.mark.parametrize("layout", ["qwen3_5_moe", "nemotron_h", "lfm2_moe"])
def test_a_step_that_is_run_again_advances_the_state_once(layout, how, replayed, monkeypatch):
    model = tiny(layout, dtype="float16")
    expected, refused, summarised = llmlab.trace(model, "hi", **OPTIONS), [], Recorder.summarised
    once = len(replayed)

    def refusing(recorder, summary):
        refused.append(not refused or not refused[-1])
        if how == "op by op":
            return False
        if refused[-1]:
            recorder.steps.pop()
            raise RunAgain
        return summarised(recorder, summary)

    monkeypatch.setattr(Recorder, "summarised", refusing)
    assert_same(llmlab.trace(model, "hi", **OPTIONS), expected, model.sites)
    assert len(replayed) == once * (2 if how == "op by op" else 3)


@pytest.mark.parametrize(
    ("layout", "hooked"),
    [("qwen3_5_moe", 2), ("nemotron_h", 1), ("gemma4", 1), ("deepseek_v3", 1)],
)
def test_a_block_can_leave_the_tape_and_come_back(layout, hooked, replayed):
    """Its state, its cache and the riders pass between replays and ops that Python runs."""
    model = tiny(layout, dtype="bfloat16")
    expected = llmlab.trace(model, ["hi", "hello"], **OPTIONS)
    handles = []

    def toggle(logits, site):
        if handles:
            handles.pop().__exit__()
        else:
            handles.append(model.hook(f"blocks.{hooked}.resid_pre", lambda x, site: None))
            handles[0].__enter__()

    replayed.clear()
    with model.hook("logits", toggle):
        run = llmlab.trace(model, ["hi", "hello"], **OPTIONS)
    assert (replayed.count(0), replayed.count(hooked)) == (4, 2)
    assert_same(run, expected, model.sites)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["granitemoe", "gpt_oss", "qwen3_5_moe"])
def test_experts_that_move_to_disk_between_two_replays_change_no_bit(layout, dtype, replayed):
    model, moves = tiny(layout, dtype=dtype), iter(["cpu", "disk", "disk", "cpu", "cpu"])
    expected = llmlab.trace(model, "hi", **OPTIONS)
    replayed.clear()

    def move(logits, site):
        model.place({"*.experts": next(moves)})

    with model.hook("logits", move):
        run = llmlab.trace(model, "hi", **OPTIONS)
    assert replayed.count(1) >= 2
    for site in model.sites:
        assert torch.equal(run[site], expected[site]), site
