"""The device split and the kernel grid in a browser, with real keys and clicks."""

import json

import pytest
from playwright.sync_api import expect

from tests.models.planning.test_planner import LLAMA_70B
from tests.widgets.deep import deep_model

pytestmark = [pytest.mark.slow, pytest.mark.full]
expect.set_options(timeout=120_000)


def test_add_resize_and_remove_a_device_and_change_single_blocks(nb, tmp_path):
    page = nb.page
    deep_model(tmp_path)  # so that a handle is wider than a unit
    nb.cell(
        f'import llmlab\nmodel = llmlab.load({str(tmp_path)!r}, kernels="eager", placement="cpu")\n'
        'llmlab.kernels.register("rope", "mine")(llmlab.kernels.get("rope"))\n'
        'model.place({"40": "disk"})\n'
        "display(llmlab.widgets.DeviceSplit(model), llmlab.widgets.KernelGrid(model))"
    )
    nb.type("Tokens", "8", "Enter")
    nb.button("Add device").click()
    page.keyboard.press("Tab")
    page.keyboard.type("200\n")
    expect(page.get_by_role("alert")).to_contain_text("Memory needs a unit")
    page.keyboard.type(" MiB\n")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(nb.button("Add device")).to_be_focused()

    page.mouse.click(*nb.spot(".ll-cells", 41.5 / 128))
    expect(page.locator(".ll-targets")).to_contain_text("Move block 40 onto")
    nb.button("sim0").click()
    nb.type("Memory of sim0 (simulated)", "1 GiB", "Enter")
    nb.answered()
    assert nb.value("[u for u, d in model.placement.items() if d != 'cpu']") == [40]
    assert nb.value("[d.memory for d in model.placement._simulated]") == [2**30]
    nb.button("Remove sim0").click()
    expect(page.locator(".ll-memory", has_text="sim0")).to_have_count(0)
    assert nb.value("sorted(set(model.placement.values()))") == ["cpu"]

    page.mouse.click(*nb.spot('[data-row="rope"]', 13.5 / 128))
    nb.button("mine").click()
    expect(page.locator(".ll-backends")).to_contain_text("mine (rope in 12)")
    nb.cell('llmlab.kernels.register("rope", "mine", devices="mps")(lambda x, cos, sin: x);')
    expect(page.locator(".ll-problem")).to_contain_text("Cannot run rope in 12")
    nb.button("Use auto there").click()
    expect(page.locator(".ll-problem")).to_have_count(0)
    assert nb.value("model.settings.kernels['rope'][12]") == "auto"


def test_a_plan_keeps_a_split_made_by_hand_and_is_copied(nb, tmp_path):
    page = nb.page
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    nb.cell(
        'import llmlab\nmemory = {"cuda:0": "80GiB", "cpu": "256GiB"}\n'
        f"split = llmlab.widgets.DeviceSplit(llmlab.plan({str(tmp_path)!r}, memory=memory))\nsplit"
    )
    page.mouse.click(*nb.spot(".ll-cells", 8.5 / 82))
    nb.button("cpu").click()
    nb.type("Batch", "8", "Tab")
    expect(page.locator(".ll-problem")).to_contain_text("Working memory is the cause")
    nb.type("Tokens", "64", "Enter")
    expect(page.locator(".ll-problem")).to_have_count(0)
    assert nb.value("[split.plan.placement[b] for b in (6, 7, 8)]") == ["cuda:0", "cpu", "cuda:0"]

    for name, words in {
        "Copy as code": '"7": "cpu"',
        "Copy llama.cpp flags": "-c 512 -np 8",
    }.items():
        nb.button(name).click()
        expect(page.locator(".ll-code")).to_contain_text(words)
        assert words in page.evaluate("navigator.clipboard.readText()")
    nb.button("Auto").click()
    expect(page.locator(".ll-code")).to_have_count(0)
