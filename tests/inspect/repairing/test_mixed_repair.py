"""Repairs of mixtures and hybrids."""

import pytest

import llmlab
from tests.support import tiny, use


def test_an_overflow_in_an_expert_is_repaired_by_a_cast():
    model = tiny("qwen3_moe", kernels="eager", dtype="float16")
    expert = llmlab.trace(model, "hello").routing.query("block == 3").expert.iloc[0]
    name = f"model.layers.3.mlp.experts.{expert}.{{}}_proj.weight"
    for part, factor in (("gate", 1000), ("up", 1000), ("down", 1e-6)):
        model.weights[name.format(part)] *= factor
    assert llmlab.trace(model, "hello").onset.expert == expert
    fix = llmlab.repair(model, "hello", max_new_tokens=2)
    assert [(change.blocks, change.dtype) for change in fix.changes] == [("3", "bfloat16")]
    model.apply(fix.settings)
    assert llmlab.trace(model, "hello", max_new_tokens=2).onset is None


@pytest.mark.parametrize(
    ("layout", "op", "block"),
    [
        ("deepseek_v3", "router", 2),
        ("qwen3_5", "delta_rule", 1),
        ("nemotron_h", "ssm_scan", 0),
        ("gemma4", "normalize", 1),
    ],
)
def test_a_wrong_kernel_of_a_new_op_is_swapped_out(layout, op, block):
    model, right = tiny(layout, kernels="eager"), llmlab.kernels.get(op)
    use(model, op, lambda *args, **options: -right(*args, **options), block)
    fix = llmlab.repair(model, "hello", max_new_tokens=2)
    assert [(change.blocks, change.op) for change in fix.changes] == [(str(block), op)]
