"""The Lab checks each run's numbers, and is green only if they were checked and are right."""

import threading
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest
import torch

import llmlab
from llmlab.inspect.comparing.checking import Checking
from llmlab.inspect.tracing.trace import trace_record
from llmlab.kernels import eager
from llmlab.widgets.findings import findings_of
from llmlab.widgets.judgement import outcome
from tests.support import UP, overflow_qk, use
from tests.widgets.page import act, fetch, paused_at, send, verdict_of


def wrong_rope(x, cos, sin):
    return eager.rope(x, cos, sin, interleaved=True)


@pytest.fixture
def lab_of(make):
    """A Lab on a short run, whose verdicts are all kept in `lab.said`."""

    def lab_of(model):
        lab = make("Lab", model, "hello")
        act(lab._run, "ask", typed={"max_new_tokens": "3"}, now=True)
        lab.said = []
        lab._verdict.observe(lambda change: lab.said.append(change.new), "_shown")
        return lab

    return lab_of


@contextmanager
def check_paused(monkeypatch, after=2):
    """Gives a function that returns once a check has judged so many units. It goes on at exit."""
    units, reached, go, advance = count(), threading.Event(), threading.Event(), Checking.advance

    def paused(self):
        if next(units) == after:
            reached.set()
            while not go.wait(0.01):
                self._pause()
        advance(self)

    monkeypatch.setattr(Checking, "advance", paused)
    try:
        yield lambda: reached.wait(60)
    finally:
        go.set()


def test_the_picture_and_the_trace_do_not_wait_for_the_check(model, make, monkeypatch):
    with check_paused(monkeypatch) as reached:
        lab = make("Lab", model, "hello")
        assert reached()
        assert len(lab.trace.token_ids) == 16
        assert lab._map._shown["map"]["n_tokens"] == 20
        shown = lab._verdict._shown
        assert (shown["mood"], shown["label"]) == ("none", "Finite, not yet checked")
        assert "not yet checked" in fetch(lab._export, "file", kind="report")[1].decode()
    shown = verdict_of(lab)
    assert (shown["mood"], shown["label"], shown["checking"]) == ("good", "Checked", None)
    assert "20 tokens" in shown["sentence"]


def test_a_wrong_kernel_is_named_ringed_exported_and_taken_back(half, lab_of):
    lab = lab_of(half)
    assert lab.wait()
    lab.said.clear()
    use(half, "rope", wrong_rope, 2)
    fault = llmlab.compare(half, "hello").first
    shown = verdict_of(lab)
    assert (shown["mood"], shown["label"], shown["sentence"]) == ("bad", "Kernel fault", str(fault))
    assert "good" not in [state["mood"] for state in lab.said]
    spot = lab._map._shown["map"]["fault"]
    assert (spot["depth"], spot["token"], spot["site"]) == (3, fault.token, "blocks.2.attn.rot_q")
    assert "Wrong at blocks.2.attn.rot_q" in lab._still()

    shown = act(lab._map, "metric", metric="error")
    errors = np.frombuffer(shown["map"]["values"], "<f4").reshape(6, -1)
    assert errors[:3].max() < 0.01 < errors[3, 1:].min()
    assert lab._export._shown["on_map"] == "error"
    assert fetch(lab._export, "picture", name="error", file_type="png")[0].endswith("error.png")

    fix = act(lab._verdict, "repair")["fix"]
    assert fix["calls"] == ['model.use_kernels("eager", op="rope", blocks="2")']
    assert 'It holds for "hello" (5 tokens) and 3 new tokens' in fix["notes"][1]
    assert fix["notes"][2].startswith("Headroom left")
    report = fetch(lab._export, "file", kind="report")[1].decode()
    assert "All finite" not in report
    assert "It takes back a faulty kernel" in report
    act(lab._verdict, "pin")
    act(lab._verdict, "apply")
    shown = verdict_of(lab)
    assert (shown["label"], lab._map._shown["map"]["fault"]) == ("Checked", None)
    results = [row["verdict"] for row in shown["against"]["rows"]]
    assert results == ["wrong at blocks.2.attn.rot_q", "checked"]
    findings = findings_of(lab._bench, trace_record(lab.trace))
    assert (findings.mood, findings.of_baseline.verdict) == ("good", str(fault))


def test_a_change_cancels_the_check_whose_result_cannot_pass_for_the_next(
    model, lab_of, monkeypatch
):
    lab = lab_of(model)
    assert lab.wait()
    llmlab.kernels.register("rope", "bad")(wrong_rope)
    with check_paused(monkeypatch) as reached:
        act(lab._run, "ask", typed={}, now=True)
        assert reached()
        cancelled, lab.said[:] = lab._bench.check, []
        act(lab._kernels, "choose", row="rope", first=4, last=4, name="bad")
        assert lab.trace.settings == model.settings
    assert verdict_of(lab)["label"] == "Kernel fault"
    assert not cancelled.done
    assert "good" not in [state["mood"] for state in lab.said]


def test_checking_can_be_switched_off_and_on(model, make, monkeypatch):
    with check_paused(monkeypatch) as reached:
        lab = make("Lab", model)
        assert reached()
        act(lab._verdict, "check", on=False)
        shown = verdict_of(lab)
    assert (shown["mood"], shown["label"]) == ("none", "Finite, not checked")
    assert "Check each run" in lab._map._shown["no_errors"]
    act(lab._verdict, "check", on=True)
    assert verdict_of(lab)["mood"] == "good"


