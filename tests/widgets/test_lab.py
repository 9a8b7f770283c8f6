"""Runs, changes and closing, with no browser."""

import gc
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

import llmlab
from llmlab import LlmlabError
from llmlab.inspect.tracing.trace import trace_record
from llmlab.models.forward import state
from llmlab.models.model import engine_of
from llmlab.widgets.live import notebook
from tests.support import load, plant, tiny
from tests.widgets.page import act, fetch, paused_at, send, verdict_of


def test_it_runs_at_once_and_again_after_a_change_from_code(overflowing, make):
    lab = make("Lab", overflowing, "hello")
    expected = llmlab.trace(overflowing, "hello", max_new_tokens=16)
    assert lab.trace.onset == expected.onset
    assert lab._verdict._shown["sentence"] == str(expected.onset)

    overflowing.use_kernels("sdpa")
    assert lab.trace.onset is None
    assert lab.trace.text == overflowing.generate("hello", max_new_tokens=16).text
    assert verdict_of(lab)["label"] == "Checked"
    assert "Tightest headroom" in verdict_of(lab)["notes"][-1]
    assert lab._map._shown["map"]["onset"] is None


def test_separate_views_of_a_model_stay_in_step_and_other_models_apart(overflowing, model, make):
    grid, verdict = make("KernelGrid", overflowing), make("Verdict", overflowing)
    other = make("Lab", model)
    before = other.trace
    assert verdict._shown["mood"] == "bad"
    act(grid, "choose", row="attention", first=2, last=2, name="sdpa")
    assert verdict_of(verdict)["mood"] == "good"
    assert other.trace is before


def test_the_split_and_the_grid_alone_never_run_the_model(model, make):
    passes = []
    with model.hook("logits", lambda x, site: passes.append(site)):
        make("DeviceSplit", model)
        act(make("KernelGrid", model), "choose", row="dtype", first=0, last=5, name="float16")
    assert passes == []


def test_a_change_in_mid_generation_lands_at_the_next_token_and_is_marked(model, make):
    lab = make("Lab", model, "hello")
    with paused_at(model, 3) as reached:
        send(lab._run, "ask", typed={"max_new_tokens": "8"}, now=True)
        assert reached()
        send(lab._kernels, "choose", row="attention", first=0, last=5, name="sdpa")
    assert list(lab.trace.changes) == [4]
    assert len(lab.trace.token_ids) == 8
    (mark,) = lab._map._shown["map"]["changes"]
    assert mark == {"token": 5 + 3, "words": "attention in 0-3 → sdpa"}
    pieces = lab._run._shown["pieces"]
    assert [piece["change"] for piece in pieces] == ["", mark["words"]]
    assert "".join(piece["text"] for piece in pieces) == lab.trace.text


def test_stop_keeps_the_tokens_so_far_and_claims_no_more(model, make):
    lab = make("Lab", model, "hello")
    with paused_at(model, 2) as reached:
        send(lab._run, "ask", typed={"max_new_tokens": "50"}, now=True)
        assert reached()
        send(lab._run, "stop")
    assert lab.trace.token_ids == model.generate("hello", max_new_tokens=3).token_ids
    assert lab._run._shown["status"] == "Stopped after 3 tokens"
    assert verdict_of(lab)["label"] == "Checked so far"
    report = fetch(lab._export, "file", kind="report")[1].decode()
    assert "after 3 of 50 tokens" in report
    assert "All finite" not in report + repr(lab.trace) + lab._still()
    exec(fetch(lab._export, "code")[1], variables := {})
    assert variables["run"].token_ids == lab.trace.token_ids
    assert not any(engine_of(model).cache_bytes().values())


