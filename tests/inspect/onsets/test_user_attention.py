"""Verdicts inside attention kernels that are not written as `eager` is."""

import pytest
import torch

import llmlab
from llmlab import kernels
from tests.support import plant, tiny


def future(scores, diagonal=1):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(diagonal)


def reports_nothing_itself(q, k, v, *, scale, tap, diagonal=1):
    scores = q @ k.mT * scale
    return tap.softmax(scores.masked_fill(future(scores, diagonal), -torch.inf)) @ v


def masks_after_reporting(q, k, v, *, scale, tap):
    scores = tap("scores", q @ k.mT * scale)
    return tap.softmax(scores.masked_fill(future(scores, 0), -torch.inf)) @ v


def adds_its_mask(q, k, v, *, scale):
    scores = q @ k.mT * scale
    return (scores + future(scores) * torch.finfo(q.dtype).min).softmax(-1).to(v.dtype) @ v


def verdict(kernel, large_key=None):
    model = tiny("llama_mha", dtype="float16")
    kernels.register("attention", "mine")(kernel)
    model.use_kernels("mine", blocks=1)
    if large_key is None:
        return llmlab.trace(model, "hello").onset
    with (
        model.hook("blocks.1.attn.rot_q", plant((0, 2), 70)),
        model.hook("blocks.1.attn.rot_k", plant((0, 2, large_key), 70)),
    ):
        return llmlab.trace(model, "hello").onset


def test_an_overflow_before_the_softmax_is_not_the_softmaxs():
    onset = verdict(reports_nothing_itself, large_key=3)
    assert (onset.site, onset.backend, onset.token) == ("blocks.1.attn.scores", "mine", 3)
    assert (onset.cause, onset.value) == ("overflow", 78_400)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda q, k, v, *, scale, tap: reports_nothing_itself(
            q, k, v, scale=scale, tap=tap, diagonal=0
        ),
        masks_after_reporting,
    ],
)
def test_a_mask_that_is_off_by_one_is_the_attention_kernels_fault(kernel):
    onset = verdict(kernel)
    assert (onset.backend, onset.cause, onset.token) == ("mine", "kernel", 0)


def test_an_overflow_that_comes_through_an_added_mask_is_named():
    onset = verdict(adds_its_mask, large_key=3)
    assert (onset.token, onset.cause, onset.value) == (0, "overflow", 78_400)
    assert "masked key" in str(onset)
