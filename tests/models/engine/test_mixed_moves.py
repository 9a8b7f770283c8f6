"""Mixtures, hybrids and Gemma 4 across devices and dtypes."""

import random

import pytest
import torch

import llmlab
from llmlab import OutOfMemoryError, SimulatedDevice
from llmlab.models.model import engine_of
from llmlab.placement.placement import experts_of
from tests.models.engine.test_moves import UNITS, assert_moves_change_no_bit, streamed_logits
from tests.support import DTYPES, MIXED_LAYOUTS, random_ids, tiny, use


def expert_bytes(model, block):
    params = engine_of(model).store.params[block].values()
    return sum(4 * param.numel for param in params if param.routed)


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_moves_never_change_the_numbers(layout, backend):
    def play(devices):
        model = tiny(layout, kernels=backend)
        casts, moves = random.Random(layout + backend), random.Random(backend + layout)
        parts = [f"{block}.experts" for block in experts_of(model.placement)]

        def step(_):
            if casts.random() < 0.4:
                model.cast(casts.choice(DTYPES), casts.choice([0, 1, "2-", "1-,head", "embed"]))
            if devices:
                model.place({unit: moves.choice(devices) for unit in moves.sample(UNITS, 3)})
                model.place({part: moves.choice([*devices, None]) for part in parts})

        step(None)
        return streamed_logits(model, step)

    assert_moves_change_no_bit(play)


def test_experts_rest_and_compute_on_their_own_device():
    model, a, b = tiny("gpt_oss"), SimulatedDevice("a", "1GiB"), SimulatedDevice("b", "1GiB")
    expected, experts = model("hi"), expert_bytes(model, 1)
    whole = model.place({1: a}).bytes
    move = model.place({"1.experts": b})
    assert (move.units, move.bytes) == (["1.experts"], experts)
    assert repr(move).startswith("Moved 1.experts: ")
    assert (a.used, b.used) == (whole - experts, experts)

    on_b = []
    with model.hook("blocks.1.*", lambda x, site: on_b.append(site) if b.holds(x) else None):
        assert torch.equal(model("hi"), expected)
    assert on_b == [f"blocks.1.moe.{name}" for name in ("pre", "pre_linear", "post", "out")]

    move = model.place({1: "cpu"})
    assert (move.units, move.bytes, b.used) == ([1], whole - experts, experts)
    move = model.place({1: a, "1.experts": None})
    assert (move.units, move.bytes, a.used, b.used) == ([1, "1.experts"], whole, whole, 0)


def test_each_device_must_have_only_the_ops_that_run_there():
    model = tiny("deepseek_v3")
    no_experts = SimulatedDevice("a", "1GiB", lacks=["expert_linear"])
    no_attention = SimulatedDevice("b", "1GiB", lacks=["attention", "linear"])
    expected = model("hi")
    with pytest.raises(llmlab.UnsupportedError, match=r"experts of block \d: a .* expert_linear"):
        model.place(no_experts)
    model.place({"*": no_experts, "*.experts": no_attention})
    assert torch.equal(model("hi"), expected)
    with pytest.raises(llmlab.UnsupportedError, match=r"between block \d and its experts"):
        model.place({"*.experts": SimulatedDevice("c", "1GiB", lacks=[("copy", "float32")])})


def test_a_users_kernel_runs_on_both_sides():
    model, device, seen = tiny("deepseek_v3"), SimulatedDevice("a", "1GiB"), []

    def activation(x, gate, *, kind):
        seen.append((x.ndim, device.holds(x)))
        return llmlab.kernels.get("activation")(x, gate, kind=kind)

    use(model, "activation", activation, 3)
    model.place({"3.experts": device})
    model("hi")
    assert seen == [(4, True), (3, False)]  # the routed experts, and then the shared one


@pytest.mark.parametrize("layout", ["qwen3_5_moe", "nemotron_h", "lfm2_moe"])
def test_recurrent_state_moves_with_its_block_and_stays_float32(layout):
    model, device = tiny(layout), SimulatedDevice("a", "1GiB")
    engine = engine_of(model)
    block = next(name for name, unit in engine.program.units.items() if unit.outline.carried)
    stream = model.stream("hello", max_new_tokens=4, stop_at_eos=False)
    next(stream)
    state = engine.cache_bytes()[block]
    assert model.place({block: device}).bytes == device.used == engine.held()[device] + state
    model.cast("float16", block)
    assert device.used - engine.held()[device] == state > 0
    assert len(list(stream)) == 3
    assert device.used == engine.held()[device]


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("from_the_end", [1, 4, 9, 20])  # the 8 tensors of the state come last
def test_a_failed_move_leaves_the_state_and_the_experts(monkeypatch, from_the_end, error):
    model = tiny("qwen3_5_moe")
    a, b = SimulatedDevice("a", "1GiB"), SimulatedDevice("b", "1GiB")
    model.place({0: a})
    _, expected = streamed_logits(model, lambda index: None)
    calls, empty = iter(range(10**6)), SimulatedDevice.empty
    nth = len(engine_of(model).store.params[0]) + 8 - from_the_end

    def failing(device, *args):
        if next(calls) == nth:
            raise error("out of memory")
        return empty(device, *args)

    def attempt(index):
        if index == 3:
            before, used = model.settings, a.used
            with monkeypatch.context() as patch:
                patch.setattr(SimulatedDevice, "empty", failing)
                with pytest.raises(error if error is KeyboardInterrupt else OutOfMemoryError):
                    model.apply(before.with_placement({0: b}).with_dtype("bfloat16", 0))
            assert (model.settings, a.used, b.used) == (before, used, 0)

    assert torch.equal(streamed_logits(model, attempt)[1], expected)


@pytest.mark.parametrize("boundary", [1, 2, 3])
def test_gemma_4s_shared_keys_and_inputs_cross_a_boundary(boundary):
    model, ids = tiny("gemma4", kernels="eager"), random_ids(2, 12)
    options = {"max_new_tokens": 4, "keep": "logits", "stop_at_eos": False}
    expected = llmlab.trace(model, ids, **options)["logits"]
    model.place({f"{boundary}-": SimulatedDevice("a", "1GiB")})
    assert torch.equal(llmlab.trace(model, ids, **options)["logits"], expected)
    model.cast("float16", f"{boundary}-")
    rounded = llmlab.trace(model, ids, **options)["logits"][:, :12]
    assert 0 < (rounded - expected[:, :12]).abs().max() < 0.05 * expected.abs().max()
