"""`verify` against seeded bugs in a port that shares no code with it."""

import pytest

from tests.inspect.verifying.campaign import campaign, write_checkpoints


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("checkpoints"))


def assert_no_wrong_verdict(score):
    wrong = [line for line in score.imperfect if not line.startswith("unexplained")]
    assert not wrong, "\n".join(wrong)


def test_a_sample(root):
    assert_no_wrong_verdict(campaign(root, range(1000, 1005)))


@pytest.mark.full
def test_the_campaign(root):
    score = campaign(root, range(280))
    assert_no_wrong_verdict(score)
    assert (score.marks["clear"], score.marks["rightly unexplained"]) == (280, 40)
    assert score.marks["explained"] >= 0.9 * 240, "\n".join(score.imperfect)
