import io
import sys
from types import SimpleNamespace

import pytest
import tqdm

import llmlab
from llmlab import progress
from tests.support import load


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown_by(action, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    action()
    return sys.stderr.getvalue()


def test_long_loads_moves_casts_and_audits_show_progress(model, monkeypatch):
    everything, t4 = len(model.weights), llmlab.SimulatedDevice("t4", "1GiB")
    monkeypatch.setattr(progress, "_DELAY", -1)
    for action, label, total in [
        (lambda: load(model.path), "weights", everything),
        (lambda: model.place({1: t4}), "weights", 9),
        (lambda: model.cast("half", "0-1"), "weights", 18),
        (lambda: llmlab.audit(model), "audit", everything),
    ]:
        shown = shown_by(action, monkeypatch)
        assert f"{label}:" in shown
        assert f"0/{total} " in shown


UNITS = ["the embed unit", "block 0", "block 1", "block 2", "block 3", "the head unit"]
TWO_PASSES = [f"step {step}, {unit}" for step in (0, 1) for unit in UNITS]


@pytest.fixture
def counted(monkeypatch):
    """The words of each piece of work, by its line's label and total."""
    lines = {}

    class Bar(tqdm.tqdm):
        def __init__(self, desc, total, **options):
            super().__init__(disable=True)
            self.words = lines.setdefault((desc, total), [])

        def set_postfix_str(self, words, refresh):
            self.words.append(words)

    monkeypatch.setattr(tqdm, "tqdm", Bar)
    monkeypatch.setattr(progress, "_DELAY", -1)
    return lines


def test_compare_blame_and_headroom_count_each_unit_once(half, counted):
    half.cast("float32", "2-")  # so that some units start with a transfer
    counted.clear()
    with half.hook("blocks.*.resid_pre", lambda x, site: None):
        assert len(llmlab.compare(half, "hi", max_new_tokens=2).blame) == len(UNITS)
        llmlab.headroom(half, "hi")
    assert counted == {
        ("compare", 12): [f"step {step}, {unit}" for unit in UNITS for step in (0, 1)],
        ("blame", 7): ["as it is", *UNITS],
        ("headroom", 6): TWO_PASSES[:6],
    }


def test_a_survey_does_not_show_its_comparisons(model, counted):
    survey = llmlab.survey(model, dtypes="float32", kernels="eager")
    assert [cell.status for cell in survey.cells] == ["ok"]
    assert "compare" not in dict(counted.keys())


def test_quick_ones_show_nothing(model, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 1e6)
    assert shown_by(lambda: load(model.path).cast("half"), monkeypatch) == ""


def test_in_a_notebook_a_line_or_a_download_is_text_that_goes_at_the_end(monkeypatch):
    shown = []

    def display(bundle, **options):
        shown.append(bundle)
        return SimpleNamespace(update=display)

    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(kernel=None))
    monkeypatch.setattr("IPython.display.display", display)
    monkeypatch.setattr(progress, "_DELAY", -1)
    with progress.progress_line("work", " items", total=2) as tick:
        tick("one")
        assert shown[-1]["text/plain"].startswith("work:")
    assert shown[-1] == {"text/plain": ""}
    with progress.download_options()["tqdm_class"](desc="file", total=9, position=1, leave=True):
        assert shown[-1]["text/plain"].startswith("file:")
    assert shown[-1] == {"text/plain": ""}
