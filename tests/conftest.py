import os

import pytest
import torch

import llmlab
from llmlab.kernels import registry
from llmlab.kernels.conformance import checking
from tests.support import ALL_LAYOUTS

_SLOW_LAYOUTS = set(ALL_LAYOUTS) - {"llama", "gpt2", "bloom"}  # `make quick` runs these three

if not torch.cuda.is_available():  # before anything imports Triton
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value in _SLOW_LAYOUTS for value in values):
            item.add_marker(pytest.mark.slow)
    if not (torch.cuda.is_available() or torch.backends.mps.is_available()):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU, and there is none here"))


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    """Kernels that a test registers are gone after it."""
    monkeypatch.setattr(registry, "_kernels", dict(registry._kernels))


@pytest.fixture
def short_cases(monkeypatch):
    """The conformance check leaves out its long cases, which take most of its time."""
    every = checking.cases_of
    monkeypatch.setattr(checking, "cases_of", lambda op: [c for c in every(op) if not c.long])


@pytest.fixture
def long_cases(monkeypatch):
    """The conformance check runs only its long cases."""
    every = checking.cases_of
    monkeypatch.setattr(checking, "cases_of", lambda op: [c for c in every(op) if c.long])


@pytest.fixture
def model():
    return llmlab.tiny("llama", placement="cpu", kernels="eager")


@pytest.fixture
def half():
    return llmlab.tiny("llama", placement="cpu", kernels="eager", dtype="float16")
