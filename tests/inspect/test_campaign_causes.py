import pytest

from tests.inspect import campaign_causes
from tests.support import ALL_LAYOUTS, DTYPES


@pytest.mark.parametrize(
    "seeds",
    [
        [0, 13, 26, 39, 73, 89, 100],
        pytest.param(range(len(ALL_LAYOUTS) * len(DTYPES)), marks=pytest.mark.full),
    ],
    ids=["a sample", "every layout and dtype"],
)
def test_every_verdict_is_right(seeds):
    assert [each for each in campaign_causes.run(seeds) if not each[2]] == []