def test_a_check_that_fails_is_no_all_clear_and_can_be_tried_again(model, lab_of):
    lab, calls = lab_of(model), count()
    use(model, "add", lambda a, b: a + b if next(calls) != 6 else 1 / 0, 1)  # the run makes six
    shown = verdict_of(lab)
    assert (shown["mood"], shown["label"]) == ("doubt", "Finite, not checked")
    assert "ZeroDivisionError" in shown["sentence"]
    assert len(lab.trace.token_ids) == 3
    act(lab._verdict, "check", on=True)
    assert verdict_of(lab)["mood"] == "good"


def test_a_check_that_fails_after_finding_a_fault_says_both(model, lab_of):
    calls = count()
    use(model, "rope", wrong_rope, 0)
    lab = lab_of(model)
    assert lab.wait()
    use(model, "add", lambda a, b: a + b if next(calls) != 6 else 1 / 0, 2)  # the run makes six
    shown = verdict_of(lab)
    assert shown["sentence"].startswith("Wrong at blocks.0.attn.rot_q")
    assert shown["notes"][0].startswith("The check failed, so there may be other faults.")
    assert "ZeroDivisionError" in shown["notes"][0]


def test_a_run_that_loses_its_node_is_not_put_down_to_a_kernel(model, lab_of):
    def lose_node(x, site):
        raise llmlab.NodeError("The Ray node 'a' has died.", "a")

    lab = lab_of(model)
    act(lab._verdict, "pin")
    with model.hook("logits", lose_node):
        assert verdict_of(lab)["label"] == "No verdict"
        assert outcome(trace_record(lab.trace), None) == "cut short"


def test_a_kernel_that_was_wrong_only_in_the_run_is_no_all_clear(model, lab_of):
    lab, calls = lab_of(model), count()
    use(model, "add", lambda a, b: (a + b) * (1.05 if next(calls) == 3 else 1), 1)
    shown = verdict_of(lab)
    assert (shown["mood"], shown["label"]) == ("doubt", "Does not repeat")
    assert "blocks.1.resid_post" in shown["sentence"]
    assert act(lab._verdict, "repair")["fix"]["summary"].startswith("No proposal")


def test_a_large_kl_with_no_faulty_op_is_no_all_clear(model, lab_of):
    model.weights["lm_head.weight"] += 30  # all logits move alike, to where bfloat16 is coarse
    model.cast("bfloat16")
    whole = llmlab.compare(model, "hello", max_new_tokens=3)
    assert whole.first is None
    shown = verdict_of(lab_of(model))
    assert (shown["mood"], shown["label"]) == ("doubt", "Far from float32")
    assert shown["sentence"].startswith(f"KL {whole.kl:.2g} from float32")


def test_a_hook_that_changes_a_value_is_named_and_one_that_reads_is_not(model, lab_of):
    lab = lab_of(model)
    with model.hook("blocks.1.mlp.post", lambda x, site: x * 1.01):
        assert verdict_of(lab)["label"] == "Changed by a hook"
        assert act(lab._verdict, "repair")["fix"]["summary"].startswith("No proposal")
    with model.hook("blocks.1.mlp.post", lambda x, site: None):
        assert verdict_of(lab)["label"] == "Checked"


def test_an_all_clear_says_that_edited_weights_are_not_checked(model, lab_of):
    model.weights[UP] *= 2
    assert "model.weights" in verdict_of(lab_of(model))["notes"][0]


def test_a_sampled_run_is_checked_on_its_own_tokens(model, lab_of):
    lab = lab_of(model)
    act(lab._run, "ask", typed={"temperature": "5", "seed": "1"}, now=True)
    sampled = lab.trace.token_ids[0]
    assert sampled not in [*model.generate("hello", max_new_tokens=3).token_ids, *b"hello"]
    embedding = model.weights["model.embed_tokens.weight"][sampled]
    use(model, "add", lambda a, b: (a + b) * (1.1 if torch.equal(b[0, -1], embedding) else 1), 0)
    assert "blocks.0.resid_mid, step 1, token 5" in verdict_of(lab)["sentence"]
    assert act(lab._verdict, "repair")["fix"]["notes"][1].count("sampled with seed 1") == 1


@pytest.mark.parametrize(("before", "after", "step"), [("eager", "bad", 2), ("bad", "eager", 0)])
def test_each_step_is_checked_under_the_settings_that_it_had(model, lab_of, before, after, step):
    llmlab.kernels.register("rope", "bad")(wrong_rope)
    model.use_kernels(before, op="rope", blocks=1)
    lab = lab_of(model)
    with paused_at(model, 1) as reached:
        send(lab._run, "ask", typed={}, now=True)
        assert reached()
        send(lab._kernels, "choose", row="rope", first=2, last=2, name=after)
    shown = verdict_of(lab)
    assert shown["sentence"].startswith(f"Wrong at blocks.1.attn.rot_q, step {step}")
    assert "The settings changed at token 6" in shown["notes"][-1]


def test_a_fault_before_an_overflow_is_shown_beside_it(half, lab_of):
    overflow_qk(half.weights, 2, 300)
    lab = lab_of(half)
    assert (verdict_of(lab)["label"], verdict_of(lab)["notes"]) == ("Overflow", [])
    use(half, "rope", wrong_rope, 0)
    assert verdict_of(lab)["notes"][0].startswith("Also: Wrong at blocks.0.attn.rot_q")
    shown = lab._map._shown["map"]
    assert (shown["onset"]["depth"], shown["fault"]["depth"]) == (3, 1)


def test_a_run_panel_alone_checks_nothing_until_a_verdict_joins(model, make):
    panel = make("RunPanel", model)
    assert panel.wait()
    assert panel._hub.check is None
    verdict = make("Verdict", model)
    assert verdict_of(verdict)["mood"] == "good"
    assert verdict._shown["model"] == model.name
