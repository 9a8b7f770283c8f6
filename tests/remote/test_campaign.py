"""`compare`'s campaign of random faults and healthy runs, for every layout, on two nodes."""

import pytest

from tests.inspect import campaign
from tests.remote.splits import A, B
from tests.support import ALL_LAYOUTS, DTYPES

pytestmark = [
    pytest.mark.usefixtures("nodes"),
    pytest.mark.filterwarnings("ignore:.*changed a variable"),  # a planted fault strikes only once
]
SEEDS = [len(DTYPES) * turn + turn % len(DTYPES) for turn in range(len(ALL_LAYOUTS))]


@pytest.fixture(scope="module", autouse=True)
def _models_of_its_own():
    yield
    campaign.model_of.cache_clear()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_healthy_run_raises_no_alarm(seed):
    trial = campaign.healthy(seed, {"embed,0-1": A, "2-,head": B})
    assert trial.first is None, trial


@pytest.mark.parametrize("seed", SEEDS)
def test_a_planted_fault_is_located_on_its_node(seed):
    trial = campaign.planted(seed, device=A, apart=B)
    assert trial.located, trial
    assert trial.first.device == (B if trial.op == "copy" else A)
