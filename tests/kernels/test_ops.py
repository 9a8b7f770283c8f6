"""What each op's file says about it must agree with itself."""

import pytest
import torch

from llmlab.dtypes import DTYPES
from llmlab.kernels import registry
from llmlab.kernels.conformance.inputs import make_inputs
from llmlab.kernels.conformance.running import run_case
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.rounding import Precision
from llmlab.kernels.ops import OPS

WITH_CASES = [name for name, op in OPS.items() if op.cases]


@pytest.mark.parametrize("name", [name for name in WITH_CASES if name in registry.FIXED])
def test_an_op_that_cannot_be_swapped_passes_its_own_cases(name):
    cases = [case for case in OPS[name].cases if case.layout != "far"]
    kernel, cpu = registry.FIXED[name], torch.device("cpu")
    results = [run_case(kernel, case, dtype, cpu) for case in cases for dtype in DTYPES.values()]
    assert [result for result in results if result.outcome != "passed"] == []


@pytest.mark.parametrize("name", WITH_CASES)
def test_the_rule_and_the_partial_run_give_the_definitions_values(name):
    op = OPS[name]
    for case in (case for case in op.cases if not case.plant and not case.long):
        args, options = make_inputs(case, torch.float64)
        call = OpCall(name, tuple(args), options, torch.float64)
        if case.source:  # it is meant to start from a narrower dtype
            continue
        expected = op.definition(*args, **options)
        assert expected.shape == op.shape_for(args)
        last = slice(-1, None)
        torch.testing.assert_close(op.plain(call, last), expected[..., last, :])
        truth = op.rule(call, slice(None), Precision.of(torch.float32))
        torch.testing.assert_close(truth.value, expected)


def test_zero_padding_is_exact_and_clears_nan():
    op, padding = OPS["zero_padding"], torch.tensor([True, False]).view(1, 1, 2, 1)
    x = torch.tensor([torch.nan, 3.0]).view(1, 1, 2, 1)
    truth = op.rule(OpCall(op.name, (x, padding), {}, x.dtype), slice(None), Precision.of(x.dtype))
    assert op.definition(x, padding).flatten().tolist() == truth.value.flatten().tolist() == [0, 3]
