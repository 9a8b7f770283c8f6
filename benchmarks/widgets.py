"""How quickly the views answer, in JupyterLab in headless Chromium: `make bench-widgets`.

Times are taken inside the page, from the event until the frame that shows its result.
"""

import statistics
import tempfile
from pathlib import Path

from tests.support import BANANA, PYTHIA
from tests.widgets.deep import deep_model
from tests.widgets.jupyter import jupyter

PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
DRAG = f"""async (moving) => {{
  const box = document.querySelector(".ll-cells").getBoundingClientRect();
  const bar = document.querySelector('[data-memory="disk"]');
  const times = [];
  for (let i = 1; i <= 60; i++) {{
    const [start, before] = [performance.now(), bar.dataset.bytes];
    const clientX = box.right - (box.width * i) / 64;
    if (moving) window.dispatchEvent(new PointerEvent("pointermove", {{clientX}}));
    await {PAINTED};
    if (moving && bar.dataset.bytes === before) throw new Error("the preview did not change");
    times.push(performance.now() - start);
  }}
  return times;
}}"""
SWAP = f"""async (button) => {{
  const start = performance.now();
  const until = async (test) => {{
    while (!test()) await {PAINTED};
    return performance.now() - start;
  }};
  const spoiled = button.textContent === "eager";
  button.click();
  const redrawn = await until(() => Boolean(document.querySelector(".ll-ring")) === spoiled);
  const label = () => document.querySelector(".ll-label").textContent;
  const ended = () => (spoiled ? label() === "Overflow" : /checked/i.test(label()));
  return [redrawn, await until(ended)];
}}"""
BY_SCRIPT = f"""
import io, time
other = llmlab.load("{PYTHIA}", dtype="float16", kernels="eager", placement="cpu")

def by_script(backend):
    start = time.perf_counter()
    other.use_kernels(backend, op="attention")
    llmlab.trace(other, "{BANANA}").plot().savefig(io.BytesIO())
    return 1e3 * (time.perf_counter() - start)
"""


def show(name, times, peer_name, peer, target=None):
    median = statistics.median(times)
    verdict = (
        f"; target {target:,} ms {'met' if max(times) <= target else 'MISSED'}" if target else ""
    )
    print(
        f"{name}: median {median:,.0f} ms, worst {max(times):,.0f} ms, "
        f"{median / statistics.median(peer):.2f}× {peer_name}{verdict}"
    )


def drag(server, folder):
    deep_model(folder)
    with server.notebook() as nb:
        nb.cell(
            f'import llmlab\nmodel = llmlab.load("{folder}", placement="cpu")\n'
            "split = llmlab.widgets.DeviceSplit(model)\nsplit"
        )
        nb.value("split.wait()")
        nb.drag(".ll-cells", 0.999, 0.999, release=False)
        idle, moving = (nb.page.evaluate(DRAG, moving) for moving in (False, True))
    print(f"The worst idle frame: {max(idle):,.0f} ms")
    show("Drag preview, 126 blocks", moving, "an idle frame", idle, 50)


def swap(server):
    with server.notebook() as nb:
        nb.cell(
            f'import llmlab\nmodel = llmlab.load("{PYTHIA}", dtype="float16", kernels="eager", '
            'placement="cpu")\nlab = llmlab.Lab(model)\nlab'
        )
        nb.page.wait_for_selector(".ll-ring")
        nb.page.locator(".ll-name", has_text="attention").click()
        nb.cell(BY_SCRIPT)
        redrawn, ended, peer = [], [], []
        for backend in ["sdpa", "eager"] * 6:
            nb.value("lab.wait()")
            first, last = nb.button(backend).evaluate(SWAP)
            redrawn.append(first)
            ended += [last] * (backend == "sdpa")
            nb.value("lab.wait()")
            peer.append(nb.value(f'by_script("{backend}")'))
    show("Kernel swap to redrawn map", redrawn, "a script's trace and plot", peer, 1000)
    show("Kernel swap to the 16th token", ended, "a script's trace and plot", peer)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, jupyter(temporary) as running:
        drag(running, Path(temporary, "deep"))
        swap(running)
