"""PyTorch's process-wide settings neither reach our kernels, nor are changed by them."""

import threading

import pytest
import torch

import llmlab
from llmlab.kernels.modes import plain_torch
from tests.support import tiny

cublas, onednn = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
WAYS = {
    "allow_tf32": lambda: setattr(cublas, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "for cuBLAS": lambda: setattr(cublas, "fp32_precision", "tf32"),
    "for all": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "half sums": lambda: setattr(cublas, "allow_fp16_accumulation", True),
}


def state():
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "refused"
    return cublas.fp32_precision, onednn.fp32_precision, cublas.allow_fp16_accumulation, older


@pytest.fixture(autouse=True)
def _defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.backends.fp32_precision = cublas.fp32_precision = onednn.fp32_precision = "none"
    cublas.allow_fp16_accumulation = False


@pytest.mark.parametrize("way", WAYS)
def test_a_pass_runs_in_full_precision(way, model):
    WAYS[way]()
    before, seen = state(), []
    with model.hook("logits", lambda x, site: seen.append(state())):
        model("hi")
    assert {*seen[0][:2]} <= {"ieee", "none"}
    assert seen[0][2:] == (False, "highest")
    assert state() == before


def test_the_setting_comes_back_when_the_last_thread_leaves():
    cublas.allow_tf32 = True
    inside, leave = threading.Event(), threading.Event()

    def other():
        with plain_torch():
            inside.set()
            leave.wait()

    thread = threading.Thread(target=other)
    with plain_torch():
        thread.start()
        inside.wait()
    still_pinned = not cublas.allow_tf32
    leave.set()
    thread.join()
    assert (still_pinned, cublas.allow_tf32) == (True, True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("way", WAYS)
def test_they_change_no_bit_on_a_gpu(way):
    model = tiny(placement="cuda:0", kernels="eager")
    model.cast("float16", "2-3")
    expected = model("hello there")
    WAYS[way]()
    assert torch.equal(model("hello there"), expected)
    assert llmlab.compare(model, "hello there").first is None
