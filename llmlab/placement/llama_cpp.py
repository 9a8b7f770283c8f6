"""A placement as llama.cpp's flags."""

import shlex
from collections import Counter
from collections.abc import Collection

from llmlab.errors import LlmlabError
from llmlab.placement.placement import (
    Placement,
    devices_of,
    expert_devices,
    gpu_numbers,
    refuse_nodes,
)

_CACHE_TYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "q8_0": "q8_0",
    "q4_0": "q4_0",
}
_CPU = -1  # in place of a GPU's number
_EXPERTS = r"\.ffn_(up|down|gate|gate_up)_exps"  # what follows `blk.N` in their tensors' names


def llama_cpp_flags(placement: Placement, *, exact: bool) -> list[str]:
    """llama.cpp counts the head as one more layer, and offloads the last `-ngl` layers. It deals
    them to the GPUs in order, in the proportions of `-ts`. The embedding stays on the CPU.
    """
    refuse_nodes(placement, "llama.cpp")
    numbers = gpu_numbers(placement)
    layers = list(devices_of(placement).values())[1:]
    for device in (*layers, *expert_devices(placement).values()):
        if device.streamed and device.compute in numbers:
            raise LlmlabError(f"llama.cpp has no flag for {device.label}. Place those units whole.")
    gpus = _gpus(placement)
    if exact and gpus != sorted(gpus):
        raise LlmlabError(
            f"llama.cpp cannot express {placement}: it puts the first blocks on the CPU, and the "
            "rest and the head on the GPUs in order. Pass exact=False for flags that give each "
            "device the same number of layers."
        )
    counts = Counter(gpu for gpu in gpus if gpu != _CPU)
    split = ",".join(str(counts[gpu]) for gpu in range(max(gpus) + 1))
    flags = ["-ngl", str(counts.total()), *(["-ts", split] if split else [])]
    return flags + _expert_flags(placement)


def cache_flags(caches: Collection[tuple[str | None, int]], *, exact: bool) -> list[str]:
    """`caches` has each KV cache's setting, with the size of its heads."""
    names = {name for name, _ in caches}
    if not any(names):
        return []
    name = str(next(iter(names)))
    if len(names) > 1:
        problem = "has one format for the caches of all blocks"
    elif name not in _CACHE_TYPES:
        problem = f"has no {name} cache"
    elif name.startswith("q") and any(d_head % 32 for _, d_head in caches):
        problem = f"has a {name} cache only for heads whose size is a multiple of 32"
    else:
        return ["-ctk", _CACHE_TYPES[name], "-ctv", _CACHE_TYPES[name]]
    if exact:
        raise LlmlabError(
            f"llama.cpp {problem}. Change it with cast_cache, or pass exact=False for flags that "
            "leave the cache out."
        )
    return []


def llama_cpp_command(placement: Placement, context: int, batch: int) -> str:
    """The flags as text for a shell, with a comment if llama.cpp would place other layers."""
    flags = llama_cpp_flags(placement, exact=False)
    flags += ["-c", str(context * batch), "-np", str(batch)]  # -c is shared by all the sequences
    gpus = _gpus(placement)
    note = "  # as many layers on each GPU, but llama.cpp takes the last blocks and the head"
    return shlex.join(flags) + note * (gpus != sorted(gpus))


def _gpus(placement: Placement) -> list[int]:
    """The GPU of each block and the head."""
    numbers = gpu_numbers(placement)
    return [numbers.get(d.compute, _CPU) for d in list(devices_of(placement).values())[1:]]


def _expert_flags(placement: Placement) -> list[str]:
    """`--n-cpu-moe N` keeps the experts of the first N layers on the CPU, and counts dense layers
    too. Any other split takes `--override-tensor`, with a pattern for each device.
    """
    numbers, gpus, devices = gpu_numbers(placement), _gpus(placement), expert_devices(placement)
    wanted = {block: numbers.get(device.compute, _CPU) for block, device in devices.items()}
    if all(gpu == gpus[block] for block, gpu in wanted.items()):
        return []
    layers = sorted(gpus)  # as llama.cpp will have them
    if layers != gpus:  # then each device gets as many blocks' experts as it has here
        wanted = dict(zip(wanted, sorted(wanted.values()), strict=True))
    apart = {block: gpu for block, gpu in wanted.items() if gpu != layers[block]}
    if not apart:
        return []
    if all(gpu == _CPU for block, gpu in wanted.items() if block <= max(apart)):
        return ["--n-cpu-moe", str(max(apart) + 1)]
    if any(memory.name == "mps" and gpu in apart.values() for memory, gpu in numbers.items()):
        raise LlmlabError(
            "There are no llama.cpp flags here for experts on mps apart from their block. Put the "
            "block on mps too."
        )
    patterns = [
        rf"blk\.({'|'.join(str(block) for block in apart if apart[block] == gpu)}){_EXPERTS}="
        + ("CPU" if gpu == _CPU else f"CUDA{gpu}")
        for gpu in sorted(set(apart.values()))
    ]
    return ["--override-tensor", ",".join(patterns)]
