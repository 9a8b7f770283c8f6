"""The state of PyTorch in which kernels run, whatever the caller has turned on."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch


class Pinned:
    """Holds process-wide settings of PyTorch for as long as any thread is inside a `with` block.

    `pin` sets them, and pushes what undoes that. With a plain save and restore, the first of two
    threads to leave would unpin the other, and the second would leave the settings pinned for good.
    """

    def __init__(self, pin: Callable[[ExitStack], None]) -> None:
        self._pin, self._undo = pin, ExitStack()
        self._lock, self._inside = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._pin(self._undo)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()


def _pin_full_precision(undo: ExitStack) -> None:
    """Matrix products take float32 inputs whole, not as TF32, and add up in float32."""
    cublas, onednn = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if cublas.allow_fp16_accumulation:
        undo.callback(setattr, cublas, "allow_fp16_accumulation", True)
        cublas.allow_fp16_accumulation = False
    if {cublas.fp32_precision, onednn.fp32_precision} <= {"ieee", "none"}:
        return
    for library in (cublas, onednn):
        undo.callback(partial(_restore_precision, library, library.fp32_precision))
    # PyTorch has an older switch too, and refuses to read it while the two disagree.
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _restore_precision(library: object, precision: str) -> None:
    """`"none"` follows `torch.backends.fp32_precision`, and is kept if that gives the same."""
    for value in ("none", precision):
        library.fp32_precision = value  # type: ignore[attr-defined]
        if library.fp32_precision == precision:  # type: ignore[attr-defined]
            return


_FULL_PRECISION = Pinned(_pin_full_precision)


@contextmanager
def plain_torch() -> Iterator[None]:
    # Tensors made in inference mode could not be written to later, outside it.
    with torch.inference_mode(False), torch.no_grad(), _FULL_PRECISION, ExitStack() as stack:
        for kind in ("cpu", "cuda", "mps"):  # the settings alone decide the dtypes
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
