"""Two CUDA cards for a machine that has none.

They refuse what CUDA refuses: mixed devices, `.numpy()`, and reading a result before a wait.
They count ops and waits. They show nothing of a GPU's arithmetic, speed or memory, or of the order
between streams.
"""

import ctypes
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.utils._python_dispatch import _disable_current_modes

from llmlab import gpus
from llmlab.inspect.tracing import queueing
from llmlab.kernels.conformance import checking
from llmlab.kernels.contract import plain
from llmlab.kernels.cupy import driver as cupy_driver
from llmlab.kernels.triton import decoding, runtime
from llmlab.placement import memory
from tests.gpu.cards.tensors import Driver, Factories, OnCard, unwrap
from tests.kernels.cuda_host import HostLauncher

_CACHES = (checking.distrust, queueing.kernel_problem, memory._side_stream)


class Stream:
    cuda_stream = 0

    def __init__(self, device):
        self.device = device

    def synchronize(self):
        Driver.active.wait(self.device)


class Event:
    def __init__(self, enable_timing):
        self._done = False

    def record(self, stream):
        self._device, self._at = stream.device, Driver.active.ops.total()
        Driver.active.later(stream.device, lambda: setattr(self, "_done", True))

    def query(self):
        return self._done

    def synchronize(self):
        Driver.active.wait(self._device)

    def elapsed_time(self, other):
        """Each op takes a microsecond."""
        assert self._done, "nobody has waited for this event"
        assert other._done, "nobody has waited for this event"
        return (other._at - self._at) / 1e3


class _Current(threading.local):
    device = torch.device("cuda:0")


_current = _Current()


@contextmanager
def _on(device):
    before, _current.device = _current.device, device
    try:
        yield
    finally:
        _current.device = before


@contextmanager
def _seen_by_the_driver():
    before = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor` moves its result by an op
    try:
        with Factories():
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(before)


@contextmanager
def _idle_device_guard():
    """PyTorch selects a tensor's device before some ops. CUDA borrows the CPU's way: do nothing."""
    library = ctypes.CDLL(torch._C.__file__)
    guards = (ctypes.c_void_p * 2).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    cpus, cudas = guards
    guards[1] = cpus
    try:
        yield
    finally:
        guards[1] = cudas


def _fused_attention(real):
    """One op, which faults on rows that are not aligned, as PyTorch 2.11's does."""

    def attention(q, k, v, *args, **options):
        if not isinstance(q, OnCard):
            return real(q, k, v, *args, **options)
        driver = Driver.active
        if any(x.data_ptr() % 16 for x in (q, k, v)):
            driver.fault = "misaligned address"
        backends = "cudnn" if torch.backends.cuda.cudnn_sdp_enabled() else "fused"
        flash = q.itemsize == 2 and not any(arg is not None for arg in args)
        driver.launch(f"sdpa_{'math' if options.get('enable_gqa') and not flash else backends}")
        with _disable_current_modes():
            given, named = unwrap(((q, k, v, *args), options))
            wide = [x if x is None or x.dtype == torch.bool else x.float() for x in given]
            return OnCard(real(*wide, **named).to(q.dtype), q.device)

    return attention


def _run_our_kernels(patch, driver):
    """The CUDA sources run on fibers, and Triton's in its interpreter."""
    from triton.runtime import interpreter

    host, interpret = HostLauncher(), interpreter.GridExecutor.__call__

    def launch_triton(executor, *args, **options):
        assert {arg.device for arg in args if isinstance(arg, torch.Tensor)} == {_current.device}

        def work():
            with runtime.launching_on(torch.device("cpu")):
                interpret(executor, *unwrap(args), **options)

        driver.launch(executor.fn.__name__, work)

    @contextmanager
    def launching_on(device, real=runtime.launching_on):
        with real(device), _on(device):
            yield

    patch.setattr(runtime, "launching_on", launching_on)
    patch.setattr(decoding, "_idle_counters", {})
    patch.setattr(interpreter.GridExecutor, "__call__", launch_triton)
    patch.setattr(cupy_driver, "unavailable", lambda device, dtype: None)
    patch.setattr(
        cupy_driver,
        "launch",
        lambda *args: driver.launch(args[1].split("<")[0], lambda: host(*args)),
    )


@contextmanager
def two_cards(patch, *, kernels):
    """Gives the `Driver`. Without `kernels` it is a machine that has neither CuPy nor Triton."""
    driver, run_thread = Driver(), threading.Thread.run
    driver.pinned = {}  # the bytes of locked RAM, by address
    cudart = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: driver.pinned.update({address: size}) or 0,
        cudaHostUnregister=driver.pinned.pop,
    )
    for name, value in {
        "_lazy_init": lambda: None,
        "_sleep": lambda cycles: None,
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: _current.device.index,
        "get_device_name": lambda device: "Stand-in",
        "get_device_capability": lambda device: (9, 0),
        "mem_get_info": lambda device: (2**32, 2**33),
        "memory_reserved": lambda device: 0,
        "memory_allocated": lambda device: 0,
        "current_stream": Stream,
        "stream": lambda stream: _on(stream.device),
        "device": _on,
        "cudart": lambda: cudart,
        "Stream": Stream,
        "Event": Event,
    }.items():
        patch.setattr(torch.cuda, name, value)
    patch.setattr(torch.accelerator, "synchronize", driver.wait)
    sdpa = _fused_attention(functional.scaled_dot_product_attention)
    patch.setattr(functional, "scaled_dot_product_attention", sdpa)
    patch.setattr(Driver, "active", driver)
    patch.setattr(plain, "_PLAIN_TYPES", (torch.Tensor, OnCard))  # a real card's are plain
    patch.setattr(gpus, "_started", set())
    if kernels:
        _run_our_kernels(patch, driver)
    else:
        for module in (cupy_driver, runtime):
            patch.setattr(module, "import_problem", lambda *_, **__: "is not installed")

    def run(thread):  # PyTorch's modes belong to one thread
        with _seen_by_the_driver() if Driver.active else nullcontext():
            run_thread(thread)

    patch.setattr(threading.Thread, "run", run)
    try:
        with _idle_device_guard(), _seen_by_the_driver():
            yield driver
    finally:
        for cached in _CACHES:
            cached.cache_clear()
