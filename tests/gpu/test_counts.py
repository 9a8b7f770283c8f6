"""What a pass asks of the device: how many ops, and how many waits."""

from itertools import pairwise
from typing import NamedTuple

import pytest
from torch.utils._pytree import tree_leaves

import llmlab
from llmlab.inspect.tracing.tracing import Tracing
from llmlab.models.forward.dispatch import Pass
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import engine_of, start_run
from llmlab.models.tiny_configs import CONFIGS
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.support import DENSE_LAYOUTS, load_config, tiny

PADDED = ["a", "a long one"]  # the second is longer than the tiny models' windows


class Cost(NamedTuple):
    ops: int
    waits: int


def costs(cards, step):
    """Of the prompt's pass, and of a decoding step."""
    found = []
    for _ in range(2):
        with cards.counting():
            step()
        found.append(Cost(cards.ops.total(), cards.waits))
    return found


def generating(cards, model, prompt="a"):
    run = start_run(model, prompt, 2, Sampling(stop_at_eos=False))
    return costs(cards, lambda: run.sample(run.forward(run.next_batch())))


def tracing(cards, model, prompt="a", keep=None):
    run = start_run(model, prompt, 2, Sampling(stop_at_eos=False))
    return costs(cards, Tracing(model, prompt, run, keep).advance)


def blocks_of(tmp_path, layout, n_blocks):
    (folder := tmp_path / str(n_blocks)).mkdir()
    depth = {key: n_blocks for key in ("num_hidden_layers", "n_layer") if key in CONFIGS[layout]}
    return load_config(folder, CONFIGS[layout] | depth, placement="cuda:0", dtype="float16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "ops"), [("llama", 16), ("gpt2", 13), ("gemma2", 18), ("gemma3_text", 20)]
)
def test_the_ops_that_generate_issues_for_a_block(cards_with_kernels, layout, ops, tmp_path):
    cards = cards_with_kernels
    one, two = (generating(cards, blocks_of(tmp_path, layout, n))[1] for n in (1, 2))
    assert two.ops - one.ops == ops
    assert two.waits == 1  # for the logits


def ops_by_block(cards, monkeypatch, model, prompt, n_passes):
    """For each pass. Tables that all blocks share, such as the rotary ones, are left out."""
    marks, enter, found = [], Pass.enter, []

    def marking(whole, unit):
        marks.append(cards.ops.total() - len(tree_leaves(whole.tables)))
        return enter(whole, unit)

    monkeypatch.setattr(Pass, "enter", marking)
    run = start_run(model, prompt, n_passes, Sampling(stop_at_eos=False))
    for _ in range(n_passes):
        marks.clear()
        run.sample(run.forward(run.next_batch()))
        found.append([after - before for before, after in pairwise(marks[1:])])
        assert len(found[-1]) == engine_of(model).spec.n_blocks
    return found


@pytest.mark.full
@pytest.mark.parametrize("layout", [*DENSE_LAYOUTS, "ministral3"])
def test_no_dense_block_takes_more_than_20_ops(cards_with_kernels, layout, monkeypatch):
    model = tiny(layout, placement="cuda:0", dtype="float16")
    prompt, token = ops_by_block(cards_with_kernels, monkeypatch, model, PADDED, 2)
    assert max(token) <= 20
    assert prompt == [ops + 2 for ops in token]  # it zeroes the padding's keys and values


@pytest.mark.full
@pytest.mark.parametrize(
    ("layout", "ops"),
    [
        ("qwen3_5", {2: 21}),
        ("deepseek_v2", {0: 25}),
        ("deepseek_v3", {0: 27}),
        ("gemma4", {0: 41, 1: 45, 2: 35, 3: 29}),
    ],
)
def test_blocks_with_more_than_ordinary_attention(cards_with_kernels, layout, ops, monkeypatch):
    """Those that have attention and no experts, by block."""
    model = tiny(layout, placement="cuda:0", dtype="float16")
    _, token = ops_by_block(cards_with_kernels, monkeypatch, model, PADDED, 2)
    assert {block: token[block] for block in ops} == ops


