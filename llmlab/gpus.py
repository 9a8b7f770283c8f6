"""Which GPUs PyTorch can really use, and why it cannot use the others.

`torch.cuda.device_count()` asks the driver's management library, so it also counts cards that CUDA
cannot start: under a driver older than PyTorch's CUDA, say, or when a card is full. A card counts
here only once it has run a kernel.
"""

import warnings

import torch

_started: set[int] = set()  # failures are not remembered, because a full card may empty


def problem(name: str) -> str | None:
    """Why the GPU `"cuda:N"` or `"mps"` cannot be used, or `None` if it can."""
    if name == "mps":
        return None if torch.backends.mps.is_available() else "there is no Apple GPU"
    index = int(name.removeprefix("cuda:"))
    if index in _started:
        return None
    if index >= (count := torch.cuda.device_count()):
        if count:
            return f"the last GPU here is cuda:{count - 1}"
        if torch.version.cuda or torch.version.hip:
            return "PyTorch finds no GPU"
        return "this PyTorch was built without CUDA, so it can use no GPU"
    if error := failure(torch.device(name)):
        return f"CUDA cannot start it ({error}){_advice(error)}"
    _started.add(index)
    return None


def listed() -> list[str]:
    """The names of this machine's GPUs, whether or not they work."""
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return cards + ["mps"] * torch.backends.mps.is_available()


def usable() -> list[str]:
    """The names of the GPUs that work. It warns of each that does not."""
    problems = {name: problem(name) for name in listed()}
    for name, why in problems.items():
        if why:
            warnings.warn(f"llmlab will not use {name}: {why}.", stacklevel=2)
    return [name for name, why in problems.items() if not why]


def failure(device: torch.device) -> str | None:
    """The error that a trivial kernel gives on `device` now, if any.

    After an illegal memory access, CUDA fails every later call until the process ends.
    """
    try:
        torch.zeros(1, device=device).add_(1).item()
    except Exception as error:  # PyTorch raises several kinds while it starts CUDA
        return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return None


def free_bytes(device: torch.device) -> int:
    """On a CUDA card. That includes what PyTorch has freed but keeps for itself."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _advice(error: str) -> str:
    if "driver" not in error.lower() and "no kernel image" not in error:
        return ""
    return (
        f". This PyTorch was built for CUDA {torch.version.cuda}. If `nvidia-smi` shows an older "
        "CUDA version, update the driver. For an older driver or an older card, install the CUDA "
        '12 build of PyTorch from pytorch.org/get-started, and llmlab\'s extra "cuda"'
    )
