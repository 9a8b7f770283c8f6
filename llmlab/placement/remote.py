"""The devices of a Ray cluster, and their free memory."""

import warnings
from contextlib import suppress

from llmlab import gpus
from llmlab.errors import NodeError
from llmlab.nodes import cluster
from llmlab.placement.memory import Memory, memory_on

_listed: dict[Memory, int] = {}  # the free bytes that each device last had


def ray_devices() -> dict[str, int]:
    """The free bytes of each device in the Ray cluster that this process is connected to.

        ray.init(address="auto")
        plan = llmlab.plan(source, memory=llmlab.ray_devices())

    The names, such as `"ray:NODE/cuda:0"` and `"ray:NODE/cpu"`, go wherever a device goes. GPUs
    come first, so that a plan fills those first. A node that fails is left out, with a warning.
    """
    tenancy, free = cluster.Tenancy(), dict[Memory, int]()
    try:
        working = [cluster.as_known(node) for node in cluster.nodes() if node.cpus or node.gpus]
        tenancy.include(node.name for node in working)
        for node in working:
            try:
                found = tenancy.link(node.name).call(_free_bytes, node.gpus)
            except NodeError as error:
                warnings.warn(f"A node is left out. {error}", stacklevel=2)
                continue
            free |= {memory_on(node.name, name): n_bytes for name, n_bytes in found.items()}
    finally:
        tenancy.end()
    ordered = sorted(free, key=lambda memory: memory.torch_device.type == "cpu")
    _listed.clear()
    _listed.update((memory, free[memory]) for memory in ordered)
    return {memory.name: free[memory] for memory in ordered}


def listed_memories() -> list[Memory]:
    """Those that `ray_devices` last gave. Listing them afresh would start an actor on each node."""
    return list(_listed) if cluster.is_connected() else []


def last_free(memory: Memory) -> int:
    """Its free bytes now if its node is in use, and else as they were listed. 0 if it failed."""
    if cluster.live_link(memory.node) is None:
        return _listed.get(memory, 0) * (not cluster.has_failed(memory.node))
    with suppress(NodeError):
        return memory.available()
    return 0


def _free_bytes(n_gpus: int) -> dict[str, int]:
    """On a node that offers so many GPUs to Ray."""
    cards = [name for name in gpus.usable() if name.startswith("cuda")] if n_gpus else []
    if len(cards) < n_gpus:
        warnings.warn(
            f"It offers {n_gpus} GPUs to Ray, and PyTorch can use {len(cards)}. Run `llmlab "
            "doctor` there.",
            stacklevel=1,
        )
    return {name: Memory(name).available() for name in [*cards[:n_gpus], "cpu"]}
