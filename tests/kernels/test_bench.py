"""What `bench` runs and reports. Nothing here depends on how long a kernel takes."""

import dataclasses
import itertools
from types import SimpleNamespace

import pytest
import torch

import llmlab
from llmlab import LlmlabError, UnsupportedError, kernels
from llmlab.kernels import eager
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.kernels.timing import benching, clock
from llmlab.kernels.timing.well_known import well_known
from llmlab.kernels.timing.workloads import Usage, Workload, timed_cases
from tests.support import EVERY_FEATURE, GPT2, GRANITE, SMOLLM, tiny


@pytest.fixture(autouse=True)
def _one_round(monkeypatch):
    monkeypatch.setattr(benching, "_ROUNDS", 1)


def test_a_kernel_is_timed_beside_the_built_in_ones():
    kernels.register("attention", "mine")(lambda q, k, v: eager.attention(q, k, v))
    result = kernels.bench("mine", "attention", device="cpu", tokens=24)
    result.assert_passed()
    table = result.table
    assert table.backend.tolist() == ["mine", "eager", "sdpa", "numba"] * 2
    assert table.phase.tolist() == ["prefill"] * 4 + ["decoding"] * 4
    assert table["shape"].tolist() == [(1, 9, 24, 64)] * 4 + [(1, 9, 1, 64)] * 4
    assert table.seconds.notna().all()
    assert table[table.backend == "eager"].speedup.tolist() == [1, 1]
    for shown in (repr(result), result._repr_html_()):
        assert "mine attention on cpu in float32: right on 2 of 2 calls" in shown
        assert "SmolLM2-135M at 24 tokens" in shown
    assert len(repr(result).splitlines()) == 5
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.op = "add"


def test_a_wrong_result_gets_no_time():
    kernels.register("add", "<mine>")(lambda a, b: a + b if a.shape[1] == 1 else a - b)
    result = kernels.bench("<mine>", "add", device="cpu", tokens=4)
    own = result.table.query("backend == '<mine>'")
    assert own.outcome.tolist() == ["failed", "passed"]
    assert own.seconds.isna().tolist() == own.speedup.isna().tolist() == [True, False]
    assert "&lt;mine&gt; add" in result._repr_html_()
    with pytest.raises(AssertionError, match=r"(?s)wrong on 1 of 2 calls.*values are wrong"):
        result.assert_passed()


def test_a_kernel_cannot_win_by_reusing_its_output():
    kept = {}
    kernels.register("add", "mine")(
        lambda a, b: torch.add(a, b, out=kept.setdefault(a.shape, torch.empty_like(a)))
    )
    table = kernels.bench("mine", "add", device="cpu", tokens=4).table
    assert table.query("backend == 'mine'").seconds.isna().all()


def spying_on(op, calls):
    """A backend that notes the shapes and options of its calls."""

    def spy(*args, **options):
        shapes = tuple(tuple(arg.shape) for arg in args if isinstance(arg, torch.Tensor))
        values = tuple(v.shape if isinstance(v, torch.Tensor) else v for v in options.values())
        calls.add((shapes, tuple(sorted(zip(options, values, strict=True)))))
        return kernels.get(op)(*args, **options)

    def with_sinks(*args, sinks=None, **options):  # `**options` does not claim that one
        return spy(*args, sinks=sinks, **options)

    kernels.register(op, "spy")(with_sinks if op == "attention" else spy)


@pytest.mark.parametrize("layout", EVERY_FEATURE)
def test_it_makes_the_calls_that_the_model_makes(layout):
    model = tiny(layout, dtype="bfloat16", kernels="eager", placement={"head": "disk"})
    ran = set(llmlab.trace(model, "hi").stats.op) & set(KERNEL_OPS)
    for op in sorted(ran):
        spying_on(op, real := set())
        model.use_kernels("spy", op=op)
        model([1] * 6)
        model.generate([1] * 5, max_new_tokens=2, stop_at_eos=False)
        model.use_kernels("eager")
        spying_on(op, timed := set())
        result = kernels.bench("spy", op, model=model, tokens=6)
        assert set(result.table.outcome) <= {"passed", "not supported"}, result
        assert (result.model, result.dtype) == (model.name, "bfloat16")
        assert timed <= real
        decoding = {call for call in real if call[0][0][-2] == 1}
        assert decoding
        assert decoding < timed


