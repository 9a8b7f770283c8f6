"""Saved traces and saved calls."""

import io
import math
import random
from pathlib import Path

import pytest
import torch
from pandas.testing import assert_frame_equal
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import llmlab
from llmlab.inspect import archive
from llmlab.kernels import eager
from tests.inspect.pictures import texts
from tests.support import UP, edit_weight, overflow_qk, plant, tiny, use

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def pixels(figure):
    figure.savefig(buffer := io.BytesIO(), format="raw", dpi=30)
    return buffer.getvalue()


def test_a_loaded_trace_is_the_same(half, path):
    half.place({"2-": llmlab.SimulatedDevice("t4", "1GiB"), "head": "disk"})

    def change_then_fail(x, site):
        half.cast("bfloat16", 3)
        return plant((1, 0, 3), math.inf)(x, site) if x.shape[1] == 1 else None

    with half.hook("blocks.1.mlp_out", change_then_fail):
        sampling = {"temperature": 1, "seed": 7}  # a few seeds end the text before the failing step
        run = llmlab.trace(half, ["héllo", "hi"], max_new_tokens=4, keep="*.0.*", **sampling)
    run.save(path)
    loaded = llmlab.load_trace(str(path))
    for name in ("onsets", "text", "token_ids", "seed", "settings", "changes", "versions"):
        assert getattr(loaded, name) == getattr(run, name)
    assert (repr(loaded), list(loaded.changes), loaded.onset.step) == (repr(run), [1], 1)
    assert (loaded.prompt, loaded.checkpoint["name"]) == (["héllo", "hi"], "tiny llama")
    assert loaded.versions["torch"] == torch.__version__
    for name in ("stats", "transfers", "costs"):
        assert_frame_equal(getattr(loaded, name), getattr(run, name))
    assert torch.equal(loaded["blocks.0.attn.scores"], run["blocks.0.attn.scores"])
    for kind in ("overview", "memory"):
        assert pixels(loaded.plot(kind)) == pixels(run.plot(kind))


def test_a_trace_that_a_kernel_cut_short(model, path):
    use(model, "add", lambda a, b: None, 1)
    with pytest.raises(llmlab.KernelError) as caught:
        llmlab.trace(model, torch.tensor([[1, 2]]))
    caught.value.trace.save(path)
    loaded = llmlab.load_trace(path)
    assert "Cut short" in repr(loaded)
    assert loaded.prompt == [[1, 2]]


def test_version_1_files_still_open():
    run = llmlab.load_trace(DATA / "trace-v1.safetensors")
    assert (run.onset.site, run.onset.cause, run.prompt) == (
        "blocks.2.attn.qk",
        "overflow",
        "hello",
    )
    assert (run.settings.dtypes[0], run.settings.placement[3]) == ("float16", "disk")
    assert run["blocks.1.resid_post"].shape == (1, 5, 96)
    assert run.stats.set_index("site").inf["blocks.2.attn.qk"] == run.onset.count
    assert "blocks.2.attn.qk" in texts(run.plot())
    assert (run.onset.expert, len(run.routing)) == (None, 0)
    assert "eager attention" in texts(run.plot("memory")) + texts(run.plot("kernels"))
    assert run.costs.resident_bytes.sum() > 0
    assert 'dtype="float16", kernels="eager"' in run.to_code()
    assert not llmlab.replay(DATA / "call-v1.safetensors", "eager").passed
    assert llmlab.replay(DATA / "call-v1.safetensors", "sdpa").passed


def test_a_loaded_trace_has_its_routing_states_and_experts(path):
    model = tiny("qwen3_5_moe", dtype="float16")
    model.place({"2-.experts": "disk"})

    def at_last_step(x, site):
        return plant((1, 2, 0, 3), math.inf)(x, site) if next(steps) == 3 else None

    steps = iter(range(4))
    with model.hook("blocks.3.moe.out", at_last_step):
        run = llmlab.trace(model, ["hi", "hello"], max_new_tokens=4, keep=["*.state", "*.chosen"])
    run.save(path)
    loaded = llmlab.load_trace(path)
    assert loaded.onsets == run.onsets
    assert loaded.onset.expert == int(run["blocks.3.moe.chosen", 3][1, 0, 2])
    for name in ("routing", "stats", "costs"):
        assert_frame_equal(getattr(loaded, name), getattr(run, name))
    state = "blocks.0.delta.state"
    assert torch.equal(loaded[state], run[state])
    torch.testing.assert_close(*(vars(t.by_token(state)) for t in (loaded, run)), equal_nan=True)
    assert loaded.to_code() == run.to_code()
    for kind in ("overview", "experts", "memory"):
        assert pixels(loaded.plot(kind)) == pixels(run.plot(kind))


def test_version_2_files_still_open():
    run = llmlab.load_trace(DATA / "trace-v2.safetensors")
    onset, routing = run.onset, run.routing.set_index(["token", "block"]).sort_index()
    assert (onset.site, onset.cause, onset.step) == ("blocks.1.moe.out", "hook", 1)
    assert onset.expert in routing.expert[onset.token, onset.block].values
    assert run.settings.placement["1.experts"] == "disk"
    assert run.by_token("blocks.0.mamba.state").absmax.isfinite().tolist() == [[False, True, True]]
    assert run["blocks.1.moe.weights"].flatten().tolist() == routing.weight[:, 1].tolist()
    assert f"expert {onset.expert}" in texts(run.plot("experts"))


