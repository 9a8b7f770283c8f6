"""What a `Comparison` says and shows. `test_compare.py` has what `compare` finds."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import llmlab
from llmlab import colours
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.inspect.comparing.error_map import ErrorMap, Mark
from llmlab.kernels import eager
from tests.inspect.comparisons import recorded, spoil
from tests.inspect.pictures import texts
from tests.support import overflow_qk, random_ids, tiny, use


@pytest.fixture(scope="module")
def healthy():
    return llmlab.compare(tiny(kernels="eager"), "hello")


@pytest.fixture(scope="module")
def faulty():
    model = tiny(kernels="eager")
    with spoil(model, "blocks.2.attn.v", 3, 0.5, row=1):
        return llmlab.compare(model, ["hi", "<b>$x$"], max_new_tokens=3)


@pytest.mark.parametrize(
    ("kl", "costs", "passed", "words"),
    [
        (0.05, {}, True, "^Every op is within rounding"),
        (0.051, {}, False, r"^The predictions are far .*, and no op is to blame; \.blame"),
        (0.3, {"q4_0": 0.06, "cache": 0.03}, True, "^The .*explain: KL 0.06 for q4_0, KL 0.03 for"),
        (0.33, {"q4_0": 0.06, "cache": 0.03}, False, "^The predictions .*more than its roundings"),
        (9.0, {"q4_0": math.inf}, False, "^The predictions are far"),
        (math.inf, {"q4_0": math.inf}, False, "The logits are not finite"),
        (math.nan, {}, False, "The reference's logits are not finite"),
    ],
)
def test_far_predictions_are_no_all_clear(healthy, kl, costs, passed, words):
    result = replace(healthy, kl=kl, costs=costs)
    assert result.passed is passed
    assert re.search(words, comparison_record(result).verdict())
    assert (
        (comparison_record(result).colour == colours.GREEN)
        == ("within rounding" in repr(result))
        == (kl == 0.05)
    )
    assert all(repr(result).count(f"for {name}") == 1 for name in costs)


def test_a_run_without_logits_can_pass_and_is_not_taken_for_a_trace(healthy):
    words = {"clear": "Block 1 is right", "notes": ("Dump <logits> next.",)}
    result = recorded(healthy, "blocks.1.*", **words)
    assert result.passed
    assert repr(result).endswith(": Block 1 is right\nDump <logits> next.>")
    assert "Dump &lt;logits&gt; next." in result._repr_html_()
    with pytest.raises(llmlab.LlmlabError, match="Add `logits` to the dump"):
        result.plot("position")
    assert ".blame" not in repr(recorded(healthy, "logits", kl=1.0))


def test_a_trace_judges_no_op_and_so_cannot_pass(model):
    trace = llmlab.trace(model, "hello", keep=["blocks.1.attn.scores", "logits"])
    result = llmlab.compare(model, "hello", reference=trace)
    assert (result.kl, result.passed, comparison_record(result).failed) == (0, False, False)
    with spoil(model, "blocks.1.attn.q", 4, 9.0):
        result = llmlab.compare(model, "hello", reference=trace)
    got, kept = comparison_record(result).values("blocks.1.attn.scores", 0, 4)
    assert torch.equal(kept, trace["blocks.1.attn.scores"][0, :, 4].double())
    assert (got != kept).any(1).nonzero().tolist() == [[1]]
    assert "total error" in texts(result.plot("map"))


def test_compare_finds_the_onset_that_trace_finds(half):
    overflow_qk(half.weights, 1, 200)
    result = llmlab.compare(half, "hello")
    assert result.onset == llmlab.trace(half, "hello").onset
    assert f"First non-finite value: {result.onset}" in repr(result)
    alone = replace(result, first=None, kl=0.0)
    assert not alone.passed
    assert comparison_record(alone).verdict().startswith(str(result.onset))
    marks = ErrorMap(comparison_record(result)).cells(0, 99).marks
    assert (marks[:2] == Mark.FINE).all()
    assert (marks[2:, result.onset.token] == Mark.NOT_FINITE).all()
    assert "makes the run finite" in texts(result.plot("blame"))


def test_the_map_marks_the_wrong_cell_alone_and_what_was_not_covered(faulty):
    errors = ErrorMap(comparison_record(recorded(faulty, "blocks.[02].*")))
    assert (errors.worst_row(), errors.n_tokens, len(errors.units)) == (1, 8, 6)
    marks = errors.cells(1, 99).marks
    assert np.argwhere(marks == Mark.WRONG).tolist() == [[3, 3]]
    assert (marks == Mark.NOT_RECORDED).all(1).tolist() == [True, False, True, False, True, True]
    assert errors.cells(0, 99).marks[1].tolist() == [Mark.NOT_JUDGED] * 4 + [Mark.FINE] * 4
    assert errors.texts(0)[3:6] == ["(pad)", "h", "i"]
    grid, marks, shades = errors.cells(1, 2)  # four tokens to a column
    assert (
        np.argwhere(marks == Mark.WRONG).tolist() == np.argwhere(shades > 31).tolist() == [[3, 0]]
    )
    assert grid.tokens[3, 0] == 3
    wrong = [each.site for each in errors.readings(1, 3, 3) if each.mark == Mark.WRONG]
    assert wrong == ["blocks.2.attn.v"]


def test_pictures(faulty):
    shown = texts(recorded(faulty, "blocks.2.*").plot("map"))
    for words in ("Wrong at blocks.2.attn.v", "row 1", "not recorded", "end of prompt", "$  3"):
        assert words in shown
    assert "block 2: leaves KL 0" in texts(faulty.plot("blame"))
    for kind, row in (("map", 2), ("depth", 0), ("maps", None)):
        with pytest.raises(llmlab.LlmlabError):
            faulty.plot(kind, row=row)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "gemma2"])
def test_the_values_are_those_that_were_judged(family):
    model = tiny(family, kernels="eager", dtype="bfloat16")
    model.cast("float32", blocks=0)
    result = llmlab.compare(model, random_ids(2, 5), max_new_tokens=3)
    model.cast("float16")  # which must not matter any more
    for site in result.table.site[result.table.block.fillna(0) < 2].unique():
        got, right = comparison_record(result).values(site, 1, 6)
        own = float(result.by_token(site).own[1, 6])
        assert float((got - right).norm() / right.norm()) == pytest.approx(own, rel=1e-3, abs=1e-12)


def test_the_values_are_of_the_hooks_and_kernels_that_ran(model, faulty):
    got, right = comparison_record(faulty).values("blocks.2.attn.v", 1, 3)
    assert ((got - right).abs() > 1e-4).nonzero().tolist() == [[1, 3]]
    assert float((got - right)[1, 3]) == pytest.approx(0.5, abs=1e-5)
    use(model, "rms_norm", lambda x, w, eps: 2 * eager.rms_norm(x, w, eps), 1)
    result = llmlab.compare(model, "hello")
    use(model, "rms_norm", eager.rms_norm, 1)
    got, right = comparison_record(result).values("blocks.1.ln1", 0, 2)
    torch.testing.assert_close(got, 2 * right, rtol=1e-5, atol=1e-6)


def test_a_fault_that_does_not_repeat_shows_no_values(model, tmp_path):
    factors = [2.0]
    with model.hook("blocks.0.mlp_out", lambda x, site: x * (factors.pop() if factors else 1)):
        result = llmlab.compare(model, "ab")
    with pytest.raises(llmlab.LlmlabError, match="did not get the values that were judged"):
        comparison_record(result).values("blocks.0.mlp_out", 0, 0)
    page = recorded(result, "blocks.0.*").report(tmp_path / "out.html").path.read_text("utf-8")
    assert "The values cannot be shown" in page
    assert "No logits were recorded" in page


def test_the_report_is_one_file_with_the_wrong_values(faulty, tmp_path):
    result = replace(faulty, notes=("<script>",), costs={"q8_0": 0.001})
    page = result.report(tmp_path / "out.html").path.read_text("utf-8")
    for words in ("did not pass", "KL 0.001 for q8_0", ">+0.5<", "&lt;b&gt;$x$", torch.__version__):
        assert words in page
    assert "<script" not in page
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert "blame" not in vars(result)
    with pytest.raises(llmlab.LlmlabError, match="folder does not exist"):
        result.report(tmp_path / "absent" / "out.html")