@pytest.mark.parametrize(
    "op",
    [pytest.param(op, marks=[pytest.mark.full] * op.endswith("linear")) for op in KERNEL_OPS],
)
def test_every_op_has_well_known_shapes(op):
    result = kernels.bench("eager", op, device="cpu", tokens=3)
    assert set(result.table.outcome) == {"passed"}
    assert result.model == well_known(op).model


def test_a_stack_of_experts_that_is_too_large_is_cut_and_says_so():
    usage = Usage("moe.pre", ((1, 1, 7168), (1, 1, 8), (256, 2048, 7168), ()))
    (_, case), _ = timed_cases("expert_linear", Workload("large", (usage,)), 4, torch.half)
    assert (case.name, case.kv_heads, case.choices) == ("moe.pre (9 of the 256 experts)", 9, 8)


@pytest.mark.parametrize(
    ("name", "source", "count"),
    [
        pytest.param("SmolLM2-135M", SMOLLM, 8, marks=pytest.mark.slow),
        pytest.param("GPT-2", GPT2, 1, marks=pytest.mark.slow),
        pytest.param("Granite 3.1 1B-A400M", GRANITE, 4, marks=pytest.mark.full),
    ],
)
def test_the_well_known_shapes_are_those_of_the_published_models(name, source, count):
    model = llmlab.load(source, placement="disk")
    ops = [op for op in KERNEL_OPS if well_known(op).model == name]
    assert len(ops) == count
    for op in ops:
        theirs = model._workload_(op)
        expected, got = (
            [dataclasses.replace(case, name="") for _, case in timed_cases(op, w, 9, torch.half)]
            for w in (theirs, well_known(op))
        )
        assert got == expected


def test_the_dtype_is_one_that_the_kernel_has():
    kernels.register("add", "mine", dtypes="bfloat16")(torch.add)
    assert kernels.bench("mine", "add", device="cpu", tokens=2).dtype == "bfloat16"
    with pytest.raises(UnsupportedError, match="runs only in bfloat16"):
        kernels.bench("mine", "add", dtype="float32")


def test_a_built_in_kernel_that_lacks_an_option_says_so():
    gemma = tiny("gemma2")
    result = kernels.bench("numba", "attention", model=gemma, tokens=4)
    assert result.passed
    assert "sdpa lacks the option softcap" in repr(result)
    with pytest.raises(UnsupportedError, match="lacks the option softcap"):
        kernels.bench("sdpa", "attention", model=gemma)


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        (["auto", "add"], {}, "Name the backend"),
        (["sdpa", "add"], {}, "no add kernel"),
        (["eager", None], {}, "Unknown op"),
        ([["eager"], "add"], {}, "Unknown backend"),
        (["eager", "add"], {"model": "gpt2"}, "llmlab.load"),
        (["eager", "add"], {"model": llmlab.Model}, "llmlab.load"),
        (["eager", "add"], {"tokens": 0}, "tokens must be"),
        (["eager", "add"], {"dtype": "int8"}, "Unknown dtype"),
        (["eager", "add"], {"device": "cuda:63"}, "This machine has"),
    ],
)
def test_bad_requests(args, options, words):
    with pytest.raises(LlmlabError, match=words):
        kernels.bench(*args, **options)


def test_an_op_that_the_model_lacks(model):
    with pytest.raises(LlmlabError, match="does not run layer_norm"):
        kernels.bench("eager", "layer_norm", model=model)


def test_the_clock_skips_the_warm_up_and_stops_at_its_budget(monkeypatch):
    now, costs = [0.0], {"a": iter([100, 100, 1, 9, 2]), "b": itertools.repeat(4)}
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    runs = {name: lambda c=cost: now.insert(0, now[0] + next(c)) for name, cost in costs.items()}
    assert clock.medians(runs, torch.device("cpu"), rounds=30, budget=1) == {
        "a": (2, 2),
        "b": (4, 4),
    }
