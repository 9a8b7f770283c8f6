"""The formats of weights and of the KV cache in the Lab, with no browser."""

import pytest
import torch

import llmlab
from tests.models.checkpoint.quantised.writing import quantised
from tests.support import load, tiny
from tests.widgets.page import act, fetch, paused_at, send, settle, verdict_of
from tests.widgets.test_kernel_grid import refusals


def cells(grid, name, field="text"):
    settle(grid)
    (row,) = (row for row in grid._shown["rows"] if row["name"] == name)
    return [grid._shown["kinds"][index][field] for index in row["cells"]]


def current(grid, row, first, last):
    offer = act(grid, "select", row=row, first=first, last=last)["offer"]
    return [choice["name"] for choice in offer["choices"] if choice["current"]]


def test_a_choice_is_what_the_call_would_set_and_memory_follows(model, make):
    grid, split, before = make("KernelGrid", model), make("DeviceSplit", model), model.settings
    needs = split._shown["needs"]
    assert (current(grid, "weights", 0, 5), grid._shown["warning"]) == (["checkpoint"], "")
    act(grid, "choose", row="weights", first=2, last=3, name="fp8")
    act(grid, "choose", row="KV cache", first=0, last=5, name="q8_0")
    assert model.settings == before.with_format("fp8", "1-2").with_cache("q8_0")
    assert cells(grid, "weights")[1:5] == ["not packed", "fp8", "fp8", "not packed"]
    assert cells(grid, "KV cache") == ["", *["q8_0"] * 4, ""]
    assert (current(grid, "weights", 2, 3), current(grid, "weights", 1, 3)) == (["fp8"], [])
    assert current(grid, "KV cache", 0, 5) == ["q8_0"]
    after = split._shown["needs"]
    assert after["weights"][1] == needs["weights"][1] > 3 * after["weights"][2]
    assert needs["cache"][1] > 3 * after["cache"][1] > 0
    act(grid, "choose", row="weights", first=0, last=5, name="checkpoint")
    act(grid, "choose", row="KV cache", first=0, last=5, name="as dtype")
    assert (model.settings, split._shown["needs"]) == (before, needs)


def test_matrices_that_a_format_does_not_fit_are_named(model, make):
    grid = make("KernelGrid", model)
    with pytest.warns(UserWarning, match="keep the checkpoint's format"):
        model.quantize("q4_0", "1-2")
    assert cells(grid, "weights")[1:4] == ["not packed", "mixed q4_0", "mixed q4_0"]
    detail = cells(grid, "weights", "detail")[2]
    assert "not packed: mlp.down_proj" in detail
    assert detail in act(grid, "select", row="weights", first=0, last=5)["offer"]["note"]
    assert grid._shown["warning"].endswith("format: mlp.down_proj (rows of 136) in 1-2.")
    model.quantize("fp8", "1-2", tensors="*.down_proj.*")
    assert "fp8: mlp.down_proj" in cells(grid, "weights", "detail")[2]
    assert grid._shown["warning"] == ""


def test_a_checkpoints_own_format_is_shown_and_one_that_fits_nothing_is_refused(tmp_path, make):
    quantised(tmp_path, "fp8 block", hidden_size=72, intermediate_size=144)
    with pytest.warns(UserWarning, match="quantised activations"):
        model = load(tmp_path)
    grid = make("KernelGrid", model)
    assert cells(grid, "weights") == ["not packed", "fp8", "fp8", "not packed"]
    assert cells(grid, "weights", "note")[1] == "checkpoint"
    offered, before = refusals(grid, "weights", 3, 3), model.settings
    assert [name for name, why in offered.items() if not why] == ["checkpoint", "fp8"]
    assert offered["q4_0"] == "needs rows of a multiple of 32 values, not of 72"
    assert "not of 72" in act(grid, "choose", row="weights", first=3, last=3, name="q4_0")["notice"]
    assert model.settings == before
    act(grid, "choose", row="weights", first=1, last=1, name="nvfp4")
    assert cells(grid, "weights")[1:3] == ["mixed fp8", "fp8"]
    act(grid, "choose", row="weights", first=1, last=1, name="checkpoint")
    name = "model.layers.1.mlp.up_proj.weight"
    model.weights[name] = 2 * model.weights[name]
    assert cells(grid, "weights")[1:3] == ["fp8", "mixed fp8"]


