"""Moves weights and live caches from one program to the next, or leaves them as they were."""

import traceback
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

from torch import Tensor

from llmlab.errors import OutOfMemoryError
from llmlab.models.forward.cache import BlockCache
from llmlab.models.program.program import Program
from llmlab.models.weights.residency import Key, Residency
from llmlab.placement.memory import HOST, Memory, is_out_of_memory
from llmlab.placement.units import Unit


def migrate(
    residency: Residency, old: Program, new: Program, caches: Mapping[BlockCache, Unit]
) -> None:
    keys = residency.keys(new)
    moving = [
        (cache, unit.device.compute, unit.dtype)
        for cache, block in caches.items()
        for unit in [new.units[block]]
        if cache.buffer is not None
        and (cache.memory, cache.buffer.dtype) != (unit.device.compute, unit.dtype)
    ]
    growth: Counter[Memory] = Counter()
    for cache, memory, dtype in moving:
        growth[cache.memory] -= cache.nbytes
        growth[memory] += cache.nbytes_as(dtype)
    residency.check_room(keys, growth)
    if _needs_files(residency, keys, old, new):
        residency.store.verify()

    parked: list[tuple[BlockCache, Memory, Tensor | None]] = []
    try:
        for cache, _, _ in moving:  # out of the way first: unlike weights, they cannot be re-read
            origin = cache.memory
            cache.move(HOST)
            parked.append((cache, origin, cache.buffer))
        residency.settle(keys)
        for cache, memory, dtype in moving:
            cache.move(memory, dtype)
    except BaseException as error:
        residency.settled = False
        traceback.clear_frames(error.__traceback__)  # they hold half-moved tensors
        for cache, _, buffer in parked:
            cache.buffer, cache.memory = buffer, HOST
        with suppress(Exception):  # the next pass finishes what this cannot
            residency.settle(residency.keys(old))
            for cache, origin, _ in parked:
                cache.move(origin)
        if is_out_of_memory(error) and not isinstance(error, OutOfMemoryError):
            raise OutOfMemoryError(
                f"The change ran out of memory and was undone. PyTorch said: {error}"
            ) from error
        raise
    if not new.reads_disk:
        residency.store.unmap()


def _needs_files(residency: Residency, keys: list[Key], old: Program, new: Program) -> bool:
    """Whether a change reads the checkpoint, or gives up a copy that only it could restore."""
    held = {(key.param, key.dtype) for key in residency.tensors}
    return held != {(key.param, key.dtype) for key in keys} or any(
        unit.device.home is None and old.units[name].device.home is not None
        for name, unit in new.units.items()
    )
