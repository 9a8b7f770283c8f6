"""What a pass asks of the device: how many ops, and how many waits."""

from typing import NamedTuple

import pytest

import llmlab
from llmlab.inspect.tracing import Tracing
from llmlab.models.sampling import Sampling
from llmlab.models.tiny import CONFIGS
from tests.support import load_config, tiny


class Cost(NamedTuple):
    ops: int
    waits: int
    launches: int


def costs(cards, step):
    """Of the prompt's pass, and of a decoding step after the one that records."""
    found = []
    for _ in range(3):
        with cards.counting():
            step()
        found.append(Cost(cards.ops.total(), cards.waits, cards.launches))
    return found[0], found[2]


def generating(cards, model, prompt="a"):
    run = model._run(prompt, 3, Sampling(stop_at_eos=False))
    return costs(cards, lambda: run.sample(run.forward()))


def tracing(cards, model, prompt="a", keep=None):
    run = model._run(prompt, 3, Sampling(stop_at_eos=False))
    return costs(cards, Tracing(model, prompt, run, keep).advance)


def blocks_of(tmp_path, layout, n_blocks):
    (folder := tmp_path / str(n_blocks)).mkdir()
    depth = {key: n_blocks for key in ("num_hidden_layers", "n_layer") if key in CONFIGS[layout]}
    return load_config(folder, CONFIGS[layout] | depth, placement="cuda:0", dtype="float16")


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "ops"), [("llama", 16), ("gpt2", 13), ("gemma3_text", 20)])
def test_generate_issues_at_most_20_ops_a_block(cards_with_kernels, layout, ops, tmp_path):
    cards = cards_with_kernels
    one, two = (generating(cards, blocks_of(tmp_path, layout, n))[1] for n in (1, 2))
    assert two.ops - one.ops == ops <= 20
    assert two.launches == one.launches  # all the blocks are one graph
    assert two.waits == 1  # for the logits


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["auto", "eager"])
def test_a_trace_adds_one_wait_and_few_ops(cards_with_kernels, attention, tmp_path):
    cards, model = cards_with_kernels, blocks_of(tmp_path, "llama", 2)
    model.use_kernels(attention, op="attention")
    llmlab.trace(model, "a")  # the first checks the statistics kernel
    plain = generating(cards, model)
    for keep in (None, ["embed", "*.resid_post", "logits"]):  # the second is the Lab's
        for traced, untraced in zip(tracing(cards, model, keep=keep), plain, strict=True):
            assert traced.ops <= 1.5 * untraced.ops
            assert (traced.waits, untraced.waits) == (2, 1)


def test_a_trace_waits_once_for_each_card_without_triton_too(cards):
    model = tiny(placement={"embed,0-1": "cuda:0", "2-,head": "cuda:1"})
    prompt = ["a", "bc"]
    assert [cost.waits for cost in generating(cards, model, prompt)] == [1, 1]
    assert [cost.waits for cost in tracing(cards, model, prompt, keep="*")] == [3, 3]


@pytest.mark.parametrize("layout", ["llama", "bloom"])
def test_sdpa_makes_one_mask_a_pass_and_takes_a_fused_kernel(cards, layout):
    model = tiny(layout, placement="cuda:0", kernels="sdpa")
    run = model._run(["a", "bc"], 2, Sampling())
    for _ in range(2):
        with cards.counting():
            run.sample(run.forward())
        assert cards.ops["arange"] == 1
        assert {op: n for op, n in cards.ops.items() if "sdpa" in op} == {"sdpa_fused": 4}
