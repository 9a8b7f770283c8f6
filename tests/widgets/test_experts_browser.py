"""The experts' strip and the view of routing in a browser, with real keys and clicks."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

# Block 0 is dense, and blocks 1 to 3 send a token to 3 of 12 experts.
MIXTURE = 'import llmlab\nmodel = llmlab.tiny("deepseek_v3", placement="cpu", kernels="eager")\n'
EXPERTS = '[data-lane="experts"]'


def parts(nb):
    nb.answered()
    return nb.value("dict(model.placement.parts)")


def bars(nb):
    shown = nb.page.locator(".ll-bar").evaluate_all("(all) => all.map((bar) => ({...bar.dataset}))")
    return {bar["memory"]: list(map(int, bar["bytes"].split())) for bar in shown}


def planned(nb):
    table = "split._sizing.plan.usage.iloc[:, :3].T.to_dict('list')"
    return {name: [0, 0, 0] for name in bars(nb)} | nb.value(f"split.wait() and {table}")


def test_move_experts_by_mouse_and_keys_and_read_where_a_token_went(nb):
    page, keyboard = nb.page, nb.page.keyboard
    nb.cell(MIXTURE + "split = llmlab.widgets.DeviceSplit(model)\nsplit")
    expect(page.locator(f"{EXPERTS} .ll-device")).to_have_text(["with their blocks"])
    nb.drag(f"{EXPERTS} .ll-cells", 5 / 6, 3 / 6, release=False)
    expect(page.locator(f"{EXPERTS} .ll-device").last).to_have_text("disk")
    preview = bars(nb)
    assert parts(nb) == {}
    page.mouse.up()
    assert parts(nb) == {"2.experts": "disk", "3.experts": "disk"}
    assert preview == planned(nb)
    keyboard.press("ArrowRight")
    assert parts(nb) == {"3.experts": "disk"}
    keyboard.press("Home")
    assert list(parts(nb)) == ["1.experts", "2.experts", "3.experts"]

    # Experts that were given a device stay there when their block moves.
    nb.button("Add device").click()
    nb.type("Memory", "1 GiB", "Enter")
    page.mouse.click(*nb.spot(f"{EXPERTS} .ll-cells", 0.05))  # which has none
    keyboard.press("Shift+ArrowRight")
    expect(page.locator(".ll-targets").last).to_contain_text("Move the experts of 1 to 2 onto")
    nb.button("Experts onto cpu").press("Enter")
    nb.button("sim0").click()
    assert parts(nb) == {"1.experts": "cpu", "2.experts": "cpu", "3.experts": "disk"}
    assert nb.value("sorted(set(model.placement.values()))") == ["sim0"]
    nb.button("Experts onto their block").click()
    assert parts(nb) == {"3.experts": "disk"}

    # The page's preview and the planner agree, on every pair of a block's and its experts' device.
    devices = ["sim0", "cpu", "disk", "cpu->sim0", "disk->sim0"]
    for block in devices:
        for experts in devices:
            nb.value(f"bool(model.place({{'0-': {block!r}, '*.experts': {experts!r}}}))")
            for name, used in planned(nb).items():
                bar = page.locator(f'[data-memory="{name}"]')
                expect(bar).to_have_attribute("data-bytes", " ".join(map(str, used)))

    nb.cell(
        "split.close()\nmodel.place({'*': 'cpu', '*.experts': None})\n"
        "lab = llmlab.Lab(model, 'hello')\nlab"
    )
    expect(page.locator(".ll-status")).to_have_text("16 tokens")
    nb.button("Experts").click()
    page.locator(".ll-chip").nth(1).click()
    keyboard.press("ArrowRight")
    expect(page.locator(".ll-picker")).to_contain_text('Token 2 "l" went to')
    experts = nb.value("lab.trace.routing.query('token == 2').expert.tolist()")
    box, dots = page.locator(".ll-load .ll-matrix").bounding_box(), page.locator(".ll-routed").all()
    middles = [dot.bounding_box() for dot in dots]
    columns = [int(12 * (m["x"] + m["width"] / 2 - box["x"]) / box["width"]) for m in middles]
    assert columns == experts

    cell = nb.spot(".ll-load .ll-matrix", (experts[3] + 0.5) / 12)
    page.mouse.move(*cell)
    count = nb.value(f"len(lab.trace.routing.query('block == 2 and expert == {experts[3]}'))")
    tip = f"Expert {experts[3]} of block 2chosen by {count} of 20 tokens"
    expect(page.locator(".ll-tip")).to_contain_text(tip)
    page.mouse.click(*cell)
    expect(page.locator('.ll-site[aria-pressed="true"]')).to_contain_text("3 of 12 experts")
    page.locator(".ll-site", has_text="moe.out").click()
    expect(page.locator("text.ll-expert")).to_have_count(3 * 20)
    page.mouse.move(*nb.spot(".ll-details .ll-matrix", 0.1, 2.5 / 20))
    expect(page.locator(".ll-tip")).to_contain_text(re.compile(f"of expert {experts[3]}(?![0-9])"))

    nb.type("Token", "20", "Enter")
    expect(page.get_by_role("alert")).to_contain_text("Token must be")
    nb.type("Token", "19", "Enter")
    nb.answered()
    assert nb.value("lab._bench.token") == 19
    assert nb.download("PNG")[0] == "tiny-deepseek_v3-experts.png"


@pytest.mark.full
def test_drag_experts_to_disk_between_two_tokens(nb):
    page = nb.page
    nb.cell(
        MIXTURE + "import threading\ngate = threading.Semaphore(10**6)\n"
        'model.hook("logits", lambda x, site: gate.acquire() and None).__enter__()\n'
        "lab = llmlab.Lab(model, 'hello')\nlab"
    )
    status = page.locator(".ll-status")
    expect(page.locator(".ll-said .ll-label")).to_have_text("Checked")
    nb.cell("ids = lab.trace.token_ids\ngate = threading.Semaphore(1)")
    nb.button("Run").click()
    expect(status).to_have_text("Token 1 of 16")
    nb.drag(f"{EXPERTS} .ll-cells", 5 / 6, 2 / 6)
    nb.value("gate.release(10**6)")
    expect(page.locator(".ll-change")).to_have_text("all experts → disk")
    expect(status).to_have_text("16 tokens")
    expect(page.locator(".ll-legend")).to_contain_text("experts on disk")
    assert nb.value("lab.trace.token_ids == ids")
    assert 0 < nb.value("list(lab.trace.changes)")[0] < 16
    nb.button("Undo").click()
    assert parts(nb) == {}
