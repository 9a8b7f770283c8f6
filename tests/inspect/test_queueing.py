"""Off the host, a trace reads results once for each pass. Simulated devices take the same path."""

import pytest
import torch
from pandas.testing import assert_frame_equal
from torch.overrides import TorchFunctionMode

import llmlab
from tests.support import edit_weight, tiny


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
