import os

import pytest

import llmlab
from tests.support import overflow_qk, tiny
from tests.widgets.jupyter import CHROMIUM, jupyter
from tests.widgets.page import settle


@pytest.fixture
def overflowing():
    """Block 1's q·k overflows float16, and nothing else does."""
    model = tiny(dtype="float16", kernels="eager")
    overflow_qk(model.weights, 1, 200)
    return model


@pytest.fixture
def make():
    """Makes a view by name, lets it settle, and closes it after the test."""
    made = []

    def make(name, *arguments):
        made.append(getattr(llmlab.widgets, name)(*arguments))
        settle(made[-1])
        return made[-1]

    yield make
    for view in made:
        view.close()


@pytest.fixture(
    scope="module", params=["jupyterlab", pytest.param("notebook", marks=pytest.mark.full)]
)
def server(request, tmp_path_factory):
    """JupyterLab, and then Notebook 7."""
    if CHROMIUM is None:
        stop = pytest.fail if os.environ.get("LLMLAB_REQUIRE_BROWSER") else pytest.skip
        stop("needs Chromium, and there is none on the PATH")
    with jupyter(tmp_path_factory.mktemp("jupyter"), request.param) as running:
        yield running


@pytest.fixture
def nb(server):
    """A notebook with a kernel of its own, open in the browser."""
    with server.notebook() as notebook:
        yield notebook
        assert notebook.errors == []
        assert max(notebook.message_sizes) < 1e6
        assert all(url.startswith(("http://127.0.0.1:", "blob:")) for url in notebook.requests)