def test_a_run_of_earlier_settings_never_passes_for_the_verdict(overflowing, make):
    overflowing.use_kernels("sdpa")
    lab = make("Lab", overflowing)
    with paused_at(overflowing, 2) as reached:
        send(lab._run, "ask", typed={}, now=True)
        assert reached()
        send(lab._kernels, "choose", row="attention", first=0, last=5, name="eager")
        send(lab._run, "stop")
    assert lab.trace is None
    assert lab._verdict._shown["label"] == "No verdict"
    assert "Press Run" in act(lab._export, "file", kind="report")["notice"]
    act(lab._run, "ask", typed={}, now=True)
    assert lab._export._shown["notice"] == ""


@pytest.mark.parametrize("step", [0, 2])
def test_stop_cuts_a_pass_between_two_blocks(model, make, step):
    lab, seen = make("Lab", model, "hello"), []
    act(lab._verdict, "check", on=False)
    model.hook("blocks.*.resid_post", lambda x, site: seen.append(site)).__enter__()
    with paused_at(model, step, "blocks.1.ln1") as reached:
        send(lab._run, "ask", typed={}, now=True)
        assert reached()
        send(lab._run, "stop")
    assert lab.wait()
    assert (len(seen), seen[-1]) == (4 * step + 2, "blocks.1.resid_post")
    assert lab._run._shown["status"] == ("Stopped after 2 tokens" if step else "Stopped")
    assert lab.trace is None if step == 0 else len(lab.trace.stats.step.unique()) == 2
    assert act(lab._run, "ask", typed={}, now=True)["status"] == "16 tokens"


def test_running_out_of_memory_in_mid_run_keeps_the_text_and_the_trace(model, make, monkeypatch):
    monkeypatch.setattr(state, "_FIRST_CAPACITY", 1)  # so that it grows at token 11
    model.place({"0-3": (device := llmlab.SimulatedDevice("roomy", "1GiB"))})
    expected = llmlab.trace(model, "hello", max_new_tokens=6)
    model.place({"0-3": llmlab.SimulatedDevice("t4", device.peak + 30_000)})
    lab = make("Lab", model, "hello")
    shown = act(lab._run, "ask", typed={"max_new_tokens": "100"}, now=True)
    n = len(lab.trace.token_ids)
    assert 6 <= n < 100
    assert lab.trace.token_ids[:6] == expected.token_ids
    assert (shown["status"], shown["pieces"][0]["text"]) == (
        f"Failed after {n} tokens",
        lab.trace.text,
    )
    assert "t4 (simulated)" in shown["error"]
    assert lab._map._shown["map"]["n_tokens"] == 5 + n - 1
    assert (verdict_of(lab)["mood"], verdict_of(lab)["label"]) == ("doubt", "Cut short")
    assert f"max_new_tokens={n})" in fetch(lab._export, "code")[1].decode()


def test_a_change_in_mid_run_that_fails_leaves_the_text_faded_and_no_verdict(model, make):
    lab = make("Lab", model, "hello")
    with model.hook("blocks.3.ln1", lambda x, site: None if x.dtype == torch.float32 else 1 / 0):
        with paused_at(model, 2) as reached:
            send(lab._run, "ask", typed={}, now=True)
            assert reached()
            send(lab._kernels, "choose", row="dtype", first=4, last=4, name="bfloat16")
        assert lab.trace is None
        assert (lab._run._shown["status"], lab._run._shown["stale"]) == (
            "Failed after 3 tokens",
            True,
        )
        assert verdict_of(lab)["label"] == "No verdict"


def test_the_saved_picture_stays_until_the_next_is_drawn(monkeypatch):
    outputs = []

    def display(bundle, **options):
        outputs.append(bundle["text/html"])
        return SimpleNamespace(update=display)

    monkeypatch.setattr(notebook, "display", display)
    still = notebook.Still("name", "tiny", None, lambda message: None)
    still.update("<img one>", 1)
    still.expire(1)
    assert "earlier run" not in outputs[-1]
    still.expire(2)
    assert "earlier run" in outputs[-1]
    assert "<img one>" in outputs[-1]
    still.update("<img one>", 2)
    assert "earlier run" not in outputs[-1]
    assert "tiny, as it was on" in outputs[-1]


