"""Makes the README's picture from a real JupyterLab: `make screenshot`."""

import tempfile
from pathlib import Path

from tests.support import PYTHIA
from tests.widgets.jupyter import jupyter

CELL = f"""
import llmlab
model = llmlab.load("{PYTHIA}", dtype="float16", kernels="eager", placement="cpu")
model.place({{"embed,0-3": llmlab.SimulatedDevice("gpu", "160MiB"), "9-": "disk", "head": "disk"}})
model.use_kernels("sdpa", op="attention", blocks="0-3")
lab = llmlab.Lab(model)
lab
"""

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter(folder) as server,
        server.notebook(height=1300, scale=1.5) as nb,
    ):
        nb.cell(CELL)
        nb.page.wait_for_selector(".ll-ring")
        nb.value("lab.wait()")
        nb.drag('[data-row="attention"]', 6.5 / 14, 12.5 / 14)
        nb.answered()
        nb.page.mouse.move(0, 0)
        nb.page.evaluate("document.activeElement.blur()")
        nb.page.locator(".ll-lab").screenshot(path=Path(__file__).with_name("workbench.png"))
