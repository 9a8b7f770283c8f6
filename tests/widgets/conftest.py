import pytest

import llmlab
from tests.support import overflow_qk, tiny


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
        assert made[-1].wait(120)
        return made[-1]

    yield make
    for view in made:
        view.close()
