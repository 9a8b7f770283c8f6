"""The ops of a mixture: how a choice is made and judged, and what the conformance check catches."""

from itertools import combinations

import pytest
import torch

from llmlab import KernelError, UnsupportedError, kernels
from llmlab.kernels import eager
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.rounding import Precision
from llmlab.kernels.ops.expert_linear import expert_linear
from llmlab.kernels.ops.expert_sum import expert_sum
from llmlab.kernels.ops.router import router
from llmlab.kernels.ops.top_k import is_possible, top_k
from tests.support import assert_logits_match, tiny

pytestmark = pytest.mark.usefixtures("short_cases")
GROUPED = {"score": "sigmoid", "groups": 4, "kept_groups": 2, "group_best": 2}


def possible(logits, chosen, dtype=torch.float32, doubt=0.0, bias=None, **options):
    call = OpCall("top_k", (torch.tensor([[logits]]), bias, len(chosen)), options, dtype)
    given = torch.tensor([[chosen]], dtype=torch.float32)
    return bool(is_possible(call, slice(None), Precision.of(dtype), given, doubt))


def test_nan_is_chosen_first_and_a_tie_goes_to_the_lowest():
    logits = torch.tensor([[[1.0, 2.0, torch.nan, 2.0, 2.0]]])
    assert top_k(logits, None, 3).tolist() == [[[2, 1, 3]]]


def test_the_bias_changes_the_choice_and_not_the_weights():
    logits, bias = torch.tensor([[[0.0, 1.0, 2.0]]]), torch.tensor([0.5, 0.0, 0.0])
    chosen = top_k(logits, bias, 2, score="sigmoid")
    assert chosen.tolist() == [[[0, 2]]]
    torch.testing.assert_close(
        router(logits, chosen, None, score="sigmoid"), logits[..., ::2].sigmoid()
    )


def test_an_expert_outside_the_kept_groups_is_never_chosen_even_at_negative_scores():
    logits, bias = torch.tensor([[[3.0, 3, 2, 2, 9, -9, 0, 0]]]), torch.full((8,), -5.0)
    assert top_k(logits, bias, 4, **GROUPED).tolist() == [[[0, 1, 2, 3]]]


def test_a_choice_is_judged_by_its_margin():
    logits = [2.0, 1.0, 1.004, -1.0]
    assert possible(logits, [2, 0])
    assert not possible(logits, [0, 1])
    assert possible(logits, [0, 1], torch.bfloat16)
    assert possible(logits, [0, 1], doubt=0.003)
    assert not possible(logits, [0, 3], torch.bfloat16)
    for malformed in ([0, 0], [0, 4], [0, -1], [0, 1.5], [0, torch.nan]):
        assert not possible(logits, malformed, torch.bfloat16)


@pytest.mark.parametrize(
    "options", [{}, {"score": "sigmoid"}, GROUPED, {**GROUPED, "group_best": 1}]
)
def test_the_possible_choices_are_those_that_small_changes_give(options):
    generator = torch.Generator().manual_seed(0)
    logits, bias = (
        torch.randn(1, 40, 8, generator=generator),
        torch.randn(8, generator=generator) / 9,
    )
    call, p = (
        OpCall("top_k", (logits, bias, 2), options, torch.float32),
        Precision.of(torch.float32),
    )
    every = [torch.tensor(pair).float().expand(1, 40, 2) for pair in combinations(range(8), 2)]
    assert (sum(is_possible(call, slice(None), p, each) for each in every) == 1).all()
    for _ in range(50):
        moved = logits + 0.05 * torch.randn(logits.shape, generator=generator).sign()
        assert is_possible(call, slice(None), p, top_k(moved, bias, 2, **options), 0.1).all()


def by_gathering(x, chosen, weight, bias):
    index = chosen.long().mT
    out = (weight[index].float() @ (x if x.ndim == 4 else x[:, None]).float()[..., None])[..., 0]
    return (out if bias is None else out + bias[index]).to(x.dtype)


