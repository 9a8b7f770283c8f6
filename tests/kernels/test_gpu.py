"""The kernels on a real GPU."""

import importlib.util

import pytest
import torch

from llmlab import kernels
from tests.kernels.whole_model import assert_model_matches_eager
from tests.support import DTYPES, LAYOUTS, tiny

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]


@pytest.mark.parametrize("backend", ["eager", "sdpa", "cupy", "triton", "liger"])
def test_conformance(backend):
    if backend == "liger" and not importlib.util.find_spec("liger_kernel"):
        pytest.skip("liger-kernel is not installed")
    report = kernels.check(backend, device=f"cuda:{torch.cuda.device_count() - 1}")
    assert report.passed, report


@pytest.mark.parametrize("backend", ["cupy", "triton"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_whole_models(layout, dtype, backend):
    assert_model_matches_eager(layout, backend, dtype, "cuda:0")


@pytest.mark.filterwarnings("error:The .* failed its check")
def test_auto_takes_cupy():
    assert tiny(placement="cuda:0").kernels.loc[0, "rms_norm"] == "cupy"


@pytest.mark.parametrize("backend", ["cupy", "triton"])
def test_a_launch_waits_for_torchs_current_stream(backend):
    softmax, x = kernels.get("softmax", backend), torch.zeros(64, 64, device="cuda")
    softmax(x)  # compiled now, so that compiling does not hide the race
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x[:, 0] = 100
        assert softmax(x)[:, 0].min().item() == pytest.approx(1)
