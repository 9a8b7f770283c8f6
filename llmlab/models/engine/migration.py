"""Moves weights and states from one program to the next, or leaves them as they were."""

import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress

from torch import Tensor

from llmlab.errors import OutOfMemoryError
from llmlab.models.forward.cache_formats import cache_format
from llmlab.models.forward.state import State
from llmlab.models.program.program import Program
from llmlab.models.weights.residency import Key, Residency
from llmlab.placement.memory import HOST, Memory, is_out_of_memory
from llmlab.placement.units import Unit


def migrate(
    residency: Residency,
    old: Program,
    new: Program,
    states: Mapping[State, Unit],
    adopt: Callable[[Program], None],
) -> None:
    """`adopt` makes a program the model's, at a moment when a rounded cache can still be undone."""
    keys = residency.keys(new)
    moving = [
        (state, unit.device.compute, format)
        for state, block in states.items()
        for unit in [new.units[block]]
        for format in [cache_format(unit.cache_format, unit.dtype)]
        if not state.is_at(unit.device.compute, format)
    ]
    growth: Counter[Memory] = Counter()
    for state, memory, format in moving:
        growth[state.memory] -= state.nbytes
        growth[memory] += state.nbytes_as(format)
    residency.check_room(keys, growth)
    if _needs_files(residency, keys, old, new):
        residency.store.verify()

    parked: list[tuple[State, Memory, dict[str, Tensor]]] = []
    try:
        for state, _, _ in moving:  # out of the way first: unlike weights, they cannot be re-read
            origin = state.memory
            state.move(HOST)
            parked.append((state, origin, state.tensors))
        residency.settle(keys)
        for state, memory, format in moving:
            state.move(memory, format)
        adopt(new)
    except BaseException as error:
        adopt(old)
        residency.settled = False
        traceback.clear_frames(error.__traceback__)  # they hold half-moved tensors
        for state, _, tensors in parked:
            state.tensors, state.memory = tensors, HOST
        with suppress(Exception):  # the next pass finishes what this cannot
            residency.settle(residency.keys(old))
            for state, origin, _ in parked:
                state.move(origin)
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
        now.home is None and then.home is not None
        for after, before in zip(new.units.values(), old.units.values(), strict=True)
        for now, then in [
            (after.device, before.device),
            (after.experts_device, before.experts_device),
        ]
    )
