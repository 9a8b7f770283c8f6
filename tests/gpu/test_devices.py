"""Cards that cannot start, cards that are lost, and streaming to one."""

import gc
import threading

import pytest
import torch

import llmlab
from llmlab import LlmlabError, gpus
from llmlab.kernels.conformance import buffers
from llmlab.placement import pinned
from tests.support import UP, assert_logits_match, tiny

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU "
    "driver by downloading and installing a new version"
)


@pytest.fixture
def old_driver(monkeypatch):
    """The management library counts a card, and CUDA cannot start."""

    def too_old(*_):
        raise RuntimeError(OLD_DRIVER)

    def zeros(*size, device=None, real=torch.zeros, **options):
        """PyTorch starts CUDA once in a process, and the stand-in cards may have been first."""
        if device is not None and torch.device(device).type == "cuda":
            too_old()
        return real(*size, device=device, **options)

    with torch.device("meta"):  # PyTorch lists its factories at first use, and must not list ours
        torch.zeros(())
    monkeypatch.setattr(torch, "zeros", zeros)
    for name in ("_lazy_init", "mem_get_info"):
        monkeypatch.setattr(torch.cuda, name, too_old)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gpus, "_started", set())


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA may have started already")
def test_under_an_old_driver_it_warns_and_uses_the_cpu(old_driver):
    words = r"cuda:0.*too old \(found version 12040\).*CUDA 12 build of PyTorch"
    with pytest.warns(UserWarning, match=words):
        model = llmlab.tiny("llama", kernels="eager")
    assert set(model.placement.values()) == {"cpu"}
    with pytest.warns(UserWarning, match=words):
        assert llmlab.kernels.check("eager", "add", dtype="float16").device == "cpu"
    with pytest.raises(LlmlabError, match=words):
        model.place("cuda:0")
    with pytest.raises(LlmlabError, match=words):
        llmlab.kernels.check("eager", device="cuda")


def test_a_full_card_is_skipped_until_it_empties(cards, monkeypatch):
    full, failure = {torch.device("cuda:0")}, gpus.failure
    monkeypatch.setattr(gpus, "failure", lambda d: "out of memory" if d in full else failure(d))
    with pytest.warns(UserWarning, match="will not use cuda:0.*out of memory"):
        model = llmlab.tiny("llama")
    assert set(model.placement.values()) == {"cuda:1"}
    full.clear()
    assert gpus.usable() == ["cuda:0", "cuda:1"]


def test_a_check_that_loses_the_card_still_reports(cards):
    @llmlab.kernels.register("add", "mine")
    def add(a, b):
        if a.shape[-1] == 7:
            cards.fault = "an illegal memory access was encountered"
        return a + b

    report = llmlab.kernels.check("mine")
    (failure,) = report.failures
    assert (failure.case, "illegal memory access" in failure.detail) == ("width 7", True)
    assert [r.outcome for r in report.results[:4]] == ["passed", "passed", "failed", "not run"]
    assert {r.outcome for r in report.results[3:]} == {"not run"}
    assert 'since the case "width 7" of add in float32. Restart' in repr(report)
    with pytest.raises(LlmlabError, match="Restart"):
        llmlab.kernels.check("eager")


def test_sdpa_is_never_given_misaligned_rows_or_cudnn(cards):
    x = torch.randn(161, device="cuda:0")[1:].view(1, 2, 5, 16)
    llmlab.kernels.get("attention", "sdpa")(x, x, x)
    assert (cards.fault, cards.ops["sdpa_fused"]) == (None, 1)
    assert torch.backends.cuda.cudnn_sdp_enabled()  # as it was


def test_the_far_cases_count_memory_that_pytorch_has_cached(cards, monkeypatch):
    values, card = torch.ones(3, 1, 16, dtype=torch.float16), torch.device("cuda:0")
    with pytest.raises(buffers.NoRoomError):
        buffers.lay_out(values, "far", card)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2**34)
    assert torch.equal(buffers.lay_out(values, "far", card).tensor.cpu(), values)


def test_streamed_weights_are_pinned_once_and_exactly(cards, model, monkeypatch):
    expected, made, empty = model("hi"), [], pinned.empty
    monkeypatch.setattr(pinned, "empty", lambda *args: made.append(args) or empty(*args))
    model.place({"0-1": "cpu->cuda:0", "2-3": "disk->cuda:1"})
    assert_logits_match(model("hi"), expected)
    block = sum(model.weights[name].nbytes for name in model.weights if ".layers.0." in name)
    assert sum(cards.pinned.values()) == 3 * block  # two that rest in RAM, and one on its way

    made.clear()
    threads = set(threading.enumerate())
    model.generate("hi", max_new_tokens=3)
    assert (made, set(threading.enumerate()) - threads) == ([], set())

    model.weights[UP] *= 2
    changed = model("hi")
    model.place("cpu")
    assert_logits_match(changed, model("hi"))
    gc.collect()
    assert cards.pinned == {}


def test_ram_that_cannot_be_pinned_is_a_clear_error(cards, model):
    torch.cuda.cudart().cudaHostRegister = lambda *_: 2
    model.place({"1": "cpu->cuda:0"})
    with pytest.raises(llmlab.OutOfMemoryError, match=r"could not lock.*disk->cuda"):
        model("hi")
    model.place("cpu")
    assert model("hi").isfinite().all()


@pytest.mark.parametrize(
    "words",
    [
        "[enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough memory: you "
        "tried to allocate 9 bytes.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Invalid buffer size: 32.00 GB",
    ],
    ids=["windows", "cublas", "mps"],
)
def test_each_allocators_refusal_is_out_of_memory_and_not_a_kernels_fault(words):
    def refuse(a, b):
        raise RuntimeError(words)

    llmlab.kernels.register("add", "mine")(refuse)
    with pytest.raises(llmlab.OutOfMemoryError):
        tiny(kernels="mine")("hi")
