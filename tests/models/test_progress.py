import io
import sys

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


def test_quick_ones_show_nothing(model, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY", 1e6)
    assert shown_by(lambda: load(model.path).cast("half"), monkeypatch) == ""
