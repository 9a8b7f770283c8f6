"""Off the host, a trace reads results once for each pass. Simulated devices take the same path."""

import pytest
import torch
from pandas.testing import assert_frame_equal
from torch.overrides import TorchFunctionMode

import llmlab
from llmlab.inspect.tracing import stacked
from tests.support import edit_weight, plant, tiny


class CountReads(TorchFunctionMode):
    """Counts the calls that would make a GPU wait."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        reads = ("cpu", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__")
        self.count += getattr(func, "__name__", "") in reads
        return func(*args, **(kwargs or {}))


def test_reads_grow_neither_with_units_nor_with_sites():
    model = tiny(kernels="eager", placement=llmlab.SimulatedDevice("t4", "1GiB"))
    with CountReads() as reads:
        run = llmlab.trace(model, ["hi", "hello"])
    assert len(run.stats) == 79
    assert reads.count == 1 + 3  # the pass, and the prompt's own ids and masks


@pytest.mark.parametrize("layout", ["deepseek_v3", "qwen3_5_moe"])
def test_routing_and_states_add_no_reads(layout):
    def added_by_a_trace(layout):
        model = tiny(layout, kernels="eager", placement=llmlab.SimulatedDevice("t4", "1GiB"))
        with CountReads() as plain:
            model.generate(["hi", "hello"], max_new_tokens=2)
        with CountReads() as traced:
            llmlab.trace(model, ["hi", "hello"], max_new_tokens=2)
        return traced.count - plain.count

    assert added_by_a_trace(layout) == added_by_a_trace("llama")


@pytest.mark.parametrize("fault", [None, "self_attn.k_proj", "mlp.up_proj"])
def test_queued_and_immediate_traces_agree(half, fault):
    if fault:
        edit_weight(half, f"model.layers.2.{fault}.weight", 5, 60_000.0)
    expected = llmlab.trace(half, ["hi", "hello"], max_new_tokens=3, keep="*")
    half.place(llmlab.SimulatedDevice("t4", "1GiB"))
    run = llmlab.trace(half, ["hi", "hello"], max_new_tokens=3, keep="*")
    columns = ["step", "site", "absmax", "rms", "nan", "inf"]
    assert_frame_equal(run.stats[columns], expected.stats[columns])
    assert [str(onset) for onset in run.onsets] == [
        str(o).replace("cpu", "t4 (simulated)") for o in expected.onsets
    ]
    assert bool(run.onsets) == bool(fault)
    torch.testing.assert_close(run["logits"], expected["logits"], equal_nan=True)


@pytest.mark.parametrize("layout", ["gemma2", "bloom"])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_they_agree_on_extreme_values_taken_a_few_tokens_at_a_time(layout, scale, monkeypatch):
    monkeypatch.setattr(stacked, "CHUNK", 3000)
    model, runs = tiny(layout, kernels="eager"), []
    for where in ("cpu", llmlab.SimulatedDevice("t4", "1GiB")):
        model.place(where)
        with model.hook("logits", lambda x, site: x * scale):
            runs.append(llmlab.trace(model, ["hi", "nine long"], max_new_tokens=2))
    for site in model.sites:
        ours, theirs = (vars(run.by_token(site)) for run in runs)
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("site", "value", "onset"),
    [
        ("qk", torch.nan, False),
        ("scores", torch.inf, True),
        ("scores", -torch.inf, False),
        ("pattern", torch.nan, True),
    ],
)
def test_a_masked_cell_counts_only_once_it_can_do_harm(site, value, onset):
    model = tiny(kernels="eager", placement=llmlab.SimulatedDevice("t4", "1GiB"))
    with model.hook(f"blocks.1.attn.{site}", plant((0, 2, 1, 3), value)):
        found = llmlab.trace(model, "hello").onset
    assert (found and found.site) == (f"blocks.1.attn.{site}" if onset else None)
