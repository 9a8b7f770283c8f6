"""`verify` against seeded bugs in a port that shares no code with it."""

import pytest

from tests.inspect.verifying.campaign import campaign, draw, mark, write_checkpoints
from tests.inspect.verifying.campaign_bugs import KINDS


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_explained_where_all_sites_are_dumped(root, kind):
    case, _ = draw(root, 1000, kind, ["all"])
    result = case.verify()
    assert mark(case, result) == "explained", f"{case.words}\n{result}"


@pytest.mark.full
def test_the_campaign(root):
    score = campaign(root, range(280))
    wrong = [line for line in score.imperfect if not line.startswith("unexplained")]
    assert not wrong, "\n".join(wrong)
    assert (score.marks["clear"], score.marks["rightly unexplained"]) == (280, 40)
    assert score.marks["explained"] >= 0.9 * 240, "\n".join(score.imperfect)
