"""The device split's edits, with no browser."""

import json
import re

import pytest

import llmlab
from llmlab import SimulatedDevice
from llmlab.placement.placement import simulated_of
from tests.models.planning.test_planner import LLAMA_70B
from tests.widgets.page import act, fetch

CARDS = {"cuda:0": "80GiB", "cuda:1": "80GiB", "cuda:2": "40GiB", "cpu": "256GiB"}


@pytest.fixture
def big(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    return tmp_path


def edit(split, field, text):
    return act(split, "edit", field=field, text=text)


def budgets(split):
    return {memory["name"]: memory["budget"] for memory in split._shown["memories"]}


def test_the_planners_split_follows_edits_there_and_back(big, make):
    plan = llmlab.plan(big, memory=CARDS, balance=True)
    split = make("DeviceSplit", plan)
    edit(split, "batch", "12")
    assert split.plan == llmlab.plan(big, memory=CARDS, balance=True, batch=12) != plan
    edit(split, "batch", "1")
    assert split.plan == plan
    act(split, "move", devices=["cpu"] * 82)
    act(split, "auto")
    assert split.plan == plan
    edit(split, "fill", "ordered")
    assert split.plan == llmlab.plan(big, memory=CARDS) != plan


def test_a_split_made_by_hand_is_kept_and_says_when_it_does_not_fit(big, make):
    split = make("DeviceSplit", llmlab.plan(big, memory=CARDS, context=256))
    devices = ["cpu"] * 36 + ["cuda:0"] * 46
    assert act(split, "move", devices=devices)["by_hand"]
    shown = edit(split, "context", "4096")
    assert "cuda:0 would need" in shown["problem"]
    assert "does not fit" in act(split, "copy", kind="code")["notice"]
    with pytest.warns(UserWarning, match="does not fit"):
        assert list(split.plan.placement.values()) == devices
    most = int(re.search(r"at most ([\d,]+) tokens", shown["problem"])[1].replace(",", ""))
    assert edit(split, "context", str(most + 1))["problem"]
    assert not edit(split, "context", str(most))["problem"]
    assert list(split.plan.placement.values()) == devices


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_plan_is_taken_away_as_code_that_makes_it_again(model, make, by_hand):
    plan = llmlab.plan(model.path, memory={"cpu": "1GiB"}, dtype="float16", balance=True)
    split = make("DeviceSplit", plan)
    for field, text in {"context": "24", "batch": "3", "attention": "fused"}.items():
        edit(split, field, text)
    act(split, "add", name="t4", size="1.7 MB", lacks="bfloat16")
    if by_hand:
        act(split, "move", devices=["cpu", "disk->t4", "t4", "disk", "cpu", "cpu"])
    exec(fetch(split, "copy", kind="code")[1], variables := {})
    assert variables["plan"] == split.plan
    assert variables["plan"].usage.equals(split.plan.usage)
    assert variables["model"].placement == split.plan.placement
    assert "t4" in split.plan.placement.values()


def test_a_plan_is_taken_away_as_llama_cpp_flags(big, make):
    split = make("DeviceSplit", llmlab.plan(big, memory=CARDS, context=512, batch=4))
    act(split, "move", devices=["cpu"] * 51 + ["cuda:0"] * 10 + ["cuda:1"] * 21)
    assert fetch(split, "copy", kind="llama.cpp")[1] == b"-ngl 31 -ts 10,21 -c 2048 -np 4"
    act(split, "move", devices=["cuda:0"] * 11 + ["cpu"] * 71)
    assert fetch(split, "copy", kind="llama.cpp")[1].startswith(b"-ngl 10 -ts 10 -c 2048 -np 4  #")


@pytest.mark.parametrize("live", [False, True])
def test_auto_passes_over_a_device_that_cannot_run_the_model(half, make, live):
    plan = llmlab.plan(half.path, memory={"cpu": "1GiB"}, dtype="float16")
    split = make("DeviceSplit", half if live else plan)
    act(split, "add", name="old", size="1 GiB", lacks="float16")
    act(split, "add", name="new", size="1 GiB")
    shown = act(split, "auto")
    assert shown["notice"] == ""
    assert "old (simulated) lacks float16" in shown["outcome"]
    placed = half if live else llmlab.load(half.path, placement=split.plan)
    assert set(placed.placement.values()) == {"new"}
    assert "lacks float16" in act(split, "move", devices=["old"] * 6)["notice"]


def test_auto_says_why_a_device_stays_empty(model, make):
    split = make("DeviceSplit", model)
    act(split, "add", name="small", size="1 MiB")
    assert "No block fits on small" in (outcome := act(split, "auto")["outcome"])
    assert "working memory" in outcome.lower()


@pytest.mark.parametrize("live", [False, True])
def test_a_simulated_device_is_resized_and_removed(model, make, live):
    plan = llmlab.plan(model.path, memory={"cpu": "1GiB"})
    split = make("DeviceSplit", model if live else plan)
    edit(split, "context", "8")
    act(split, "add", name="t4", size="2 MiB", lacks="bfloat16")
    act(split, "move", devices=["t4"] * 3 + ["disk->t4", "cpu", "cpu"])
    assert edit(split, "@t4", "200 MiB")["notice"] == ""
    (device,) = simulated_of((model if live else split.plan).placement)
    assert (device.memory, device.lacks) == (budgets(split)["t4"], ("bfloat16",))
    assert (device.memory, device.used > 0) == (200 * 2**20, live)
    shown = edit(split, "@t4", "10 KiB")
    assert "The weights alone are too large" in shown["notice" if live else "problem"]
    assert budgets(split)["t4"] == (200 * 2**20 if live else 10240)
    assert act(split, "remove", name="t4")["notice"] == ""
    placement = (model if live else split.plan).placement
    assert list(placement.values()) == ["cpu"] * 3 + ["disk", "cpu", "cpu"]
    assert (list(budgets(split))[-2:], "t4" in budgets(split)) == (["cpu", "disk"], False)
    assert device.used == 0


def test_a_refusal_names_working_memory_and_what_would_fit(make):
    model = llmlab.tiny("llama_mha", placement="cpu", kernels="eager")
    options = {"memory": {"cpu": "1GiB"}, "context": 200, "attention": "sdpa"}
    model.place({0: SimulatedDevice("t4", llmlab.plan(model.path, **options).usage.total.iloc[0])})
    split = make("DeviceSplit", model)
    edit(split, "context", "200")
    notice = act(split, "move", devices=["t4"] * 6)["notice"]
    assert "Working memory is the cause" in notice
    assert re.search(r"It would fit with at most \d+ tokens, or with fused attention", notice)
    model.use_kernels("sdpa")
    assert act(split, "move", devices=["t4"] * 6)["notice"] == ""


@pytest.mark.parametrize(
    ("action", "arguments", "words"),
    [
        ("add", {"name": "a", "size": "200"}, "Memory needs a unit, as in 200 MiB"),
        ("add", {"name": "a", "size": "81559"}, "Memory needs a unit"),
        ("add", {"name": "a", "size": ""}, "Memory: '' is not a size"),
        ("add", {"name": "", "size": "1 GiB"}, "Name: "),
        ("add", {"name": "disk", "size": "1 GiB"}, "Name: "),
        ("add", {"name": "a", "size": "1 GiB", "lacks": "fp7"}, "Lacks: "),
        ("add", {"name": "cuda:0", "size": "1 GiB", "lacks": "rope"}, "Lacks is for a simulated"),
        ("edit", {"field": "@cpu", "text": "1.5"}, "Memory of cpu needs a unit"),
        ("edit", {"field": "context", "text": "many"}, "Tokens must be a whole number"),
        ("edit", {"field": "batch", "text": "0"}, "Batch must be a whole number"),
    ],
)
def test_an_error_starts_with_its_fields_label_and_changes_nothing(
    big, make, action, arguments, words
):
    split = make("DeviceSplit", plan := llmlab.plan(big, memory={"cpu": "256GiB"}))
    assert act(split, action, **arguments)["notice"].startswith(words)
    assert split.plan.usage.equals(plan.usage)
    assert edit(split, "batch", "2")["notice"] == ""