def test_saving_is_atomic(model, path, monkeypatch):
    run = llmlab.trace(model, "a")
    run.save(path)
    before = path.read_bytes()

    def interrupted(tensors, file, header):
        file.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(archive, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    for bad in (path.parent, path.parent / "no" / "folder", None):
        with pytest.raises(llmlab.LlmlabError, match=r"Cannot write|not a path"):
            run.save(bad)


@pytest.mark.parametrize(
    ("name", "read"), [("trace", llmlab.load_trace), ("call", llmlab.replay)], ids=["trace", "call"]
)
def test_damage_is_never_read_as_data(path, name, read):
    whole, rng = (DATA / f"{name}-v1.safetensors").read_bytes(), random.Random(0)
    damaged = [
        b"",
        whole[:7],
        whole[:-1],
        whole + b"\n",
        whole.replace(b"\n", b"\r\n"),
        b"a,b\n1,2",
    ]
    for at in rng.sample(range(len(whole)), 100):
        damaged.append(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    for data in damaged:
        path.write_bytes(data)
        with pytest.raises(llmlab.LlmlabError, match=r"damaged|not a saved"):
            read(path)


def test_foreign_and_newer_files(model, path):
    source = DATA / "trace-v1.safetensors"
    with safe_open(source, "pt") as file:
        save_file(load_file(source), path, file.metadata() | {"version": "3"})
    for file, words in [
        (path, "newer llmlab"),
        (model.path / "model.safetensors", r"not a saved trace\. Open it with llmlab\.load,"),
        (DATA / "call-v1.safetensors", r"llmlab\.replay"),
        (model.path, "is a folder"),
        (model.path / "none", "does not exist"),
    ]:
        with pytest.raises(llmlab.LlmlabError, match=words):
            llmlab.load_trace(file)


def test_an_onsets_call_replays_on_any_backend(half, path):
    overflow_qk(half.weights)
    run = llmlab.trace(half, ["hello", "hi"], keep="blocks.2.attn.rot_q")
    run.onset.save(path)
    tensors = load_file(path)
    assert {"q", "k", "v", "padding", "expected"} <= tensors.keys()
    assert torch.equal(tensors["q"], run["blocks.2.attn.rot_q"])
    bad, good = llmlab.replay(path), llmlab.replay(path, "sdpa")
    assert (bad.passed, good.passed, good.recorded) == (False, True, str(run.onset))
    assert "is not finite in qk" in repr(bad)
    assert good.error < good.limit
    torch.testing.assert_close(good.output[0], good.expected[0].half(), atol=0.01, rtol=0.01)

    llmlab.kernels.register("attention", "plain")(lambda q, k, v: q)
    with pytest.raises(llmlab.UnsupportedError, match="lacks the option padding"):
        llmlab.replay(path, "plain")


@pytest.mark.parametrize("op", ["linear", "layer_norm", "rope", "softmax", "activation", "copy"])
def test_every_op_saves_and_replays(path, op):
    model = tiny("gptj", kernels="eager")
    model.cast("bfloat16", 1)

    def spoilt(*args, **options):
        return llmlab.kernels.get(op)(*args, **options).fill_(math.nan)

    use(model, op, spoilt, 1)
    llmlab.trace(model, "abc").onset.save(path)
    assert [llmlab.replay(path, b).passed for b in ("bad", "eager", "auto")] == [False, True, True]
    assert llmlab.replay(path, device=llmlab.SimulatedDevice("t4", "1GiB")).passed


def test_a_nan_weight_clears_the_kernel(model, path):
    edit_weight(model, UP, (3, 4), math.nan)
    llmlab.trace(model, "abc").onset.save(path)
    assert "not at fault" in repr(llmlab.replay(path))


def test_what_no_kernel_made_cannot_be_saved(model, path):
    with model.hook("blocks.1.ln1", plant((0, 0, 0), math.nan)):
        found = [llmlab.trace(model, "a").onset, llmlab.compare(model, "a").first]
    for each in (*found, llmlab.load_trace(DATA / "trace-v1.safetensors").onset):
        with pytest.raises(llmlab.LlmlabError, match="no call to save"):
            each.save(path)


def test_the_verdict_keeps_its_call_after_many_absorbed_onsets(model, path):
    def attention(q, k, v, tap):
        def spoiling(stage, value):
            if stage == "qk":
                value[..., 0] = -math.inf if k.shape[2] > q.shape[2] else 0
                value[..., 1] *= math.nan if k.shape[2] == 6 else 1
            return tap(stage, value)

        spoiling.softmax = tap.softmax
        return eager.attention(q, k, v, tap=spoiling)

    use(model, "attention", attention, "0-")
    run = llmlab.trace(model, "abc", max_new_tokens=5, stop_at_eos=False)
    assert run.onsets.index(run.onset) == 8
    assert sum(onset._case is not None for onset in run.onsets) == 5
    run.onset.save(path)
    assert not llmlab.replay(path, "bad").passed
