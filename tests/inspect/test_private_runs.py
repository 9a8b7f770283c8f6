"""Runs outside the live model's own passes are as well guarded as those."""

import pytest
import torch

import llmlab
from llmlab import kernels


def test_autocast_changes_no_verdict(model):
    with torch.autocast("cpu"):
        fix = llmlab.repair(model, "hi", progress=False)
        report = kernels.check("eager", "linear", dtype="float32", device="cpu")
    assert (fix.found, fix.changes) == (True, [])
    assert report.passed


@pytest.mark.parametrize("run", [llmlab.Model.__call__, llmlab.repair], ids=["live", "private"])
def test_a_weight_that_an_interrupted_kernel_changed_is_read_again(model, run):
    @kernels.register("rms_norm", "mine")
    def interrupted(x, weight, eps):
        weight.add_(1)
        raise KeyboardInterrupt

    expected = model("hi")
    model.use_kernels("mine")
    with pytest.raises(KeyboardInterrupt):
        run(model, "hi")
    model.use_kernels("eager")
    assert torch.equal(model("hi"), expected)
