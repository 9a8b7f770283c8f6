"""The state of PyTorch in which kernels run, whatever the caller has turned on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def plain_torch() -> Iterator[None]:
    # Tensors made in inference mode could not be written to later, outside it.
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        for kind in ("cpu", "cuda", "mps"):  # the settings alone decide the dtypes
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
