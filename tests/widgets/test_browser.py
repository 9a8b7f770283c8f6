"""The views in real JupyterLab, driven as a user would. Each test has a kernel of its own."""

import os
import shutil
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from llmlab import load_trace
from tests.support import PYTHIA
from tests.widgets.deep import deep_model
from tests.widgets.jupyter import CHROMIUM, jupyter

pytestmark = pytest.mark.slow
expect.set_options(timeout=120_000)

TINY = 'import llmlab\nmodel = llmlab.tiny("llama", placement="cpu", kernels="eager")\n'
HOSTILE = '<script>window.hacked=1</script><img src=x onerror="window.hacked=1"> $x_$ 漢字😀'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if CHROMIUM is None:
        stop = pytest.fail if os.environ.get("LLMLAB_REQUIRE_BROWSER") else pytest.skip
        stop("needs Chromium, and there is none on the PATH")
    with jupyter(tmp_path_factory.mktemp("jupyter")) as running:
        yield running


@pytest.fixture
def nb(server):
    with server.notebook() as notebook:
        yield notebook
        assert notebook.errors == []
        assert max(notebook.message_sizes) < 1e6
        assert all(url.startswith(("http://127.0.0.1:", "blob:")) for url in notebook.requests)


def placement(nb):
    nb.answered()
    return nb.value("list(model.placement.values())")


def download(nb, label):
    with nb.page.expect_download() as event:
        nb.button(label).click()
    return event.value.suggested_filename, Path(event.value.path())


def test_find_pythias_nan_swap_the_kernel_and_export(nb, tmp_path):
    page = nb.page
    nb.cell(
        f'import llmlab\nmodel = llmlab.load("{PYTHIA}", dtype="float16", kernels="eager", '
        'placement="cpu")\nlab = llmlab.Lab(model)\nlab'
    )
    expect(page.locator(".ll-sentence")).to_contain_text("+inf at blocks.5.attn.qk")
    expect(page.locator(".ll-callout")).to_have_text("+inf at blocks.5.attn.qk")
    page.mouse.move(*nb.spot(".ll-ring", 0.5))
    expect(page.locator(".ll-tip")).to_contain_text('block 5 on cputoken 9 ":"')
    page.mouse.click(*nb.spot(".ll-ring", 0.5))
    expect(page.locator('.ll-site[aria-pressed="true"]')).to_contain_text("attn.qk")
    expect(page.locator('.ll-head[aria-pressed="true"]')).to_have_text("6")

    name, path = download(nb, "PNG")
    assert (name, path.read_bytes()[:4]) == ("pythia-160m-overview.png", b"\x89PNG")
    name, path = download(nb, "Trace")
    assert path.stat().st_size > 1e6  # so it came in parts
    assert load_trace(shutil.copy(path, tmp_path / name)).onset.head == 6

    page.locator(".ll-name", has_text="attention").click()
    nb.button("sdpa").click()
    expect(page.locator(".ll-label")).to_have_text("All finite")
    expect(page.locator(".ll-ring")).to_have_count(0)
    expect(page.locator(".ll-new")).to_contain_text("banana")
    expect(page.locator(".ll-recomputed")).to_contain_text("recomputed")
    assert nb.value("sorted(set(model.kernels.attention))") == ["", "sdpa"]
    nb.button("Copy as code").click()
    expect(page.locator(".ll-export")).to_contain_text("Copied")
    assert 'use_kernels("sdpa", op="attention")' in page.evaluate("navigator.clipboard.readText()")

    nb.button("Undo").click()
    expect(page.locator(".ll-label")).to_have_text("Overflow")
    expect(page.locator(".ll-export .ll-code")).to_have_count(0)
    nb.button("Repair").click()
    nb.button("Apply").click()
    expect(page.locator(".ll-said .ll-label")).to_have_text("All finite")
    expect(page.locator(".ll-status")).to_have_text("16 tokens")

    page.get_by_label("Temperature").fill("0,7")
    nb.button("Run").click()
    expect(page.get_by_role("alert")).to_contain_text("temperature must be a number")
    expect(page.get_by_label("Temperature")).to_have_value("0")