def by_masking(x, chosen, weight, bias):
    """Runs every expert, and multiplies by zero those that were not chosen."""
    each = [by_gathering(x, torch.full_like(chosen, e), weight, bias) for e in range(len(weight))]
    return sum(out * (chosen.mT[..., None] == e) for e, out in enumerate(each))


def one_at_a_time(x, weights):
    return sum(x[:, i] * weights[..., i, None].to(x.dtype) for i in range(x.shape[1]))


def unsorted(logits, bias, k, **options):
    return top_k(logits, bias, k, **options).flip(-1)


RIGHT = {"expert_linear": by_gathering, "expert_sum": one_at_a_time, "top_k": unsorted}


@pytest.mark.parametrize("op", RIGHT)
def test_a_right_kernel_of_another_kind_passes_the_check_and_runs(op):
    kernels.register(op, "mine")(RIGHT[op])
    report = kernels.check("mine", device="cpu")
    assert report.passed, report
    model = tiny("deepseek_v3", kernels="eager")
    expected = model("hello")
    model.use_kernels("mine")
    assert_logits_match(model("hello"), expected)


def test_a_choice_made_on_rounded_scores_passes_the_check():
    @kernels.register("top_k", "mine")
    def rounded(logits, bias, k):
        scores = logits.softmax(-1) + (0 if bias is None else bias.to(logits.dtype))
        return scores.topk(k).indices.float()

    assert kernels.check("mine", device="cpu").passed


WRONG = {
    "no bias": ("top_k", lambda x, bias, k, **o: top_k(x, None, k, **o)),
    "no groups": ("top_k", lambda x, b, k, **o: top_k(x, b, k, score=o["score"])),
    "best of a group": ("top_k", lambda x, b, k, **o: top_k(x, b, k, **o | {"group_best": 1})),
    "always softmax": ("top_k", lambda x, b, k, **o: top_k(x, b, k, **o | {"score": "softmax"})),
    "one twice": ("top_k", lambda *a, **o: top_k(*a, **o)[..., :1].expand(-1, -1, a[2]).clone()),
    "magnitudes": ("top_k", lambda x, *a, **o: top_k(x.abs(), *a, **o)),
    "not renormalised": ("router", lambda *a, **o: router(*a, **o | {"renormalise": False})),
    "not scaled": ("router", lambda *a, **o: router(*a, **o | {"scale": 1.0})),
    "reads every expert": ("expert_linear", by_masking),
    "eight-bit numbers": ("expert_linear", lambda x, c, *a: expert_linear(x, c % 256, *a)),
    "last one dropped": ("expert_sum", lambda x, w: expert_sum(x[:, :7], w[..., :7])),
    "in half precision": ("router_linear", lambda x, w: (x @ w.to(x.dtype).T).float()),
}


@pytest.mark.parametrize("bug", WRONG)
def test_the_check_fails_a_wrong_kernel(bug):
    op, kernel = WRONG[bug]
    kernels.register(op, "mine")(kernel)
    failures = kernels.check("mine", dtype="bfloat16", device="cpu").failures
    assert failures
    assert "values are wrong" in failures[0].detail


def test_a_number_that_is_no_experts_never_reaches_the_weights():
    kernels.register("top_k", "mine")(lambda *args, **options: top_k(*args, **options) + 8)
    with pytest.raises(KernelError, match=r"blocks.0.moe.chosen.*the experts are 0 to 7"):
        tiny("granitemoe", kernels="mine")("hi")


def test_an_attention_kernel_must_name_sinks_to_get_them():
    kernels.register("attention", "any")(lambda *args, **options: eager.attention(*args, **options))
    with pytest.raises(UnsupportedError, match="lacks the option sinks"):
        tiny("gpt_oss", kernels="any")

    @kernels.register("attention", "named")
    def named(q, k, v, *, sinks, **options):
        return eager.attention(q, k, v, sinks=sinks, **options)

    assert_logits_match(tiny("gpt_oss", kernels="named")("hi"), tiny("gpt_oss")("hi"))
