import gc
import math
import weakref

import nbformat
import numpy as np
import pytest
from playwright.sync_api import expect

import llmlab
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.widgets.comparison_map import ComparisonMap
from tests.inspect.comparisons import recorded, spoil
from tests.support import plant, random_ids, tiny
from tests.widgets.page import act, settle, wire_size


@pytest.fixture
def show():
    made = []

    def show(result):
        made.append(ComparisonMap(result))
        settle(made[-1])
        return made[-1]

    yield show
    for view in made:
        view.close()


def test_a_long_run_keeps_its_one_bad_value(model, show):
    with spoil(model, "logits", 298, math.inf):
        view = show(recorded(llmlab.compare(model, random_ids(1, 301)), "logits"))
    assert view._map["stride"] == 2
    assert np.frombuffer(view._map["tokens"], "<u4")[-2] == 298
    state = act(view, "open", depth=5, token=298)
    assert state["values"]["largest"][0][:3] == [0, 3, "inf"]
    assert wire_size(state) + wire_size(view._map) < 1e5
    assert act(view, "open", depth=1, token=0)["cell"]["readings"] == []
    assert "The token must be" in act(view, "open", depth=5, token=301)["notice"]


def test_a_cell_names_experts_and_does_not_chart_their_numbers(show):
    model = tiny("qwen3_5_moe", kernels="eager")
    routing = llmlab.trace(model, "hello").routing.query("block == 1 and token == 2")
    experts = routing.expert.tolist()
    other = min(set(range(8)) - set(experts))
    with model.hook("blocks.1.moe.chosen", plant((0, 2, 0), other)):
        view = show(llmlab.compare(model, "hello"))
    state = act(view, "open", depth=2, token=2)
    assert state["cell"]["site"] == "blocks.1.moe.chosen"
    chosen = [sorted(map(int, side)) for side in state["values"]["chosen"]]
    assert chosen == [sorted([other, *experts[1:]]), sorted(experts)]
    values = act(view, "open", depth=2, token=2, site="blocks.1.moe.out")["values"]
    assert (values["row"], values["numbers"]) == ("expert", [other, *experts[1:]])
    words = {r["site"]: r["words"] for r in act(view, "open", depth=1, token=2)["cell"]["readings"]}
    assert words["blocks.0.moe.chosen"] == "same"
    assert words["blocks.0.delta.state"] == "once a pass"
    state = act(view, "open", depth=1, token=4, site="blocks.0.delta.state")
    assert state["values"]["heads"] == 4


def test_a_view_that_no_page_shows_lets_its_comparison_go(model, show):
    result = llmlab.compare(model, "ab")
    view, reference = show(result), weakref.ref(comparison_record(result))
    del result
    assert act(view, "open", depth=1, token=0)["values"]["size"] > 0
    view._receive({"visible": False})
    settle(view)
    gc.collect()
    assert reference() is None
    view._receive({"visible": True})
    assert "Run the cell again" in act(view, "open", depth=1, token=1)["values"]["error"]


SETUP = """
import llmlab
from llmlab.inspect.comparing.comparison import comparison_record
model = llmlab.tiny("llama", placement="cpu", kernels="eager")
def hook(x, site):
    x[1, 1, 3, 5] += 0.5
with model.hook("blocks.2.attn.v", hook):
    result = llmlab.compare(model, ["hi", "<b>port"])
result
"""


@pytest.mark.full
def test_clicks_and_keys_show_the_values_and_a_saved_notebook_has_the_picture(nb, server):
    page, keys = nb.page, nb.page.keyboard
    nb.cell(SETUP)
    expect(page.locator(".ll-callout")).to_have_text("Wrong at blocks.2.attn.v")
    expect(page.get_by_alt_text("Errors by depth and token")).to_be_hidden()
    title, worst = page.locator(".ll-block .ll-title"), page.locator(".ll-largest tr").nth(1)
    chosen = page.locator('.ll-site[aria-pressed="true"]')

    page.mouse.click(*nb.spot(".ll-ring", 0.5))
    expect(title).to_have_text('block 2, token 3 "p"')
    expect(chosen).to_contain_text("attn.v")
    expect(worst.locator("td").last).to_have_text("+0.5")
    values = "comparison_record(result).values('blocks.2.attn.v', 1, 3)"
    got, right = nb.value(f"[float(x[1, 5]) for x in {values}]")
    assert worst.locator("td").all_inner_texts()[:4] == ["1", "5", f"{got:.7g}", f"{right:.7g}"]
    page.get_by_label("Head", exact=True).press("ArrowDown")
    expect(worst.locator("td").first).to_have_text("0")
    page.locator(".ll-site", has_text="mlp.post").click()
    expect(page.locator(".ll-details .ll-site-name")).to_have_text("blocks.2.mlp.post")
    nb.button("Next token").click()
    expect(title).to_have_text('block 2, token 4 "o"')
    expect(chosen).to_contain_text("mlp.post")

    page.locator(".ll-matrix").focus()
    for key in ("ArrowDown", "ArrowDown", "ArrowLeft", "d", "d", "Enter"):  # "d d" deletes a cell
        keys.press(key)
    expect(title).to_have_text('block 3, token 3 "p"')
    page.get_by_label("Row", exact=True).press("ArrowUp")
    expect(title).to_have_text('block 3, token 3 "(pad)"')
    expect(page.locator(".ll-ring")).to_have_count(0)
    nb.button("Close").click()
    expect(title).to_have_count(0)

    nb.save()
    saved = nbformat.read(server.folder / nb.name, as_version=4)
    saved.metadata.kernelspec = {"name": "absent", "display_name": "Absent"}
    nbformat.write(saved, server.folder / "reopened.ipynb")
    with server.notebook("reopened.ipynb", kernel=False) as reopened:
        expect(reopened.page.get_by_alt_text("Errors by depth and token")).to_be_visible()
        expect(reopened.page.locator(".jp-RenderedHTML")).to_contain_text("Wrong at blocks.2")
