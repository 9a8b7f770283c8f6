import pytest
import torch

import llmlab
from llmlab import KernelError, LlmlabError, SimulatedDevice, UnsupportedError, kernels
from llmlab.models.forward.dispatch import UnitPass
from tests.support import plant


@pytest.fixture
def t4():
    return SimulatedDevice("t4", "4MiB")


def test_it_runs_out_of_memory_and_recovers(model, t4):
    model.place(t4)
    used = t4.used
    assert used == sum(weight.nbytes for weight in model.weights.values())
    with pytest.raises(llmlab.OutOfMemoryError, match=r"t4 \(simulated\) is out of memory") as held:
        model.generate("x" * 1000)
    assert held.value.__traceback__  # as a notebook holds it
    assert t4.used == used
    assert model.generate("hi", max_new_tokens=2).token_ids
    assert t4.used == used
    assert t4.peak <= t4.memory


def test_it_refuses_a_tensor_that_was_not_transferred(model, t4, monkeypatch):
    model.place({"1": t4})
    stash = []
    with (
        model.hook("blocks.1.ln1", lambda x, site: stash.append(x)),
        model.hook("blocks.2.ln1", lambda x, site: stash[0]),
        pytest.raises(LlmlabError, match=r"on t4 \(simulated\), and was not transferred"),
    ):
        model("hi")
    monkeypatch.setattr(UnitPass, "receive", lambda self, x: x)
    with pytest.raises(KernelError, match=r"blocks\.1\.ln1.*not on t4 \(simulated\)"):
        model("hi")


def test_no_float16_to_float16_copy(half):
    old = SimulatedDevice("old", "1GiB", lacks=[("copy", "fp16")])
    half.place(old)  # nothing is transferred
    with pytest.raises(UnsupportedError, match="lacks a float16-to-float16 copy") as caught:
        half.place({"head": "cpu"})
    assert caught.value.op == "copy"
    half.cast("float32", "head")
    half.place({"head": "cpu"})
    assert half("hi").isfinite().all()


@pytest.mark.parametrize("lack", ["rope", torch.float16, ("attention", "float16"), "linear:half"])
def test_what_it_lacks_is_refused(half, lack):
    with pytest.raises(UnsupportedError, match=r"block 2.*old \(simulated\) lacks"):
        half.place({2: SimulatedDevice("old", "1GiB", lacks=[lack])})


def test_it_is_called_simulated_wherever_it_is_shown(model, t4):
    model.place({"1": t4})
    with model.hook("blocks.1.ln1", plant((0, 0, 0), torch.nan)):
        run = llmlab.trace(model, "hi")
    plan = llmlab.plan(model.path, memory=[t4], context=8)
    assert model.placement[1] == run.onset.device == "t4"
    shown = [model, model.placement, model.settings, run.onset, plan, model.placement._repr_html_()]
    split = llmlab.widgets.DeviceSplit(model)
    split.wait()
    split.close()
    for thing in (*shown, plan._repr_html_(), split._shown["memories"]):
        assert "t4 (simulated)" in str(thing)
    for table in (run.stats, run.costs):
        assert table.simulated.tolist() == (table.device == "t4").tolist()
    assert run.transfers.simulated.all()
    assert plan.usage.simulated.all()


def test_running_its_cell_again_takes_over_from_the_old_one(model, t4):
    model.place({"0-1": t4})
    used, again = t4.used, SimulatedDevice("t4", "4MiB")
    model.place({"0": again})
    model.apply(llmlab.Settings.from_json(model.settings.to_json()))
    assert (t4.used, again.used) == (0, used)
    with pytest.raises(LlmlabError, match="same name"):
        model.place({"0": SimulatedDevice("t4", "8MiB")})


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        (("cuda:0", 1), {}, "real device"),
        (("a->b", 1), {}, "plain name"),
        (("t4", "lots"), {}, "not a size"),
        (("t4", -1), {}, "not a size"),
        (("t4", 1), {"lacks": ["cpy"]}, "Did you mean 'copy'"),
    ],
)
def test_bad_devices(args, options, words):
    with pytest.raises(LlmlabError, match=words):
        SimulatedDevice(*args, **options)


@pytest.mark.parametrize(
    ("corrupt", "token", "count"),
    [
        (lambda dst: dst.zero_(), 0, 5 * 96),
        (lambda dst: dst[:, 3:, 64:].zero_(), 3, 2 * 32),
        (lambda dst: dst[0, 2, 7:8].view(torch.int16)[:1].bitwise_xor_(1), 2, 1),  # the last bit
        (lambda dst: dst[0, 4, 0].fill_(torch.nan), 4, 1),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_copy_that_corrupts_is_an_onset(model, t4, corrupt, token, count, dtype):
    kernels.register("copy", "faulty")(lambda src, dst: corrupt(dst.copy_(src)))
    model.place({"2-": t4})
    model.cast(dtype, "2-")
    model.use_kernels("faulty", blocks=2)
    (onset,) = llmlab.trace(model, "hello").onsets
    assert (onset.site, onset.kind, onset.cause) == ("blocks.2.transfer", "changed", "transfer")
    assert (onset.token, onset.count, onset.backend, onset.absorbed) == (
        token,
        count,
        "faulty",
        False,
    )


def test_transfers_and_costs_are_measured(model, t4):
    model.place({"1": t4, "2": "disk", "3": ("cpu", t4)})
    model.cast("float16", "head")
    run = llmlab.trace(model, "hello", max_new_tokens=2)
    first = run.transfers[run.transfers.step == 0]
    assert first.source.tolist() == ["cpu", "t4", "disk", "cpu->t4"]
    assert first.bytes.tolist() == [5 * 96 * 4] * 3 + [5 * 96 * 2]
    assert (run.transfers.seconds > 0).all()
    costs = run.costs
    assert costs.resident_bytes[1] == costs.resident_bytes[3] == t4.used
    assert costs.resident_bytes[2] == 0
    assert costs.cache_bytes.tolist() == [0, *[2 * 2 * 7 * 16 * 4] * 4, 0]
    assert (costs.compute_seconds > 0).all()
    assert list(costs.index[costs.read_seconds > 0]) == [2]
    assert list(costs.index[costs.transfer_seconds > 0]) == [1, 2, 3, "head"]
