"""Values that change after they are made: activations, weights and the KV cache."""

import pytest
import torch

import llmlab
from llmlab.inspect.comparing.beside import Beside
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.kernels import eager
from llmlab.kernels.numba import machine
from llmlab.models.forward.state import KVCache
from tests.inspect.faults import reusing, scribbling, spoiling
from tests.support import tiny, use


@pytest.mark.parametrize(
    ("layout", "op", "site", "victim"),
    [("llama", "linear", "attn.v", "attn.k"), ("llama_mha", "rope", "attn.rot_k", "attn.rot_q")],
)
def test_a_kernel_that_returns_one_buffer_twice(layout, op, site, victim):
    model = tiny(layout)
    use(model, op, reusing(op), 1)
    result = llmlab.compare(model, "hello", max_new_tokens=2)
    first = result.first
    assert (first.site, first.op, first.backend) == (f"blocks.1.{site}", op, "bad")
    assert (first.cause, first.step, result.passed) == ("kernel", 0, False)
    assert f"wrote over blocks.1.{victim}" in str(first)
    wrong = result.table[result.table.wrong]
    assert set(wrong.op) == {op}  # the ops that read the spoiled value are not blamed
    assert Beside.of(comparison_record(result), first.site, 0, first.token).gaps.max() > 0.1

    (cell,) = llmlab.survey(model, dtypes="float32", kernels="bad").cells
    assert (cell.status, cell.op) == ("wrong", op)


def test_a_reused_buffer_that_nobody_reads_again_is_no_fault(model):
    use(model, "activation", reusing("activation"), "*")
    assert llmlab.compare(model, "hello", max_new_tokens=3).passed


def test_a_hook_that_writes_to_a_value_kept_from_another_site(model):
    with spoiling(model, "blocks.1.resid_pre", "blocks.1.attn_out", lambda x: x.mul_(1.5)):
        first = llmlab.compare(model, "hello").first
    assert (first.site, first.cause, first.count) == ("blocks.1.attn_out", "hook", 5)
    assert first.own == pytest.approx(0.5)
    assert "wrote over blocks.1.resid_pre" in str(first)


@pytest.mark.parametrize("backend", ["eager", "numba"])
def test_a_hook_that_puts_nan_into_such_a_value(backend):
    model = tiny(kernels=backend)
    with spoiling(
        model, "blocks.1.resid_pre", "blocks.1.attn_out", lambda x: x[0, 3, 7:8].fill_(torch.nan)
    ):
        run, first = llmlab.trace(model, "hello"), llmlab.compare(model, "hello").first
    (onset,) = run.onsets
    assert (onset.site, onset.cause, onset.token, onset.channel) == (
        "blocks.1.attn_out",
        "hook",
        3,
        7,
    )
    assert not onset.absorbed
    assert (first.site, first.cause, first.token) == ("blocks.1.attn_out", "hook", 3)


def test_a_kept_value_that_no_op_reads_again_may_be_written_to(model):
    with spoiling(model, "blocks.1.ln1", "blocks.1.attn_out", lambda x: x.fill_(torch.nan)):
        assert llmlab.trace(model, "hello").onsets == []
        assert llmlab.compare(model, "hello").passed


@pytest.mark.parametrize("ran_before", [False, True])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_kernel_that_writes_to_its_weight(model, when, ran_before):
    use(model, "linear", scribbling(when), 2)
    if ran_before:
        model("hello")
    first = llmlab.compare(model, "hello").first
    assert (first.site, first.backend, first.cause) == ("blocks.2.attn.q", "bad", "kernel")
    assert "writes to its weight model.layers.2.self_attn.q_proj.weight" in str(first)


def test_a_sound_kernel_is_not_blamed_for_what_an_earlier_one_wrote(model):
    use(model, "linear", scribbling("after"), 2)
    model("hello")
    use(model, "linear", lambda x, w, b: eager.linear(x, w, b), 2)
    first = llmlab.compare(model, "hello").first
    assert (first.site, first.cause) == ("blocks.2.attn.q", "weights")
    assert "not in memory as it is stored" in str(first)


@pytest.fixture
def spoil_cache(monkeypatch):
    """Passes the buffer of the cache whose window is 6 through a function, before each pass."""

    def spoil(change):
        make_room = KVCache._room

        def spoiled(cache, *args):
            room = make_room(cache, *args)
            if cache._shape.window and cache.length:
                in_place = room.buffer[:, :, :, room.start : room.end - 1]
                change(in_place if room.kept is None else room.kept)
            return room

        monkeypatch.setattr(KVCache, "_room", spoiled)

    return spoil


@pytest.mark.parametrize("backend", ["eager", "sdpa", "numba"])
def test_a_cache_that_gives_back_rounded_values(spoil_cache, backend):
    model = tiny("ministral", kernels=backend)  # its blocks from 1 on have a window
    spoil_cache(lambda kept: kept.copy_(kept.half()))
    reference = tiny("ministral", kernels="eager")
    result = llmlab.compare(model, "hello there", max_new_tokens=3, reference=reference)
    assert (result.first.block, result.first.cause, result.first.step) == (1, "cache", 1)
    assert "the KV cache gave back other keys" in str(result.first)
    assert Beside.of(comparison_record(result), result.first.site, 0, 11).gaps.max() > 0


def test_a_cache_that_gives_back_nan(spoil_cache):
    spoil_cache(lambda kept: kept[1, 0, 0, 0, :1].fill_(torch.nan))
    onset = llmlab.trace(tiny("ministral"), "hello there", max_new_tokens=3).onset
    assert (onset.site, onset.step, onset.cause) == ("blocks.1.attn.z", 1, "cache")


def test_a_built_in_kernel_that_is_wrong_only_once_has_no_known_cause(monkeypatch):
    model, run, outputs = tiny(kernels="numba"), machine.run, []

    def flaky(instruction, dtype):
        out = run(instruction, dtype)
        outputs.append(out.shape)
        return out.mul_(2) if out.shape[-1] == 136 and outputs.count(out.shape) == 1 else out

    monkeypatch.setattr(machine, "run", flaky)
    first = llmlab.compare(model, "hello").first
    assert (first.site, first.backend, first.cause) == ("blocks.0.mlp.pre", "numba", "unknown")
    assert "right in float32 when run again" in str(first)


def wrapped_attention(q, k, v, *, tap, **options):
    return eager.attention(q, k, v, tap=tap, **options)


@pytest.mark.parametrize("is_users", [False, True])
@pytest.mark.parametrize("inner", ["qk", "scores", "pattern"])
def test_a_hook_inside_attention_that_writes_to_the_values(inner, is_users):
    model, site = tiny(kernels="eager"), f"blocks.1.attn.{inner}"
    if is_users:
        use(model, "attention", wrapped_attention, 1)
    right = model("hello")
    with spoiling(model, "blocks.1.attn.v", site, lambda x: x.mul_(2)):
        assert not torch.equal(model("hello"), right)
        first = llmlab.compare(model, "hello").first
    assert (first.site, first.cause) == (site, "hook")
    assert "wrote over blocks.1.attn.v" in str(first)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_hook_inside_attention_does_not_hide_the_kernels_own_write(model, when):
    def attention(q, k, v, *, tap, **options):
        if when == "before":
            q.mul_(2)
        out = wrapped_attention(q, k, v, tap=tap, **options)
        if when == "after":
            q.mul_(2)
        return out

    use(model, "attention", attention, 1)
    with (
        model.hook("blocks.1.attn.pattern", lambda x, site: None),
        pytest.raises(llmlab.KernelError, match="changed one of its inputs in place"),
    ):
        model("hello")
