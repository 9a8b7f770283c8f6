"""The Lab on a model over nodes, in JupyterLab, by real keys and clicks."""

import os

import pytest
from playwright.sync_api import expect

from tests.widgets.jupyter import CHROMIUM, jupyter

CELL = """
import ray, llmlab
ray.init(address={address!r}, log_to_driver=False)
llmlab.ray_devices()
model = llmlab.tiny("llama", placement={{"0-1": "ray:a/cpu"}}, kernels="eager")
@llmlab.kernels.register("rope", "mine")
def rope(x, cos, sin):
    return llmlab.kernels.get("rope")(x, cos, sin, interleaved=True)
llmlab.Lab(model)
"""


@pytest.fixture
def nb(cluster, tmp_path):
    if CHROMIUM is None:
        stop = pytest.fail if os.environ.get("LLMLAB_REQUIRE_BROWSER") else pytest.skip
        stop("needs Chromium, and there is none on the PATH")
    with jupyter(tmp_path, "jupyterlab") as server, server.notebook() as notebook:
        yield notebook
        assert notebook.errors == []


def test_move_a_block_to_a_node_find_a_fault_there_and_outlive_the_node(cluster, nb):
    page = nb.page
    cluster.add("doomed")
    nb.cell(CELL.format(address=cluster.address))
    expect(page.locator(".ll-said .ll-label")).to_contain_text("Checked")
    expect(page.locator(".ll-said")).to_contain_text("with that node's libraries")

    def move_block_2(device):
        page.mouse.click(*nb.spot(".ll-split .ll-cells", 3.5 / 6))
        nb.button(device).click()
        nb.answered()
        assert nb.value("model.placement[2]") == device

    move_block_2("ray:doomed/cpu")
    page.mouse.click(*nb.spot('[data-row="rope"]', 3.5 / 6))
    nb.button("mine").click()
    expect(page.locator(".ll-sentence")).to_contain_text("mine on ray:doomed/cpu")

    expect(page.locator(".ll-checked")).to_be_empty()  # or the check would be the one to fail
    cluster.crash("doomed")
    nb.type("Prompt", "Hello", "Enter")
    expect(page.locator(".ll-said .ll-label")).to_contain_text("No verdict")
    expect(page.locator(".ll-said")).to_contain_text("The Ray node 'doomed'")
    move_block_2("ray:b/cpu")
    expect(page.locator(".ll-sentence")).to_contain_text("mine on ray:b/cpu")
