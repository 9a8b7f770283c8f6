"""The seeded campaign of `watch` on hand-written modules."""

import pytest

from tests.inspect.watching.campaign import RUNS


@pytest.mark.full
@pytest.mark.parametrize("kind", RUNS)
def test_the_campaign(kind):
    assert [trial for trial in map(RUNS[kind], range(90)) if not trial.right] == []
