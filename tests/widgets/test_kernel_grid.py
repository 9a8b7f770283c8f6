"""The kernel grid's choices, with no browser."""

from itertools import combinations

import numpy as np
import pytest
from matplotlib.colors import to_rgba

import llmlab
from llmlab import colours
from llmlab.dtypes import DTYPES
from llmlab.kernels import registry
from tests.widgets.page import act


def refusals(grid, row, first, last):
    offer = act(grid, "select", row=row, first=first, last=last)["offer"]
    return {choice["name"]: choice["refusal"] for choice in offer["choices"]}


def cells(grid, name):
    (row,) = (row for row in grid._shown["rows"] if row["name"] == name)
    return [(kind["text"], kind["how"]) for i in row["cells"] for kind in [grid._shown["kinds"][i]]]


def test_a_copy_kernel_is_checked_and_shown_before_there_is_a_transfer(model, make):
    copy = llmlab.kernels.get("copy")
    llmlab.kernels.register("copy", "mine")(copy)
    llmlab.kernels.register("copy", "half", dtypes="float16")(copy)
    grid, before = make("KernelGrid", model), model.settings
    offered = refusals(grid, "copy", 0, 5)
    assert (offered["half"], offered["mine"]) == ("runs only in float16", "")
    for name in ("cupy", "half"):
        assert offered[name]
        assert act(grid, "choose", row="copy", first=0, last=5, name=name)["notice"]
    assert model.settings == before
    act(grid, "choose", row="copy", first=2, last=3, name="mine")
    assert cells(grid, "copy")[1:4] == [("no transfer", "idle")] + [("mine", "waiting")] * 2
    assert "a transfer would use mine" in model.kernels.notes[1]
    model.place({"2-": "disk"})
    assert grid.wait()
    assert cells(grid, "copy")[2:4] == [("mine", "waiting"), ("mine", "chosen")]


@pytest.fixture
def broken(half):
    """Two ops have a kernel in use that no longer takes the model's dtype."""
    for dtypes in (None, "float32"):
        for op in ("add", "rope"):
            llmlab.kernels.register(op, "mine", dtypes=dtypes)(llmlab.kernels.get(op))
        if dtypes is None:
            half.use_kernels("mine", blocks="1-2")
    return half


def test_each_choice_that_mends_a_replaced_kernel_is_on_offer(broken, make):
    grid = make("KernelGrid", broken)
    assert grid._shown["problem"] == (
        "Cannot run rope in 1-2 and add in 1-2: mine runs only in float32."
    )
    assert cells(grid, "add")[1:3] == [("eager", "chosen"), ("mine", "broken")]
    offered = refusals(grid, "add", 2, 2)
    assert (offered["eager"], offered["auto"], offered["mine"]) == ("", "", "runs only in float32")
    assert "rope in 1-2 and add in 2 to auto" in grid._shown["offer"]["note"]
    offered = refusals(grid, "dtype", 2, 2)
    assert [name for name in DTYPES if not offered[name]] == ["float32"]
    assert act(grid, "choose", row="dtype", first=2, last=2, name="float32")["problem"] == ""
    assert [broken.settings.kernels["add"][block] for block in (1, 2)] == ["mine", "auto"]
    assert broken("hi").isfinite().all()


def test_one_action_gives_all_that_cannot_run_to_auto(broken, make):
    assert act(make("KernelGrid", broken), "mend")["problem"] == ""
    assert list(broken.settings.kernels["rope"].values())[1:5] == ["eager", "auto", "auto", "eager"]


def test_the_call_that_the_error_suggests_mends_every_place(broken):
    with pytest.raises(llmlab.UnsupportedError, match="such as with") as error:
        broken("hi")
    exec(f"model.{str(error.value).split('such as with ')[1].rstrip('.')}", {"model": broken})
    assert broken("hi").isfinite().all()


@pytest.mark.parametrize("paper", [1.0, 0.07], ids=["light", "dark"])
def test_users_kernels_look_unlike_each_other_and_every_backend_and_dtype(paper):
    users = ["a", "b", "c", "d"]
    fills = colours.tints([*DTYPES, *registry.OURS, *users])
    seen = {
        name: 255 * (np.array(rgb) * alpha + paper * (1 - alpha))
        for name, (*rgb, alpha) in zip(fills, map(to_rgba, fills.values()), strict=True)
    }
    assert len(set(fills.values())) == len(fills)
    for a, b in combinations(seen, 2):
        if b in users:
            assert np.linalg.norm(seen[a] - seen[b]) > 60, (a, b)
