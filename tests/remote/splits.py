"""Placements over the nodes "a" and "b", and the same splits within one process."""

import llmlab
from tests.support import tiny

A, B = "ray:a/cpu", "ray:b/cpu"
SPLIT = {"embed,0": "cpu", "1": A, "2-": B, "head": "cpu"}
ALL_AWAY = {"embed,0-1": A, "2-,head": B}
KINDS = ["llama", "granitemoe", "qwen3_5_moe", "nemotron_h", "gemma4"]


def at_home(split):
    """With a simulated device for each node, so that it has the same transfers."""
    stand_ins = {name: llmlab.SimulatedDevice(name[4], "1GiB") for name in (A, B)}
    return {units: stand_ins.get(device, device) for units, device in split.items()}


def both(family="llama", split=SPLIT, **options):
    """The model over the nodes, and its twin in this process."""
    return tiny(family, placement=split, **options), tiny(
        family, placement=at_home(split), **options
    )


def as_at_home(result):
    """Its words, with the devices called as `at_home` calls them."""
    return str(result).replace(A, "a (simulated)").replace(B, "b (simulated)")
