"""Finds the stretches of blocks whose decoding step can be recorded once and then replayed.

On the CPU the recording is a `Tape`, and on CUDA a `Graph`. Each gives the bits that the ops give
one by one.
"""

import warnings
from collections.abc import Mapping

from torch import Tensor

from llmlab.kernels.numba import machine
from llmlab.models.cache import BlockCache
from llmlab.models.dispatch import Pass, Steps, UnitPass
from llmlab.models.graph import Graph, NoGraph
from llmlab.models.tape import Tape
from llmlab.placement.units import Unit

# Past this, `linear` may leave the native code, and a graph's buffers grow large.
_MOST_ROWS = machine.NATIVE_ROWS


def replay(
    steps: Steps, p: UnitPass, x: Tensor, caches: Mapping[Unit, BlockCache]
) -> tuple[int, Tensor]:
    """How many blocks from `p`'s on were replayed, and their output. With none, `x` itself."""
    whole, first, rows = p.whole, int(p.unit.unit), x.shape[0]
    if whole.recordings is None or not p.batch.past or rows > _MOST_ROWS:
        return 0, x
    key = rows, p.batch.padding is None, whole.hooked_units
    recorded_for, recording = whole.recordings.get(first, (None, None))
    if recorded_for != key:
        kind = Graph if x.is_cuda else Tape
        blocks = _stretch(whole, first, kind)
        recording = kind(steps, blocks, x) if blocks else None
        whole.recordings[first] = key, recording
    if recording is None:
        return 0, x
    try:
        out = recording.run(p, x, caches)
    except NoGraph as reason:
        warnings.warn(
            f"Decoding on {p.memory.label} will be slower, without a CUDA graph: {reason}.",
            stacklevel=2,
        )
        whole.recordings[first] = key, None
        return 0, x
    if out is None:  # the observer wants to see each op, and will for the rest of this pass
        whole.recordings = None
        return 0, x
    return len(recording.blocks), out


def _stretch(whole: Pass, first: int, kind: type[Graph | Tape]) -> list[UnitPass]:
    """The blocks from `first` on that need no Python, up to the next transfer."""
    blocks: list[UnitPass] = []
    for index in range(first, whole.spec.n_blocks):
        p = UnitPass(whole, whole.program.units[index])
        apart = index in whole.hooked_units or (blocks and "transfer" in p.unit.sites)
        if apart or not kind.can_hold(p):
            break
        blocks.append(p)
    return blocks