def test_only_units_with_a_kv_cache_have_a_cell_for_it(make):
    grid = make("KernelGrid", model := tiny("lfm2_moe"))
    attends = [bool(backend) for backend in model.kernels.attention]
    assert not all(attends[1:-1])
    act(grid, "choose", row="KV cache", first=0, last=len(attends) - 1, name="fp8")
    assert cells(grid, "KV cache") == ["fp8" * has for has in attends]
    assert [name == "fp8" for name in model.settings.caches.values()] == attends
    without = attends.index(False, 1)
    assert refusals(grid, "KV cache", without, without) == {}


def test_int8_says_where_it_has_nothing_to_round(model, make):
    grid = make("KernelGrid", model)
    assert "int8" not in refusals(grid, "add", 0, 5)
    act(grid, "choose", row="weights", first=1, last=1, name="q8_0")
    act(grid, "choose", row="linear", first=1, last=2, name="int8")
    assert cells(grid, "linear")[1:3] == ["int8", "int8"]
    assert cells(grid, "linear", "note")[1:3] == ["", "as numba"]


def test_a_formats_error_is_a_cost_and_the_change_can_be_undone(model, make):
    lab, before = make("Lab", model, "hi"), model.settings
    assert verdict_of(lab)["label"] == "Checked"
    act(lab._verdict, "pin")
    act(lab._kernels, "choose", row="weights", first=0, last=5, name="mxfp4")
    act(lab._kernels, "choose", row="KV cache", first=0, last=5, name="q4_0")
    shown = verdict_of(lab)
    assert (shown["label"], shown["mood"]) == ("No fault, high cost", "doubt")
    assert "weights in mxfp4 and KV cache in q4_0" in " ".join(shown["notes"])
    against = shown["against"]
    assert against["changes"] == "weights in all units → mxfp4; KV cache in 0-3 → q4_0"
    assert against["rows"][1]["verdict"] == "no fault, high cost"
    assert against["rows"][0]["memory"] != against["rows"][1]["memory"]
    assert shown["undo"] == "KV cache in 0-3 → as dtype"
    assert act(lab._verdict, "undo")["undo"] == "weights in all units → checkpoint"
    act(lab._verdict, "undo")
    assert model.settings == before


def test_a_change_between_two_tokens_keeps_the_run_and_is_checked(model, make):
    lab = make("Lab", model, "hi")
    act(lab._verdict, "check", on=False)
    with paused_at(model, 2) as reached:
        send(lab._run, "ask", typed={"max_new_tokens": "6"}, now=True)
        assert reached()
        send(lab._kernels, "choose", row="weights", first=1, last=2, name="q8_0")
        send(lab._kernels, "choose", row="KV cache", first=1, last=4, name="q8_0")
    settle(lab)
    steps = lab._bench.runner.current.steps
    assert (steps[2].settings.caches[0], steps[-1].settings) == (None, model.settings)
    act(lab._verdict, "check", on=True)
    assert verdict_of(lab)["label"] == "Checked"


def test_the_exported_code_has_the_formats(model, make):
    export = make("Export", model, "hi")
    model.quantize("fp8", "1-2")
    model.quantize("q4_0", tensors="*.up_proj.*")
    model.quantize(None, "2", tensors="*.q_proj.*")
    model.cast_cache("q8_0", "2-")
    code, scope = fetch(export, "code")[1].decode(), {}
    exec(code[: code.index("run = llmlab.trace")], scope)
    assert isinstance(scope["model"], llmlab.Model)
    assert scope["model"].settings == model.settings
    assert torch.equal(scope["model"]("hi"), model("hi"))


def test_no_all_clear_while_the_kl_leaves_out_what_a_format_flips(make):
    model = tiny("granitemoe")
    model.quantize("q5_0", tensors="*.self_attn.*")
    found = llmlab.compare(model, "Once upon a time")
    assert found.kl < min(0.05, found.free_kl)
    shown = verdict_of(make("Lab", model, "Once upon a time"))
    assert (shown["label"], shown["mood"]) == ("No fault, cost unknown", "doubt")
