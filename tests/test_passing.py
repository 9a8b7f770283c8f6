import warnings

import pytest

import llmlab
from tests.support import use


def results(model, path, fn):
    """A comparison, a check and a replayed call, each of `fn` as the kernel of `add`."""
    use(model, "add", lambda a, b: a - b, 0)
    llmlab.compare(model, "ab").first.save(path)
    use(model, "add", fn, 0)
    check = llmlab.kernels.check("bad", dtype="float32", device="cpu")
    return llmlab.compare(model, "ab"), check, llmlab.replay(path, "bad")


def test_a_failed_result_raises_its_verdict_and_warns_if_tested_for_truth(model, tmp_path):
    failed = results(model, tmp_path / "call", lambda a, b: a - b)
    verdicts = "Wrong at blocks.0.resid_mid", "Smallest failure: add", "add on cpu fails"
    for result, verdict in zip(failed, verdicts, strict=True):
        assert result.passed is False
        with pytest.raises(AssertionError, match=verdict):
            result.assert_passed()
        with pytest.warns(UserWarning, match=r"Test `\.passed`") as caught:
            assert result
        assert caught[0].filename == __file__


def test_a_result_that_passed_is_quiet(model, tmp_path):
    for result in results(model, tmp_path / "call", lambda a, b: a + b):
        with warnings.catch_warnings(action="error"):
            assert result
        assert result.passed is True
        result.assert_passed()
