"""The views in JupyterLab and Notebook 7, by real keys and clicks. Each test has its own kernel."""

import re
import shutil

import nbformat
import pytest
from playwright.sync_api import expect

from llmlab import load_trace
from tests.support import PYTHIA, SMOLLM
from tests.widgets.deep import deep_model

pytestmark = pytest.mark.slow

TINY = 'import llmlab\nmodel = llmlab.tiny("llama", placement="cpu", kernels="eager")\n'
WRONG_ROPE = """
@llmlab.kernels.register("rope", "mine")
def rope(x, cos, sin):
    return llmlab.kernels.get("rope")(x, cos, sin, interleaved=True)
"""
# No run gets past its first pass until `go` is set. The views' other work goes on meanwhile.
ENDLESS = """
import threading
go = threading.Event()
def hold(x, site):
    while not go.wait(0.05):
        model._engine.listeners[0]().__self__.worker.breathe()
model.hook("logits", hold).__enter__()
"""
TAB_STOPS = """(lab) => [...lab.querySelectorAll("*")].filter((e) => e.tabIndex >= 0)"""
FINITE = re.compile("Finite, not yet checked|Checked")  # for a test that need not wait
HOSTILE = '<script>window.hacked=1</script><img src=x onerror="window.hacked=1"> $x_$ 漢字😀'


def placement(nb):
    nb.answered()
    return nb.value("list(model.placement.values())")


def label(nb):
    return nb.page.locator(".ll-said .ll-label")


def test_find_pythias_nan_swap_the_kernel_and_export(nb, tmp_path):
    page = nb.page
    nb.cell(
        f'import llmlab\nmodel = llmlab.load("{PYTHIA}", dtype="float16", kernels="eager", '
        'placement="cpu")\nlab = llmlab.Lab(model)\nlab'
    )
    expect(page.locator(".ll-sentence")).to_contain_text("+inf at blocks.5.attn.qk")
    expect(page.locator(".ll-callout")).to_have_text("+inf at blocks.5.attn.qk")
    callout, cells = (
        page.locator(f".ll-{name}").first.bounding_box() for name in ("callout", "depth")
    )
    assert callout["y"] + callout["height"] <= cells["y"]
    page.mouse.move(*nb.spot(".ll-ring", 0.5))
    expect(page.locator(".ll-tip")).to_contain_text('block 5 on cputoken 9 ":"')
    page.mouse.click(*nb.spot(".ll-ring", 0.5))
    expect(page.locator('.ll-site[aria-pressed="true"]')).to_contain_text("attn.qk")
    expect(page.locator('.ll-head[aria-pressed="true"]')).to_have_text("6")

    name, path = nb.download("PNG")
    assert (name, path.read_bytes()[:4]) == ("pythia-160m-overview.png", b"\x89PNG")
    name, path = nb.download("Trace")
    assert path.stat().st_size > 1e6  # so it came in parts
    assert load_trace(shutil.copy(path, tmp_path / name)).onset.head == 6

    page.locator(".ll-name", has_text="attention").click()
    nb.button("sdpa").click()
    expect(label(nb)).to_have_text(FINITE)
    expect(page.locator(".ll-ring")).to_have_count(0)
    expect(page.locator(".ll-new")).to_contain_text("banana")
    expect(page.locator(".ll-recomputed")).to_contain_text("recomputed")
    assert nb.value("sorted(set(model.kernels.attention))") == ["", "sdpa"]
    nb.button("Copy as code").click()
    expect(page.locator(".ll-export")).to_contain_text("Copied")
    assert 'use_kernels("sdpa", op="attention")' in page.evaluate("navigator.clipboard.readText()")

    nb.button("Undo").click()
    expect(label(nb)).to_have_text("Overflow")
    expect(page.locator(".ll-export .ll-code")).to_have_count(0)
    nb.button("Repair").click()
    expect(page.locator(".ll-fix")).to_contain_text("(10 tokens) and 16 new tokens")
    expect(page.locator(".ll-fix")).to_contain_text("a longer run may overflow")
    nb.button("Apply").click()
    expect(label(nb)).to_have_text(FINITE)
    expect(page.locator(".ll-status")).to_have_text("16 tokens")

    nb.type("Temperature", "0,7")
    nb.button("Run").click()
    expect(page.get_by_role("alert")).to_contain_text("Temperature must be a number")
    expect(page.get_by_label("Temperature")).to_have_value("0")


