"""The kernels on a real GPU."""

import importlib.util
import subprocess
import sys

import pytest
import torch

from llmlab import kernels
from tests.kernels.repeats import SHAPES, unsteady
from tests.kernels.whole_model import assert_model_matches_eager
from tests.support import DTYPES, LAYOUTS, tiny

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("backend", ["eager", "sdpa", "cupy", "triton", "liger"])
def test_conformance(backend, dtype):
    if backend == "liger" and not importlib.util.find_spec("liger_kernel"):
        pytest.skip("liger-kernel is not installed")
    # In a process of its own, since an illegal access would fail every later test in this one.
    device = f"cuda:{torch.cuda.device_count() - 1}"
    command = ["-m", "llmlab", "check", backend, "--device", device, "--dtype", dtype]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_kernel_that_loses_the_device_ends_the_check_with_a_report(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import llmlab, torch\n"
        "@llmlab.kernels.register('add', 'mine')\n"
        "def add(a, b):\n"
        "    past_the_end = torch.tensor([a.numel() if a.shape[-1] == 7 else 0], device=a.device)\n"
        "    return a + b + 0 * a.flatten()[past_the_end]\n"
    )
    command = ["-m", "llmlab", "check", "mine", "--file", tmp_path / "mine.py"]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    assert done.returncode == 1
    assert "1 failed, 2 passed" in done.stdout
    assert 'since the case "width 7" of add in float32. Restart' in done.stdout


@pytest.mark.parametrize("backend", ["cupy", "triton"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_whole_models(layout, dtype, backend):
    assert_model_matches_eager(layout, backend, dtype, "cuda:0")


@pytest.mark.parametrize("dtype", DTYPES)
def test_decodings_splits_do_not_race(dtype):
    assert unsteady("triton", dtype, "cuda:0", SHAPES, 5000) == []


@pytest.mark.filterwarnings("error:The .* failed its check")
def test_auto_takes_cupy_and_triton():
    chosen = tiny(placement="cuda:0").kernels.loc[0]
    assert (chosen.rms_norm, chosen.attention) == ("cupy", "triton")


@pytest.mark.parametrize("backend", ["cupy", "triton"])
def test_a_launch_waits_for_torchs_current_stream(backend):
    softmax, x = kernels.get("softmax", backend), torch.zeros(64, 64, device="cuda")
    softmax(x)  # compiled now, so that compiling does not hide the race
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x[:, 0] = 100
        assert softmax(x)[:, 0].min().item() == pytest.approx(1)