@pytest.mark.full
def test_nor_when_the_keys_are_split_and_a_window_moves(cards_with_kernels, monkeypatch, tmp_path):
    from llmlab.kernels.triton.kernels import decode

    config = CONFIGS["gemma3_text"] | {"sliding_window": 96, "num_hidden_layers": 3}
    model = load_config(tmp_path, config, placement="cuda:0", dtype="float16")
    splits, launcher = [], type(decode).__getitem__

    def noting(kernel, grid):
        splits.extend(grid[2:])
        return launcher(kernel, grid)

    monkeypatch.setattr(type(decode), "__getitem__", noting)
    # A window of 96 has six spare slots, so its cache moves at the seventh token.
    found = ops_by_block(cards_with_kernels, monkeypatch, model, "a" * 200, 9)
    assert found == [[20] * 3] * 9
    assert splits == [3, 3, 4] * 8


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


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("layout", ["llama", "gpt2"])
def test_a_trace_is_cheap_without_triton_too(cards, layout, attention):
    model = tiny(layout, placement="cuda:0", dtype="float16", kernels=attention)
    for traced, untraced in zip(
        tracing(cards, model, "abc"), generating(cards, model, "abc"), strict=True
    ):
        assert traced.ops <= 2.5 * untraced.ops


def test_a_trace_waits_once_for_each_card_without_triton_too(cards):
    model = tiny(placement={"embed,0-1": "cuda:0", "2-,head": "cuda:1"})
    prompt = ["a", "bc"]
    assert [cost.waits for cost in generating(cards, model, prompt)] == [1, 1]
    assert [cost.waits for cost in tracing(cards, model, prompt, keep="*")] == [3, 3]


def test_the_waits_of_experts_apart_from_their_block(cards):
    model = tiny("granitemoe", placement="cuda:0", kernels="eager")
    waits = {}
    for where in (None, "cpu", "disk", "cpu->cuda:0"):
        model.place({"*.experts": where})
        waits[where] = generating(cards, model)[1].waits
    by_block = {where: (count - 1) / 4 for where, count in waits.items()}  # one is for the logits
    assert by_block == {None: 3, "cpu": 3, "disk": 4, "cpu->cuda:0": 7}


@pytest.mark.parametrize(
    ("weights", "cache"), [("q8_0", "q4_0"), ("q5_1", "fp8"), ("nvfp4", "q8_0"), ("fp8", "float16")]
)
def test_the_waits_of_packed_weights_and_caches(cards, weights, cache):
    model = tiny(placement="cuda:0", kernels="eager")
    model.quantize(weights, "0", tensors="*attn*")
    model.quantize(weights, "embed,head")
    model.cast_cache(cache, "0")
    assert generating(cards, model)[1].waits == 1
    # fp8 saturates and stays finite, so a trace stops to read that block's keys and values.
    assert tracing(cards, model)[1].waits == (9 if cache == "fp8" else 2)


@pytest.mark.full
def test_auto_takes_tritons_linear_for_packed_units_alone(cards_with_kernels, tmp_path):
    cards, model = cards_with_kernels, blocks_of(tmp_path, "llama", 2)
    dense = generating(cards, model)[1]
    assert set(model.kernels.linear) == {"", "eager"}
    model.quantize("fp8", 1)
    assert list(model.kernels.linear) == ["", "eager", "triton", "eager"]
    assert generating(cards, model)[1] == dense
    assert cards.ops["linear"] == 7
    file = convert(checkpoint(tmp_path)).quantise("Q4_0", "blk.2.").write(tmp_path / "a.gguf")
    chosen = llmlab.load(file, placement="cuda:0", dtype="float16").kernels.linear
    assert list(chosen[chosen == "triton"].index) == [2]


@pytest.mark.parametrize("layout", ["llama", "bloom"])
def test_sdpa_makes_one_mask_a_pass_and_takes_a_fused_kernel(cards, layout):
    model = tiny(layout, placement="cuda:0", kernels="sdpa")
    run = start_run(model, ["a", "bc"], 2, Sampling())
    for _ in range(2):
        with cards.counting():
            run.sample(run.forward(run.next_batch()))
        assert cards.ops["arange"] == 1
        assert {op: n for op, n in cards.ops.items() if "sdpa" in op} == {"sdpa_fused": 4}
