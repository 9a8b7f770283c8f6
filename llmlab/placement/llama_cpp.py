"""A placement as llama.cpp's flags."""

from collections import Counter

from llmlab.errors import LlmlabError
from llmlab.placement.placement import Placement


def llama_cpp_flags(placement: Placement, *, exact: bool) -> list[str]:
    """llama.cpp counts the head as one more layer, and offloads the last `-ngl` layers. It deals
    them to the GPUs in order, in the proportions of `-ts`. The embedding stays on the CPU.
    """
    numbers = placement._gpu_numbers()
    layers = list(placement._devices.values())[1:]
    for device in layers:
        if device.streamed and device.compute in numbers:
            raise LlmlabError(f"llama.cpp has no flag for {device.label}. Place those units whole.")
    gpus = [numbers.get(device.compute, -1) for device in layers]
    if exact and gpus != sorted(gpus):
        raise LlmlabError(
            f"llama.cpp cannot express {placement}: it puts the first blocks on the CPU, and the "
            "rest and the head on the GPUs in order. Pass exact=False for flags that give each "
            "device the same number of layers."
        )
    counts = Counter(gpu for gpu in gpus if gpu >= 0)
    split = ",".join(str(counts[gpu]) for gpu in range(max(gpus) + 1))
    return ["-ngl", str(counts.total()), *(["-ts", split] if split else [])]
