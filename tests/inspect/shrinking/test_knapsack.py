import math
import random
from itertools import product

import pytest

from llmlab.inspect.shrinking.knapsack import cheapest


@pytest.mark.parametrize("scale", [1, 1_000_003])
@pytest.mark.parametrize("seed", range(10))
def test_it_finds_what_trying_everything_finds(seed, scale):
    rng = random.Random(seed)
    options = [
        [
            (rng.randrange(scale, 99 * scale), rng.choice([rng.random()] * 9 + [math.inf]))
            for _ in range(rng.randint(1, 4))
        ]
        for _ in range(6)
    ]
    least = sum(min(own)[0] for own in options)
    room = least + rng.randrange(150 * scale)
    chosen = [own[index] for own, index in zip(options, cheapest(options, room), strict=True)]
    assert sum(size for size, _ in chosen) <= room
    sure = room if scale == 1 else room - (room - least) // 4000  # large sizes are rounded up
    fitting = (each for each in product(*options) if sum(size for size, _ in each) <= sure)
    assert sum(cost for _, cost in chosen) <= min(sum(c for _, c in each) for each in fitting)
