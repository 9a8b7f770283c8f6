"""Calls of the ops of mixtures and hybrids, saved from a fault or an onset, and replayed."""

import pytest
import torch
from safetensors.torch import load_file

import llmlab
from llmlab.inspect import archive
from tests.support import random_ids, tiny, use

PROMPTS = ["a longer prompt", "hi"]
LAYOUT_OF = {
    **dict.fromkeys(("top_k", "router", "router_linear", "head_linear"), "deepseek_v3"),
    **dict.fromkeys(("expert_linear", "expert_sum", "clamped_swiglu", "attention"), "gpt_oss"),
    **dict.fromkeys(("conv", "delta_rule", "normalize", "sigmoid"), "qwen3_5"),
    **dict.fromkeys(("ssm_scan", "time_step", "decay", "gated_norm"), "nemotron_h"),
    "multiply": "lfm2",
    "gain": "gemma4",
}


def saved(op, folder, prompt=PROMPTS):
    """A call for which the backend "bad" is wrong."""
    model, right = tiny(LAYOUT_OF[op], dtype="float16"), llmlab.kernels.get(op)

    def kernel(*args, **options):
        out = right(*args, **options)
        return (out + 1) % 12 if op == "top_k" else out * 1.1

    def attention(q, k, v, sinks, **options):
        return kernel(q, k, v, sinks=sinks, **options)

    llmlab.kernels.register(op, "bad")(attention if op == "attention" else kernel)
    model.use_kernels("bad", op=op)
    llmlab.compare(model, prompt).first.save(path := folder / "call.safetensors")
    return path


@pytest.mark.parametrize("op", LAYOUT_OF)
def test_it_fails_on_the_faulty_kernel_and_passes_on_eager(op, tmp_path):
    path = saved(op, tmp_path)
    bad, good = llmlab.replay(path, "bad"), llmlab.replay(path)
    assert (bad.op, bad.passed, good.passed) == (op, False, True)
    torch.testing.assert_close(good.output.double(), good.expected, rtol=0.02, atol=0.02)


def test_a_decoding_call_has_the_state_that_it_was_given(tmp_path):
    model, right = tiny("qwen3_5"), llmlab.kernels.get("delta_rule")

    def kernel(q, k, v, decay, beta, state, next_state):
        out = right(q, k, v, decay, beta, state, next_state)
        next_state += 0.5 * state
        return out

    use(model, "delta_rule", kernel, 1)
    first = llmlab.compare(model, "hello", max_new_tokens=3, stop_at_eos=False).first
    assert (first.site, first.step) == ("blocks.1.delta.state", 1)
    first.save(path := tmp_path / "call.safetensors")
    assert "in the state that it leaves" in str(llmlab.replay(path, "bad"))
    assert llmlab.replay(path).passed
    tensors = load_file(path)
    assert tensors["state"].any()
    assert not tensors["next_state"].any()
    right(*(tensors[name] for name in ("q", "k", "v", "decay", "beta", "state", "next_state")))
    torch.testing.assert_close(tensors["next_state"], tensors["expected_state"].float())


def test_only_the_chosen_experts_are_kept_and_they_keep_their_numbers(tmp_path):
    tensors = load_file(saved("expert_linear", tmp_path, random_ids(1, 1)))
    kept = tensors["weight"].flatten(1).any(1).nonzero().flatten()
    assert kept.tolist() == sorted(tensors["chosen"].flatten().tolist())


@pytest.mark.parametrize(
    ("op", "name", "edit"),
    [
        ("expert_linear", "chosen", lambda x: x.index_fill(1, torch.tensor([5]), 99)),
        ("router", "chosen", lambda x: x.index_fill(1, torch.tensor([5]), -1)),
        ("ssm_scan", "next_state", lambda x: x[:1].clone()),
        ("ssm_scan", "next_state", lambda x: x.half()),
    ],
)
def test_arguments_that_a_kernel_could_not_take_are_refused(op, name, edit, tmp_path):
    with archive.reading(saved(op, tmp_path), "call") as (document, tensors):
        edited = tensors | {name: edit(tensors[name])}
    archive.write(tmp_path / "edited", "call", document, edited)
    with pytest.raises(llmlab.LlmlabError, match="damaged"):
        llmlab.replay(tmp_path / "edited")
