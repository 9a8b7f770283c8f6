"""A placement as llama.cpp's flags."""

from collections import Counter

from llmlab.errors import LlmlabError
from llmlab.placement.placement import Placement, devices_of, gpu_numbers


def llama_cpp_flags(placement: Placement, *, exact: bool) -> list[str]:
    """llama.cpp counts the head as one more layer, and offloads the last `-ngl` layers. It deals
    them to the GPUs in order, in the proportions of `-ts`. The embedding stays on the CPU.
    """
    numbers = gpu_numbers(placement)
    layers = list(devices_of(placement).values())[1:]
    for device in layers:
        if device.streamed and device.compute in numbers:
            raise LlmlabError(f"llama.cpp has no flag for {device.label}. Place those units whole.")
    gpus = _gpus(placement)
    if exact and gpus != sorted(gpus):
        raise LlmlabError(
            f"llama.cpp cannot express {placement}: it puts the first blocks on the CPU, and the "
            "rest and the head on the GPUs in order. Pass exact=False for flags that give each "
            "device the same number of layers."
        )
    counts = Counter(gpu for gpu in gpus if gpu >= 0)
    split = ",".join(str(counts[gpu]) for gpu in range(max(gpus) + 1))
    return ["-ngl", str(counts.total()), *(["-ts", split] if split else [])]


def llama_cpp_command(placement: Placement, context: int, batch: int) -> str:
    """The flags as text for a shell, with a comment if llama.cpp would place other layers."""
    flags = llama_cpp_flags(placement, exact=False)
    flags += ["-c", str(context * batch), "-np", str(batch)]  # -c is shared by all the sequences
    gpus = _gpus(placement)
    note = "  # as many layers on each GPU, but llama.cpp takes the last blocks and the head"
    return " ".join(flags) + note * (gpus != sorted(gpus))


def _gpus(placement: Placement) -> list[int]:
    """The GPU of each block and the head, or -1 for the CPU."""
    numbers = gpu_numbers(placement)
    return [numbers.get(device.compute, -1) for device in list(devices_of(placement).values())[1:]]
