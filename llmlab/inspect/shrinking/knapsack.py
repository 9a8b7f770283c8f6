"""Picks one option from each list, for the least total cost within a number of bytes."""

import math
from collections.abc import Sequence

import numpy as np

_STEPS = 2**15  # into which the spare bytes are divided; an option's bytes are rounded up to those


def cheapest(options: Sequence[Sequence[tuple[int, float]]], room: int) -> list[int]:
    """An option is its bytes and its cost. The smallest of each must fit. Gives their indices."""
    best = [min(range(len(own)), key=lambda i: own[i][::-1]) for own in options]
    if sum(own[index][0] for own, index in zip(options, best, strict=True)) <= room:
        return best
    least = [min(size for size, _ in own) for own in options]
    extras = [[size - low for size, _ in own] for own, low in zip(options, least, strict=True)]
    spare = room - sum(least)
    step = max(math.gcd(*(size for own in extras for size in own)), -(-spare // _STEPS))
    steps = [[-(-size // step) for size in own] for own in extras]

    totals = np.zeros(spare // step + 1)  # the least cost so far, for each number of steps spent
    picks = np.empty((len(options), len(totals)), np.int8)
    for own, needs, picked in zip(options, steps, picks, strict=True):
        before, totals = totals, np.full_like(totals, np.inf)
        picked[:] = needs.index(0)
        for index, need in enumerate(needs):
            cost = before[: max(0, len(before) - need)] + own[index][1]
            picked[need:][cost < totals[need:]] = index
            totals[need:] = np.minimum(totals[need:], cost)

    left, chosen = len(totals) - 1, list[int]()
    for needs, picked in zip(steps[::-1], picks[::-1], strict=True):
        chosen.append(int(picked[left]))
        left -= needs[chosen[-1]]
    return chosen[::-1]
