import pytest

from tests.inspect import campaign_formats


@pytest.mark.parametrize("seeds", [[3], pytest.param(range(18), marks=pytest.mark.full)])
def test_every_verdict_is_right(seeds):
    assert [each for each in campaign_formats.run(seeds) if not each[2]] == []
