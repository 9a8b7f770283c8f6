import pytest

from tests.models.checkpoint.gguf.converting import checkpoint, convert


@pytest.fixture
def original(tmp_path):
    return checkpoint(tmp_path)


@pytest.fixture
def draft(original):
    return convert(original)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a model.gguf"