def test_rapid_changes_collapse_to_the_last(model, make):
    lab, before = make("Lab", model), model.settings
    with paused_at(model, 15) as reached:
        send(lab._run, "ask", typed={}, now=True)
        assert reached()
        for n in range(1, 6):
            send(lab._split, "move", devices=["cpu"] * n + ["disk"] * (6 - n))
    assert list(lab.trace.settings.placement.values()) == ["cpu"] * 5 + ["disk"]
    assert list(lab._bench.history) == [before]


def test_a_sampled_run_keeps_its_seed_over_a_change_but_not_over_run(model, make):
    lab = make("Lab", model)
    act(lab._run, "ask", typed={"temperature": "1.5", "top_k": "50"}, now=True)
    first = lab.trace
    model.place({"2-": "disk"})
    assert lab.trace is not first
    assert (lab.trace.seed, lab.trace.token_ids) == (first.seed, first.token_ids)
    act(lab._run, "ask", typed={}, now=True)
    assert lab.trace.seed != first.seed


@pytest.mark.parametrize(
    ("name", "text", "label"),
    [
        ("temperature", "-1", "Temperature"),
        ("temperature", "nan", "Temperature"),
        ("top_p", "2", "Top-p"),
        ("max_new_tokens", "1.5", "New tokens"),
        ("top_k", "seed", "Top-k"),
    ],
)
def test_a_bad_number_is_refused_and_the_typed_prompt_is_kept(model, make, name, text, label):
    panel = make("RunPanel", model)
    before = panel._shown["fields"]
    shown = act(panel, "ask", typed={"prompt": "new", name: text}, now=True)
    assert shown["notice"].startswith(f"{label} must be")
    assert text in shown["notice"]
    assert shown["fields"] == before | {"prompt": "new"}


def test_a_run_that_cannot_be_made_says_why_and_shows_no_old_picture(model, make):
    lab = make("Lab", model)
    error = act(lab._run, "ask", typed={"max_new_tokens": "999999"}, now=True)["error"]
    assert "context" in error
    assert "Use New tokens = " in error
    assert (lab.trace, lab._map._shown["map"]) == (None, None)
    assert lab._verdict._shown["label"] == "No verdict"
    assert act(lab._run, "ask", typed={"max_new_tokens": "2"}, now=False)["error"] == ""
    assert len(lab.trace.token_ids) == 2


@pytest.mark.parametrize("error", [ValueError("boom"), SystemExit("boom")])
def test_a_kernel_that_raises_is_reported_in_words(model, make, error):
    @llmlab.kernels.register("add", "mine")
    def add(a, b):
        raise error

    lab = make("Lab", model)
    act(lab._kernels, "choose", row="add", first=3, last=3, name="mine")
    assert "boom" in lab._run._shown["error"]
    assert lab._verdict._shown["label"] == "No verdict"
    assert [view._shown["notice"] for view in lab._views] == [""] * 6
    act(lab._verdict, "undo")
    assert verdict_of(lab)["label"] == "Checked"


def test_an_edited_weight_runs_the_prompt_again(model, make):
    lab = make("Lab", model)
    name = "model.layers.2.mlp.down_proj.weight"
    model.weights[name] = model.weights[name] * torch.nan
    assert lab.trace.onset.cause == "weights"
    assert lab._verdict._shown["label"] == "Bad weight"


def test_it_follows_hooks_and_kernels_within_a_cell_and_a_new_lab_runs_afresh(model, make):
    lab, factor = make("Lab", model), [1.0]
    with model.hook("blocks.0.ln1", plant((0, 0, 0), torch.nan)):
        assert lab.trace.onset.cause == "hook"
        assert b"A hook was attached" in fetch(lab._export, "code")[1]
    assert lab.trace.onset is None
    llmlab.kernels.register("add", "mine")(lambda a, b: a + b)
    model.use_kernels("mine")
    before = lab.trace
    llmlab.kernels.register("add", "mine")(lambda a, b: (a + b) * factor[0])
    assert lab.trace is not before
    factor[0] = torch.nan
    assert make("Lab", model).trace.onset.backend == "mine"