def test_drag_the_split_and_keep_in_step_with_code(nb):
    page = nb.page
    nb.cell(TINY + "llmlab.widgets.DeviceSplit(model)")
    nb.drag(".ll-cells", 0.999, 0.5, release=False)
    expect(page.locator(".ll-device")).to_have_text(["cpu", "disk"])
    expect(page.locator('[data-memory="disk"]')).not_to_have_attribute("data-bytes", "0 0 0")
    assert placement(nb) == ["cpu"] * 6
    page.mouse.up()
    assert placement(nb) == ["cpu"] * 3 + ["disk"] * 3
    page.keyboard.press("ArrowRight")
    assert placement(nb) == ["cpu"] * 4 + ["disk"] * 2

    page.get_by_label("Tokens").fill("8")
    nb.button("Add device").click()
    page.get_by_label("Memory", exact=True).fill(
        str(nb.value("sum(t.nbytes for t in model.weights.values()) * 3 // 4"))
    )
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
    for key in ("ArrowDown", "ArrowDown", "Home", "ArrowRight", "Shift+ArrowRight"):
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

    page.get_by_label("New tokens").fill("100")
    page.keyboard.press("Enter")
    expect(status).to_have_text("100 tokens")
    nb.cell("gate = threading.Semaphore(1)")
    nb.button("Run").click()
    advance_until(status.filter(has_text="of 100"))
    nb.drag(".ll-cells", 0.999, 0.5)
    advance_until(page.locator(".ll-change"))
    expect(page.locator(".ll-change")).to_have_text("2-3,head → disk")
    expect(page.locator(".ll-changed")).to_have_count(1)
    nb.button("Stop").click()
    advance_until(status.filter(has_text="Stopped"))
    first, changes, length = nb.value(
        "[lab.trace.settings.placement[3], list(lab.trace.changes), len(lab.trace.token_ids)]"
    )
    assert first == "cpu"
    assert 0 < changes[0] < length < 100

    nb.cell("gate.release(10**6)")
    page.get_by_label("New tokens").fill("4")
    page.get_by_label("Prompt", exact=True).fill(HOSTILE)
    page.keyboard.press("Enter")
    expect(status).to_have_text("4 tokens")
    expect(page.locator(".ll-text")).to_contain_text(HOSTILE)
    report = server.browser.new_page()
    report.set_content(download(nb, "Report")[1].read_text("utf-8"))
    expect(report.locator("pre").first).to_contain_text(HOSTILE)
    assert (report.evaluate("window.hacked"), page.evaluate("window.hacked")) == (None, None)
    report.close()

    still = page.locator('[class^="llmlab-still"]')
    expect(still).to_contain_text(HOSTILE)
    expect(still).to_be_hidden()
    nb.button("Run").focus()
    with page.expect_response(
        lambda response: response.request.method == "PUT" and nb.name in response.url
    ):
        page.keyboard.press("Control+s")
    nb.cell("lab.close()")
    expect(page.locator(".ll")).to_have_count(0)
    assert "llmlab-widgets" not in nb.value("[t.name for t in threading.enumerate()]")

    saved = nbformat.read(server.folder / nb.name, 4)
    saved.metadata.kernelspec.name = "absent"
    nbformat.write(saved, server.folder / "saved.ipynb")
    with server.notebook("saved.ipynb", kernel=False) as opened:
        expect(opened.page.locator('[class^="llmlab-still"] img')).to_be_visible()


def test_a_reload_and_a_restart_are_noticed(nb):
    page = nb.page
    nb.cell(TINY + "lab = llmlab.Lab(model)\nlab")
    expect(page.locator('[class^="llmlab-still"]')).to_contain_text("All finite")
    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    nb.open()
    nb.drag(".ll-cells", 0.999, 0.5)
    assert placement(nb) == ["cpu"] * 3 + ["disk"] * 3
    expect(page.locator(".ll-unsaved")).to_contain_text("Run the cell again")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.restart()")
    expect(page.locator(".ll-verdict")).to_contain_text("lost its kernel")


def test_126_blocks_and_2000_tokens_fit_700_pixels_in_both_themes(nb, tmp_path):
    page = nb.page
    deep_model(tmp_path)
    nb.cell(
        f'import llmlab\nmodel = llmlab.load({str(tmp_path)!r}, kernels="sdpa", placement="cpu")\n'
        "lab = llmlab.Lab(model, 'word ' * 400)\nlab.layout.width = '700px'\nlab"
    )
    expect(page.locator(".ll-label")).to_have_text("All finite")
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