def test_drag_the_split_and_keep_in_step_with_code(nb):
    page = nb.page
    nb.cell(TINY + "llmlab.widgets.DeviceSplit(model)")
    expect(page.locator(".ll-model")).to_have_text("tiny llama")
    nb.drag(".ll-cells", 0.999, 0.5, release=False)
    expect(page.locator(".ll-device")).to_have_text(["cpu", "disk"])
    expect(page.locator('[data-memory="disk"]')).not_to_have_attribute("data-bytes", "0 0 0")
    assert placement(nb) == ["cpu"] * 6
    page.mouse.up()
    assert placement(nb) == ["cpu"] * 3 + ["disk"] * 3
    page.keyboard.press("ArrowRight")
    assert placement(nb) == ["cpu"] * 4 + ["disk"] * 2

    nb.type("Tokens", "8", "Enter")
    nb.button("Add device").click()
    size = nb.value("sum(t.nbytes for t in model.weights.values()) * 3 // 4")
    nb.type("Memory", f"{size} B")
    nb.button("Add").click()
    nb.drag(".ll-cells", 0.1, 0.25)
    nb.button("sim0").click()
    before = placement(nb)
    assert before == ["sim0"] * 2 + ["cpu"] * 2 + ["disk"] * 2
    nb.drag(".ll-cells", 1 / 3, 1, release=False)
    expect(page.locator(".ll-too-much")).to_contain_text("over")
    page.mouse.up()
    expect(page.get_by_role("alert")).to_contain_text("Not moved: sim0 (simulated)")
    expect(page.locator(".ll-device")).to_have_text(["sim0 (simulated)", "cpu", "disk"])
    assert placement(nb) == before

    # The page's preview and the planner agree, on every kind of device.
    for spec in ({"0-1": "disk->sim0", "head": "sim0"}, {"embed": "disk", "2-": "cpu->sim0"}):
        nb.cell(f"model.place({spec})\nbench = model._engine.listeners[0]().__self__")
        used = nb.value(
            "bench.worker.wait() and bench.sizing.plan.usage.iloc[:, :3].T.to_dict('list')"
        )
        for name, parts in used.items():
            bar = page.locator(f'[data-memory="{name}"]')
            expect(bar).to_have_attribute("data-bytes", " ".join(map(str, parts)))

    nb.cell("llmlab.widgets.KernelGrid(model)")
    page.locator(".ll-grid").focus()
    for key in (*["ArrowDown"] * 4, "Home", "ArrowRight", "Shift+ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".ll-choices")).to_contain_text("linear in 0-1")
    nb.cell(
        'linear = llmlab.kernels.get("linear")\n'
        'llmlab.kernels.register("linear", "<b>mine")(linear)\n'
        'llmlab.kernels.register("linear", "gpu", devices="cuda")(linear);'
    )
    expect(nb.button("gpu")).to_be_disabled()
    expect(page.locator(".ll-offer")).to_contain_text("gpu: runs only on cuda")
    nb.button("<b>mine").press("Enter")
    nb.answered()
    assert nb.value("list(model.kernels.linear[:4])") == ["", "<b>mine", "<b>mine", "eager"]


def test_change_and_stop_in_mid_generation_then_save_and_close(nb, server):
    page = nb.page
    nb.cell(
        TINY + "import threading\ngate = threading.Semaphore(10**6)\n"
        'model.hook("logits", lambda x, site: gate.acquire() and None).__enter__()\n'
        "lab = llmlab.Lab(model, 'hello')\nlab"
    )
    status = page.locator(".ll-status")
    expect(status).to_have_text("16 tokens")

    def advance_until(locator):
        """Lets a pass go by at a time, and so is not a race with the model."""
        for _ in range(40):
            nb.value("gate.release()")
            page.wait_for_timeout(300)
            if locator.count():
                return
        pytest.fail(f"{locator} did not appear")

    expect(label(nb)).to_have_text("Checked")
    page.get_by_label("Check each run").click()  # whose passes would use up the gate
    nb.answered()
    nb.type("New tokens", "100", "Enter")
    expect(status).to_have_text("100 tokens")
    expect(label(nb)).to_have_text("Finite, not checked")
    nb.cell("gate = threading.Semaphore(1)")
    nb.button("Run").click()
    advance_until(status.filter(has_text="of 100"))
    nb.drag(".ll-cells", 0.999, 0.5)
    advance_until(page.locator(".ll-change"))
    expect(page.locator(".ll-change")).to_have_text("2-3,head → disk")
    expect(page.locator(".ll-changed")).to_have_count(1)
    nb.button("Stop").click()
    expect(status).to_have_text("Stopping…")  # while the pass is held at the gate
    advance_until(status.filter(has_text="Stopped"))
    first, changes, length = nb.value(
        "[lab.trace.settings.placement[3], list(lab.trace.changes), len(lab.trace.token_ids)]"
    )
    assert first == "cpu"
    assert 0 < changes[0] < length < 100

    nb.cell("gate.release(10**6)")
    nb.type("New tokens", "4")
    nb.type("Prompt", HOSTILE, "Enter")
    expect(status).to_have_text("4 tokens")
    expect(page.locator(".ll-text")).to_contain_text(HOSTILE)
    report = server.browser.new_page()
    report.set_content(nb.download("Report")[1].read_text("utf-8"))
    expect(report.locator("pre").first).to_contain_text(HOSTILE)
    assert (report.evaluate("window.hacked"), page.evaluate("window.hacked")) == (None, None)
    report.close()

    still = page.locator('[class^="llmlab-still"]')
    expect(still).to_contain_text(HOSTILE)
    expect(still).to_be_hidden()
    nb.button("Run").focus()
    nb.save()
    nb.cell("lab.close()")
    expect(page.locator(".ll")).to_have_count(0)
    assert "llmlab-widgets" not in nb.value("[t.name for t in threading.enumerate()]")

    saved = nbformat.read(server.folder / nb.name, 4)
    saved.metadata.kernelspec.name = "absent"
    nbformat.write(saved, server.folder / "saved.ipynb")
    with server.notebook("saved.ipynb", kernel=False) as opened:
        expect(opened.page.locator('[class^="llmlab-still"] img')).to_be_visible()


def test_type_in_every_field_and_tab_through_the_whole_lab(nb):
    page, keyboard = nb.page, nb.page.keyboard
    nb.cell(TINY + "lab = llmlab.Lab(model, 'hello')\nlab")
    expect(label(nb)).to_have_text("Checked")
    nb.type("New tokens", "3", "Tab")
    for text in ("0.5", "40", "0.9", "7", "dd a b"):  # the last are the notebook's shortcuts
        keyboard.press("ControlOrMeta+a")
        keyboard.type(text)
        keyboard.press("Tab")
    expect(page.locator(".ll-status")).to_have_text("3 tokens, seed 7")
    nb.answered()
    assert nb.value("lab.trace.to_code().splitlines()[-3:-1]") == [
        'prompt = "dd a b"',
        "run = llmlab.trace(model, prompt, max_new_tokens=3, temperature=0.5, top_k=40, top_p=0.9, "
        "seed=7)",
    ]
    for key in ("d", "d", "a", "Enter"):  # on the Run button
        keyboard.press(key)
    nb.answered()
    expect(nb.button("Run")).to_be_focused()
    assert nb.value("lab._bench.runner._asked")
    expect(page.locator(".jp-CodeCell")).to_have_count(2)

    nb.type("Seed", "x", "Enter")
    expect(page.get_by_role("alert")).to_contain_text("Seed must be a whole number")
    nb.type("Seed", "8", "Enter")
    expect(page.get_by_role("alert")).to_have_count(0)

    expect(label(nb)).to_have_text("Checked")
    nb.button("Add device").click()
    page.mouse.click(*nb.spot(".ll-depth .ll-matrix", 0.5))
    expect(page.locator(".ll-head").first).to_be_visible()
    page.get_by_label("New tokens").click()
    stops = page.locator(".ll-lab").evaluate_handle(TAB_STOPS)
    kinds = stops.evaluate("(all) => [...new Set(all.map((e) => e.localName))].sort()")
    assert kinds == ["button", "div", "input", "select", "textarea"]
    n, place = stops.evaluate("(all) => all.length"), "(all) => all.indexOf(document.activeElement)"
    for key, expected in [*(("Tab", i) for i in [*range(1, n), -1]), ("Shift+Tab", n - 1)]:
        keyboard.press(key)
        assert stops.evaluate(place) == expected


def test_a_wrong_kernel_its_error_map_and_a_baseline_in_800_pixels(nb):
    page = nb.page
    page.set_viewport_size({"width": 800, "height": 1400})
    nb.cell(TINY + WRONG_ROPE + "lab = llmlab.Lab(model, 'hello')\nlab")
    expect(label(nb)).to_have_text("Checked")
    nb.button("Pin").click()
    page.mouse.click(*nb.spot('[data-row="rope"]', 3.5 / 6))
    nb.button("mine").click()
    expect(page.locator(".ll-callout")).to_have_text("Wrong at blocks.2.attn.rot_q")
    expect(page.locator(".ll-ending")).to_have_text(["checked", "wrong at blocks.2.attn.rot_q"])
    for width in (550, 800):  # the first is what is left beside the file browser
        page.set_viewport_size({"width": width, "height": 1400})
        verdict = page.locator(".ll-verdict")
        assert verdict.evaluate("(e) => e.scrollWidth <= e.clientWidth")
        for text in page.locator(".ll-continuation, .ll-said .ll-words").all():
            assert text.bounding_box()["width"] > verdict.bounding_box()["width"] / 2

    page.mouse.click(*nb.spot(".ll-ring", 0.5))
    expect(page.locator('.ll-site[aria-pressed="true"]')).to_contain_text("attn.rot_q")
    nb.button("Unpin").click()
    nb.button("Error").click()
    expect(page.locator(".ll-about")).to_contain_text("against float32")
    expect(page.locator(".ll-checked")).to_have_text("")
    assert nb.download("PNG")[0] == "tiny-llama-error.png"


def test_a_save_a_reload_a_restart_and_a_shutdown_leave_nothing_untrue(nb, server):
    page, still = nb.page, nb.page.locator('[class^="llmlab-still"]')
    nb.cell(
        TINY + "import time\n"
        'with model.hook("logits", lambda x, site: time.sleep(0.3)):  # so that it shows progress\n'
        "    llmlab.trace(model, 'hello', max_new_tokens=6)"
    )
    nb.cell("lab = llmlab.Lab(model)\nlab")
    expect(still).to_contain_text("Checked")
    nb.cell(ENDLESS)  # so that no new picture can be drawn
    expect(still).to_contain_text("earlier run")
    nb.button("Run").focus()
    nb.save()
    _, traced, shown, _ = nbformat.read(server.folder / nb.name, 4).cells
    assert [output.data for output in traced.outputs] == [{"text/plain": ""}]
    assert "<img" in shown.outputs[-1].data["text/html"]
    nb.open()
    expect(page.locator(".ll-lab")).to_be_visible()
    assert page.get_by_text("Error displaying widget").count() == 0
    nb.cell("go.set()")
    nb.drag(".ll-cells", 0.999, 0.5)
    assert placement(nb) == ["cpu"] * 3 + ["disk"] * 3
    expect(page.locator(".ll-unsaved")).to_contain_text("Run the cell again")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.restart()")
    expect(page.locator(".ll-verdict")).to_contain_text("lost its kernel")

    nb.cell(TINY + ENDLESS + "llmlab.widgets.RunPanel(model)")
    panel = page.locator(".ll-run").last
    expect(panel.get_by_role("button", name="Stop")).to_be_enabled()
    page.get_by_role("menuitem", name="Kernel", exact=True).click()
    page.locator('[data-command="kernelmenu:shutdown"]').click()
    expect(panel.get_by_role("alert")).to_contain_text("lost its kernel")
    expect(panel.locator(".ll-status")).to_have_text("Ended with the kernel")
    expect(panel.locator("button", has_text="Stop")).to_have_attribute("aria-disabled", "true")


@pytest.mark.full
def test_split_smollm2_choose_a_wrong_kernel_and_read_which_op_is_wrong(nb):
    page = nb.page
    nb.cell(
        f'import llmlab\nmodel = llmlab.load("{SMOLLM}", dtype="float16", placement="cpu")\n'
        f"{WRONG_ROPE}lab = llmlab.Lab(model)\nlab"
    )
    nb.type("New tokens", "8", "Enter")
    expect(page.locator(".ll-status")).to_have_text("8 tokens")
    nb.button("Add device").click()
    nb.type("Memory", "200 MiB", "Enter")
    expect(nb.button("sim0")).to_be_visible()
    nb.button("Auto").click()
    expect(page.locator(".ll-device")).to_have_text(["sim0 (simulated)", "cpu"])
    assert placement(nb)[13] == "sim0"
    expect(label(nb)).to_have_text("Checked")

    page.mouse.click(*nb.spot('[data-row="rope"]', 13.5 / 32))
    nb.button("mine").click()
    expect(label(nb)).to_have_text("Kernel fault")
    expect(page.locator(".ll-sentence")).to_have_text(
        re.compile(r"Wrong at blocks\.12\.attn\.rot_q, .* mine on sim0 .* rope kernel is at fault")
    )
    page.mouse.move(*nb.spot(".ll-ring", 0.5))
    expect(page.locator(".ll-tip")).to_contain_text('block 12 on sim0 (simulated)token 1 " is"')
    nb.button("Repair").click()
    expect(page.locator(".ll-fix .ll-code")).to_have_text(
        'model.use_kernels("eager", op="rope", blocks="12")'
    )
    nb.button("Apply").click()
    expect(label(nb)).to_have_text("Checked")


@pytest.mark.full
def test_126_blocks_and_2000_tokens_fit_700_pixels_in_both_themes(nb, tmp_path):
    page = nb.page
    deep_model(tmp_path)
    nb.cell(
        f'import llmlab\nmodel = llmlab.load({str(tmp_path)!r}, kernels="sdpa", placement="cpu")\n'
        "lab = llmlab.Lab(model, 'word ' * 400)\nlab.layout.width = '700px'\nlab"
    )
    page.get_by_label("Check each run").click()
    expect(label(nb)).to_have_text("Finite, not checked")
    page.locator(".ll-depth .ll-matrix").focus()
    for key in ("ArrowDown", "Shift+ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".ll-block .ll-title")).to_have_text("Block 9")
    expect(page.locator(".ll-head").first).to_be_visible()
    inks = []
    for theme in ("Dark", "Light"):
        nb.theme(theme)
        inks.append(page.locator(".ll").first.evaluate("(e) => getComputedStyle(e).color"))
        widths = page.locator(".ll").evaluate_all("(all) => all.map((e) => e.scrollWidth)")
        assert max(widths) <= 700
        page.wait_for_timeout(500)  # for any redraw that the theme sets off
        assert page.locator(".ll-depth canvas").bounding_box()["width"] > 600
    assert inks[0] != inks[1]

    nb.cell("import gc, weakref\nengine = weakref.ref(model._engine)\ndel model")
    page.evaluate("jupyterapp.commands.execute('notebook:clear-all-cell-outputs')")
    for _ in range(100):
        if nb.value("gc.collect() >= 0 and engine() is None"):
            return
        page.wait_for_timeout(200)
    pytest.fail("A Lab that is no longer on display still holds its model")
