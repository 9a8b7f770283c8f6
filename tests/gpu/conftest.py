import sys

import pytest
import torch

from tests.gpu.cards import two_cards


def _stand_ins(monkeypatch, kernels):
    if torch.cuda.is_available():
        pytest.skip("the stand-ins cannot share a process with a real CUDA")
    if sys.platform != "linux":
        pytest.skip("the stand-ins need Linux")
    return two_cards(monkeypatch, kernels=kernels)


@pytest.fixture
def cards(monkeypatch):
    """Two stand-in cards, with PyTorch's kernels alone."""
    with _stand_ins(monkeypatch, kernels=False) as driver:
        yield driver


@pytest.fixture
def cards_with_kernels(monkeypatch):
    with _stand_ins(monkeypatch, kernels=True) as driver:
        yield driver


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def gpu_pair(request):
    """The names of two CUDA devices. With one real card, both are that card's."""
    return _pair(request, "cards")


@pytest.fixture(
    params=[
        pytest.param("stand-in", marks=pytest.mark.slow),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def gpu_pair_with_kernels(request):
    return _pair(request, "cards_with_kernels")


def _pair(request, stand_ins):
    if request.param == "stand-in":
        request.getfixturevalue(stand_ins)
    elif not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return "cuda:0", f"cuda:{torch.cuda.device_count() - 1}"
