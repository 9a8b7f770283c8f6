"""Diagnosis on published weights."""

import pytest
import torch
import transformers

import llmlab
from tests.inspect.campaign import register_rewrites
from tests.support import BANANA, DTYPES, GPT2, LAYOUTS, PYTHIA, SMOLLM, load, random_ids, tiny, use

pytestmark = pytest.mark.slow


@pytest.mark.full
@pytest.mark.parametrize("name", [GPT2, SMOLLM, PYTHIA])
def test_no_false_alarm(name):
    register_rewrites()
    model = load(name)
    for dtype in DTYPES:
        model.cast(dtype)
        for backend, new_tokens in (("eager", 0), ("sdpa", 2), ("other", 0)):
            model.apply(model.settings.with_kernels("auto").with_kernels(backend))
            first = llmlab.compare(model, ["Hi", BANANA], max_new_tokens=new_tokens).first
            if (name, dtype, backend) == (PYTHIA, "float16", "eager"):
                assert (first.site, first.cause) == ("blocks.5.attn.qk", "overflow")
            else:
                assert first is None


def test_pythia_in_float16_needs_only_attention_swaps():
    model = load(PYTHIA, dtype="float16", kernels="eager")
    room = llmlab.headroom(model, BANANA)
    over = room[room.used > 1]
    assert over[over.site.str.endswith("attn.qk")].block.tolist() == [5, 6, 8, 9, 10, 11]
    assert over[~over.site.str.endswith("attn.qk")].site.tolist() == [
        "blocks.10.attn.scores",  # an eighth of that product, and still too large
        "blocks.11.attn.scores",
    ]
    fix = llmlab.repair(model, BANANA)
    (change,) = fix.changes
    assert repr(change) == 'model.use_kernels("sdpa", op="attention", blocks="5-6,8-11")'
    assert fix.extra_bytes == 0
    assert fix.kl < 0.05


@pytest.mark.full
def test_pythia_in_bfloat16_needs_a_wider_head():
    model = load(PYTHIA, dtype="bfloat16", kernels="sdpa")
    assert list(map(repr, llmlab.repair(model, BANANA).changes)) == [
        'model.cast("float32", blocks="head")'
    ]
    model.use_kernels("eager")  # the figures below are for PyTorch's own kernels
    model.use_kernels("sdpa")
    result = llmlab.compare(model, BANANA)
    assert (result.first, result.kl) == (None, pytest.approx(0.49, abs=0.05))
    assert result.blame.index[0] == "head"
    fix = llmlab.repair(model, BANANA)
    assert list(map(repr, fix.changes)) == ['model.cast("float32", blocks="head")']
    assert fix.extra_bytes == 2 * 768 * (50_304 + 2)
    # What is left depends on the order in which this CPU adds, so it is worked out here.
    model.apply(fix.settings)
    ours = model(BANANA).double().log_softmax(-1)
    true = load(PYTHIA, dtype="float32", kernels="eager")(BANANA).double().log_softmax(-1)
    assert fix.kl == pytest.approx(float((true.exp() * (true - ours)).sum(-1).mean()), rel=1e-4)
    assert fix.kl < result.kl / 20


def test_smollms_huge_first_token_hides_nothing():
    model = load(SMOLLM, dtype="float16")
    assert llmlab.headroom(model, BANANA).used.max() == pytest.approx(0.37, abs=0.01)
    assert llmlab.audit(model).problems == ()
    use(model, "add", lambda a, b: torch.cat([(a + b)[:, :-1], (a + b)[:, -1:] * 1.021], 1), 20)
    first = llmlab.compare(model, BANANA).first
    assert (first.site, first.token) == ("blocks.20.resid_mid", 9)


def watch_generate(name, prompts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype="float16", attn_implementation="eager"
    )
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt", padding=isinstance(prompt, list))
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        plain = model.generate(**inputs, **options).logits
        with llmlab.watch(model) as run:
            logits = model.generate(**inputs, **options).logits
        torch.testing.assert_close(logits, plain, rtol=0, atol=0, equal_nan=True)
        yield run


def test_watch_finds_pythias_overflows_in_transformers():
    banana, hello = (run.onset for run in watch_generate(PYTHIA, [BANANA, "Hello"]))
    assert str(banana) == (
        "+inf at gpt_neox.layers.5.attention, step 0, token 9, head 6, matmul on cpu: "
        "about 69,400 exceeds float16's 65,504"
    )
    assert (hello.site, hello.kind, hello.head) == ("gpt_neox.layers.8.attention", "-inf", 1)


def test_watch_is_not_fooled_by_smollms_masks():
    for run in watch_generate(SMOLLM, [BANANA, ["Hi", BANANA]]):
        assert (run.onsets, run.steps, run._verdict()) == ([], 3, "All finite")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_watch_on_every_family(layout):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny(layout).path, dtype="float16", attn_implementation="eager"
    )
    inputs = {"input_ids": random_ids(2, 7), "attention_mask": torch.ones(2, 7).long().triu(0)}
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0}
    with llmlab.watch(model) as run:
        model.generate(**inputs, **options)
    assert run._verdict() == "All finite"
    assert run.stats.absmax.max() < 1e4  # no mask constant

    path, block = next((p, m) for p, m in model.named_modules() if p.endswith(".2"))
    calls = []

    def overflow_later(module, args):
        calls.append(None)
        return (args[0] * 6e4 * 6e4, *args[1:]) if len(calls) == 3 else None

    block.register_forward_pre_hook(overflow_later)
    with llmlab.watch(model) as run:
        model.generate(**inputs, **options)
    assert (run.onset.site, run.onset.step, run.onset.token) == (path, 2, 8)
