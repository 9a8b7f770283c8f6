"""Over a long prompt, generation runs the head on the last token only."""

import pytest
import torch

import llmlab
from llmlab.models.forward import head
from llmlab.models.generation.run import Run
from llmlab.models.tiny_configs import CONFIGS
from tests.support import DTYPES, assert_logits_match, load_config, random_ids, tiny, use

PROMPTS = ["a prompt of some length, so that the product is the BLAS's", "short"]


@pytest.fixture
def sampled(monkeypatch):
    """The logits that each step sampled from. Every prompt here counts as long."""
    seen, sample = [], Run.sample
    monkeypatch.setattr(head, "MANY_LOGITS", 0)
    monkeypatch.setattr(Run, "sample", lambda run, x: seen.append(x.clone()) or sample(run, x))
    return seen


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kernels", ["eager", "auto"])
@pytest.mark.parametrize("layout", ["gpt2", "gemma2", "granite"])  # plain, capped and scaled logits
def test_watching_does_not_change_the_last_tokens_bits(sampled, layout, kernels, dtype):
    model = tiny(layout, kernels=kernels, dtype=dtype)
    for prompt in (PROMPTS, PROMPTS[0]):
        model.generate(prompt, max_new_tokens=1)
        last, shapes = sampled.pop(), []
        assert last.shape[1] == 1
        run = llmlab.trace(model, prompt, max_new_tokens=1, keep="logits")
        with model.hook(["ln_final", "logits"], lambda x, _, to=shapes: to.append(x.shape[1])):
            model.generate(prompt, max_new_tokens=1)
        assert shapes == [len(PROMPTS[0])] * 2
        for whole in (sampled.pop(), sampled.pop(), run["logits"], model(prompt)):
            assert torch.equal(whole[:, -1:], last)


def test_the_logits_are_those_of_one_product_and_every_tool_agrees(model, request):
    expected = model(PROMPTS[0])
    request.getfixturevalue("sampled")
    assert_logits_match(model(PROMPTS[0]), expected)
    assert llmlab.compare(model, PROMPTS, max_new_tokens=2).passed
    assert llmlab.zoom(model, llmlab.trace(model, PROMPTS), "head").differs is None


def test_a_users_kernel_gets_the_whole_prompt_in_one_call(model, sampled):
    tokens, linear = [], llmlab.kernels.get("linear")
    use(model, "linear", lambda x, w, bias: tokens.append(x.shape[1]) or linear(x, w, bias), "head")
    model.generate("Hello", max_new_tokens=2, stop_at_eos=False)
    assert tokens == [5, 1]


def test_a_large_vocabulary_takes_no_memory_for_the_prompts_logits(tmp_path):
    config = CONFIGS["llama"] | {"vocab_size": 256_000, "hidden_size": 24, "num_hidden_layers": 1}
    device = llmlab.SimulatedDevice("small", "128MiB")  # all the logits would take 1.9 GiB
    model = load_config(tmp_path, config, dtype="bfloat16", placement=device)
    made = model.generate(random_ids(2, 2000), max_new_tokens=2, stop_at_eos=False)
    assert [len(each.token_ids) for each in made] == [2, 2]