def test_a_model_without_a_tokenizer_takes_ids(make):
    path = (whole := tiny()).path
    for file in path.glob("token*"):
        file.unlink()
    lab = make("Lab", load(path), "[5, 6 7]")
    assert lab.trace.prompt == [[5, 6, 7]]
    assert lab._run._shown["pieces"][0]["text"].split() == list(map(str, lab.trace.token_ids))
    assert "token ids" in act(lab._run, "ask", typed={"prompt": "words"}, now=True)["error"]
    del whole


def test_runs_wait_for_a_running_cell_so_that_its_hooks_see_only_its_own_passes(model, make):
    lab = make("Lab", model)
    lab._bench._cell(True)
    with model.hook("blocks.0.ln1", plant((0, 0, 0), torch.nan)):
        model.cast("bfloat16")
        lab._bench.worker.submit("probe", (done := threading.Event()).set, delay=0.2)
        assert done.wait(60)
        assert lab._run._shown["status"] == "Waiting for the running cell"
    lab._bench._cell(False)
    assert lab.trace.onset is None


def test_closing_in_mid_run_releases_the_thread_the_traces_and_the_model():
    model = tiny()
    lab = llmlab.Lab(model)
    assert lab.wait()
    act(lab._verdict, "pin")
    act(lab._map, "open", depth=2)
    held = [weakref.ref(x) for x in (trace_record(lab.trace), lab._bench.baseline.steps[0], model)]
    with paused_at(model, 1) as reached:
        send(lab._run, "ask", typed={"max_new_tokens": "60"}, now=True)
        assert reached()
    lab.close()
    assert not [t for t in threading.enumerate() if t.name == "llmlab-widgets" and t.is_alive()]
    assert engine_of(model).listeners == []
    assert not any(engine_of(model).cache_bytes().values())
    del model, reached
    gc.collect()
    assert [ref() for ref in held] == [None] * 3
    lab.close()
    with pytest.raises(LlmlabError, match="closed"):
        _ = lab.trace


def test_a_lab_whose_output_was_cleared_lets_the_model_go():
    model = tiny(kernels="eager")
    lab, engine = llmlab.Lab(model), weakref.ref(engine_of(model))
    for view in lab._views:
        view._receive({"visible": False})
    lab._map._receive({"visible": True})  # in answer to the roll call
    del model
    assert lab.wait()
    gc.collect()
    assert lab.trace is not None
    lab._map._receive({"visible": False})
    assert lab.wait()
    gc.collect()
    assert lab.wait()
    assert engine() is None
    with pytest.raises(LlmlabError, match="closed"):
        _ = lab.trace


def test_closing_one_view_leaves_the_others_working(model, make):
    lab, split = make("Lab", model), make("DeviceSplit", model)
    trace = weakref.ref(trace_record(lab.trace))
    lab.close()
    model.place("disk")
    assert split.wait()
    assert {split._shown["devices"][i]["name"] for i in split._shown["placement"]} == {"disk"}
    gc.collect()
    assert trace() is None
    assert make("Lab", model).trace.settings == model.settings


@pytest.mark.parametrize("name", llmlab.widgets.__all__)
def test_a_view_of_something_else_is_refused(name):
    with pytest.raises(LlmlabError, match=f"{name} takes a model"):
        getattr(llmlab.widgets, name)(torch.nn.Linear(2, 2))


def test_a_prompt_must_be_one_string(model):
    with pytest.raises(LlmlabError, match="one string"):
        llmlab.Lab(model, ["a", "b"])
    assert engine_of(model).listeners == []
