"""Judging a finished run, as the Lab and `repair` do. Its decoding passes are judged together."""

import math
from itertools import count

import numpy as np
import pytest
import torch

import llmlab
from llmlab.inspect.comparing import checking
from llmlab.inspect.comparing.checking import Checking
from llmlab.inspect.records.baseline import OUTPUTS
from llmlab.inspect.tracing.trace import trace_record
from llmlab.kernels import eager
from llmlab.models.tiny_configs import CONFIGS
from llmlab.placement.memory import Memory
from tests.support import LAYOUTS, LONGROPE, load_config, plant, tiny, use

RUN = {"max_new_tokens": 6, "stop_at_eos": False}


def check_of(model, trace):
    work = Checking.of(model, trace_record(trace), lambda: None)
    while not work.check.done:
        work.advance()
    return work.check


def checked(model, keep=OUTPUTS, **options):
    return check_of(model, llmlab.trace(model, "hello", keep=keep, **RUN | options))


def assert_agrees_with_compare(model, **options):
    check, whole = checked(model, **options), llmlab.compare(model, "hello", **RUN | options)
    assert (check.faults, check.differs, whole.first) == ([], None, None)
    assert check.kls == pytest.approx(whole.positions.kl.tolist(), rel=0.05, abs=1e-9)
    errors = np.concatenate([step.values for step in check.errors], -1)
    assert errors[-1] == pytest.approx(whole.by_token("logits").total.numpy(), rel=0.05)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sound_run_has_no_fault_and_the_errors_that_compare_finds(layout):
    assert_agrees_with_compare(tiny(layout, dtype="float16", kernels="eager"))


@pytest.mark.slow
def test_a_run_in_native_code_repeats():
    assert_agrees_with_compare(tiny(dtype="float16", kernels="numba"))


@pytest.mark.parametrize(
    "config",
    [
        LONGROPE,
        CONFIGS["llama"]
        | {"max_position_embeddings": 8, "rope_scaling": {"type": "dynamic", "factor": 4}},
    ],
)
def test_tables_that_depend_on_the_length_raise_no_alarm(config, tmp_path):
    check = checked(load_config(tmp_path, config, kernels="eager"), max_new_tokens=12)
    assert (check.faults, check.differs, len(check.kls)) == ([], None, 16)
    assert check.kl < 1e-9


def test_a_sampled_run_is_judged_on_its_own_tokens_over_several_windows(half, monkeypatch):
    monkeypatch.setattr(checking, "_MOST_MERGED", 2)
    half.place({1: llmlab.SimulatedDevice("t4", "1GiB"), 2: "disk"})
    assert_agrees_with_compare(half, temperature=2.0, seed=5)


@pytest.mark.parametrize("op", ["linear", "rms_norm", "rope", "softmax", "activation", "add"])
def test_a_kernel_that_is_wrong_only_in_decoding_is_found(half, op):
    right = llmlab.kernels.get(op)
    use(half, op, lambda x, *rest: right(x, *rest) * (1.1 if x.shape[-2] == 1 else 1), 2)
    (fault,) = checked(half).faults
    first = llmlab.compare(half, "hello", **RUN).first
    assert (fault.site, fault.op, fault.step, fault.token) == (first.site, op, 1, 5)


def test_attention_that_goes_wrong_at_one_length_is_found_at_that_step(model):
    def attention(q, k, v, scale=None):
        return eager.attention(q, k, v.flip(2) if k.shape[2] == 8 else v, scale=scale)

    use(model, "attention", attention, 1)
    (fault,) = checked(model).faults
    assert (fault.site, fault.step, fault.token, fault.count) == ("blocks.1.attn.z", 3, 7, 1)
    assert fault.own == pytest.approx(llmlab.compare(model, "hello", **RUN).first.own)
    assert str(fault).startswith("Wrong at blocks.1.attn.z, step 3, token 7 ")


@pytest.mark.parametrize("factor", [1, 1.1])
def test_attention_that_reports_its_scores_only_sometimes_is_judged_as_fused(model, factor):
    def attention(q, k, v, scale=None, tap=None):
        if k.shape[2] % 2:
            return eager.attention(q, k, v, scale=scale, tap=tap)
        return eager.attention(q, k, v, scale=scale) * factor

    use(model, "attention", attention, 1)
    assert [f.site for f in checked(model).faults] == ["blocks.1.attn.z"] * (factor != 1)


def test_a_hook_does_not_cover_for_a_later_kernel(model):
    use(model, "add", lambda a, b: a + 1.01 * b, 3)
    with model.hook("blocks.0.mlp.post", lambda x, site: x.mul_(2)):
        faults = checked(model).faults
    assert [(f.block, f.cause) for f in faults] == [(0, "hook"), (3, "kernel")]


@pytest.mark.parametrize("keep", [OUTPUTS, None])
def test_a_fault_that_does_not_come_again_is_noticed(model, keep):
    calls = count()
    use(model, "add", lambda a, b: (a + b) * (1.01 if next(calls) == 7 else 1), 2)
    check = checked(model, keep)
    assert (check.faults, check.differs) == ([], "blocks.2.resid_post")


def test_a_run_that_is_not_finite_has_an_infinite_kl(model):
    with model.hook("blocks.1.ln1", plant((0, 2, 0), torch.nan)):
        check = checked(model)
    assert (check.kl, check.differs, check.faults[0].cause) == (math.inf, None, "hook")


def test_between_two_units_it_holds_nothing_on_a_device(model):
    model.place(device := llmlab.SimulatedDevice("t4", "1GiB"))
    work = Checking.of(model, trace_record(llmlab.trace(model, "hello", **RUN)), lambda: None)
    before = device.used
    while not work.check.done:
        work.advance()
        assert device.used == before


def test_it_is_refused_if_ram_is_short(model, monkeypatch):
    trace = llmlab.trace(model, "hello")
    monkeypatch.setattr(Memory, "available", lambda self: 1000)
    with pytest.raises(llmlab.OutOfMemoryError, match="The check would take about"):
        check_of(model, trace)
