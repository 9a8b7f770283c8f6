"""Mixtures, hybrids and latent attention against transformers, on checkpoints that it saved."""

import pytest
import torch
import transformers

import llmlab
from llmlab.models.model import engine_of
from tests.models.architecture.cases import CASES
from tests.models.oracle import build_random, check_steps_against, reference
from tests.support import (
    BANANA,
    GRANITE,
    assert_logits_match,
    editing_tensors,
    load,
    random_ids,
    tiny,
)

TOKENS = 70  # more than the 64 of the delta rule's chunk


@pytest.mark.parametrize("case", CASES)
def test_tiny_models_match_transformers(case, tmp_path):
    oracle = build_random(*CASES[case])
    oracle.save_pretrained(tmp_path)
    check_steps_against(oracle, load(tmp_path), random_ids(2, TOKENS, 101), 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "case", ["olmoe", "gpt_oss", "qwen3_5", "lfm2", "nemotron_h", "gemma4-experts"]
)
def test_the_first_norm_rounds_as_it_does_in_transformers(case, dtype, tmp_path):
    """Some families round before they multiply by the weight, and some after."""
    build_random(*CASES[case]).to(dtype).save_pretrained(tmp_path)
    block = reference(tmp_path, dtype).model.layers[0]
    [theirs] = [
        module
        for name, module in block.named_children()
        if name in ("input_layernorm", "operator_norm", "norm")
    ]
    model = load(tmp_path, kernels="eager", dtype=dtype)
    run = llmlab.trace(model, random_ids(1, 17, 101), keep=["embed", "blocks.0.ln1"])
    assert torch.equal(run["blocks.0.ln1"], theirs(run["embed"]))


@pytest.mark.parametrize("layout", ["granitemoe", "gpt_oss", "nemotron_h", "granitemoehybrid"])
def test_eager_overflows_where_transformers_does(layout):
    """The first q·k is 100,000: too much for float16 until it is scaled."""
    model, ids = tiny(layout, kernels="eager", dtype="float16"), random_ids(1, 1)
    assert model(ids).isfinite().all()
    block = next(i for i, each in enumerate(engine_of(model).spec.blocks) if each.attention)
    largest = llmlab.trace(model, ids).by_token(f"blocks.{block}.attn.qk").absmax.item()
    with editing_tensors(model.path) as tensors:
        for name, tensor in tensors.items():
            if f"layers.{block}." in name and (".q_proj." in name or ".k_proj." in name):
                tensor *= (100_000 / largest) ** 0.5
    survives = layout == "gpt_oss"  # its score is -inf, and the sink takes the whole softmax
    model = load(model.path, kernels="eager", dtype="float16")
    assert bool(reference(model.path, torch.float16)(ids).logits.isfinite().all()) == survives
    assert bool(model(ids).isfinite().all()) == survives
    scores = f"blocks.{block}.attn.qk"
    assert llmlab.trace(model, ids, keep=scores)[scores].isinf().any()


@pytest.mark.full
def test_granites_published_weights_match_transformers():
    model = load(GRANITE, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    for text in (BANANA, " naïve 香蕉 🍌\n\nno.12345", "a  1<|end_of_text|>"):
        assert model.tokenizer.encode(text) == tokenizer(text).input_ids
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ids = model.tokenizer.encode_chat(messages)
    assert ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids

    check_steps_against(reference(GRANITE), model, torch.tensor([ids]), 3, ("eager", "numba"))
    assert_logits_match(model(["Hello", BANANA])[1:], model(BANANA))
