"""`watch` on small random models of transformers, healthy and with planted faults."""

import contextlib
import math
import random

import pytest
import torch
import transformers as hf

import llmlab
from tests.inspect.watching.modules import facts, watched

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 99}
EXPERTS = TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}
T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 2, "num_heads": 4, "vocab_size": 99}
MODELS = {
    "Llama": (hf.AutoModelForCausalLM, "llama", TEXT),
    "Mixtral": (hf.AutoModelForCausalLM, "mixtral", EXPERTS),
    "GraniteMoe": (hf.AutoModelForCausalLM, "granitemoe", EXPERTS),
    "T5": (hf.AutoModelForSeq2SeqLM, "t5", T5 | {"decoder_start_token_id": 0}),
    "Bert": (hf.AutoModelForMaskedLM, "bert", SIZES | {"num_attention_heads": 4, "vocab_size": 99}),
    "ViT": (
        hf.AutoModelForImageClassification,
        "vit",
        SIZES | {"num_attention_heads": 4, "image_size": 8, "patch_size": 4},
    ),
}


def build(name, dtype=torch.float32, attention="eager", **options):
    kind, family, sizes = MODELS[name]
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **sizes)
    model = kind.from_config(config, dtype=dtype, attn_implementation=attention, **options).eval()
    if name == "ViT":
        return model, {"pixel_values": torch.randn(2, 3, 8, 8).to(dtype), "labels": torch.arange(2)}
    ids, keep = torch.randint(3, 99, (2, 7)), torch.ones(2, 7).long()
    keep[1, :2] = 0
    return model, {"input_ids": ids, "attention_mask": keep, "labels": ids}


@pytest.mark.parametrize(
    ("dtype", "attention"),
    [(torch.float16, "eager"), (torch.bfloat16, "sdpa"), (torch.float32, "eager")],
)
@pytest.mark.parametrize("name", MODELS)
def test_healthy_training_raises_no_alarm_and_keeps_its_bits(name, dtype, attention):
    def train(watching):
        model, inputs = build(name, dtype, attention)
        if dtype == torch.bfloat16:
            model.gradient_checkpointing_enable()
        optimizer = (torch.optim.SGD if dtype == torch.float16 else torch.optim.AdamW)(
            model.train().parameters()
        )
        with llmlab.watch(model, backward=True) if watching else contextlib.nullcontext() as run:
            for _ in range(2):
                optimizer.zero_grad()
                model(**inputs).loss.backward()
                optimizer.step()
        return run, [(w, w.grad) for w in model.parameters()]

    run, during = train(True)
    assert (run.onsets, run.steps, run._verdict()) == ([], 2, "All finite")
    assert run.headroom.query("phase == 'forward'").absmax.max() < 5000  # no mask constant
    torch.testing.assert_close(during, train(False)[1], rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_any_bad_weight_is_named_if_it_is_read(name):
    model, inputs = build(name, torch.float16)
    rng, found = random.Random(0), 0
    for path, weight in model.named_parameters():
        index = tuple(rng.randrange(n) for n in weight.shape)
        before, weight.data[index] = weight[index].item(), rng.choice([math.nan, math.inf])
        with llmlab.watch(model) as run, torch.no_grad():
            logits = model(**inputs).logits
        weight.data[index] = before
        if not logits.isfinite().all():
            found += 1
            assert f"the weight {path}{list(index)} is" in str(run.onset)
        assert {onset.cause for onset in run.onsets} <= {"weights"}, run.onsets
    assert found > 15


@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm", "eager"])
@pytest.mark.parametrize("name", ["Mixtral", "GraniteMoe"])
def test_an_overflow_in_an_expert(name, implementation):
    model, inputs = build(name, torch.float16, experts_implementation=implementation)
    experts, seen = next(m for p, m in model.named_modules() if p.endswith("experts")), []
    experts.register_forward_pre_hook(lambda module, args: seen.append(args))
    model(inputs["input_ids"])
    hidden, chosen = seen[0][:2]
    expert = next(e for e in range(4) if e not in chosen[0] and e in chosen)
    rows = (chosen == expert).any(1).nonzero()[:, 0].tolist()
    token, row = min((at % 7, at // 7) for at in rows)
    experts.gate_up_proj.data[expert, 5] = hidden[row * 7 + token].sign() * 10_000
    onset = watched(model, inputs["input_ids"]).onset
    assert onset.site.endswith("experts")
    assert facts(onset, "cause", "row", "token") == ("overflow", row, token)
    assert onset.value == pytest.approx(
        hidden[row * 7 + token].double().abs().sum().item() * 10_000
    )


def test_a_scaled_loss_overflows_in_the_backward_pass():
    model, inputs = build("Llama", torch.float16)
    with llmlab.watch(model, backward=True) as run:
        (model(**inputs).loss * 65536 * 4).backward()
    assert facts(run.onset, "phase", "cause") == ("backward", "overflow")
    assert facts(run.onset, "site", "op") == ("lm_head", "linear")
    bad = sum(not w.grad.isfinite().all() for w in model.parameters())
    assert f"Gradients that are not finite: {bad}" in repr(run)
    assert {onset.cause for onset in run.onsets} == {"overflow"}


def test_the_picture_shows_the_embedding_and_not_the_positions():
    model, _ = build("Llama")
    figure = watched(model, torch.full((1, 100), 5)).plot()
    drawn = next(axes for axes in figure.axes if axes.get_xlabel()).images[0].get_array()
    largest = model.get_input_embeddings().weight[5].abs().max().item()
    assert drawn[0].tolist() == pytest.approx([largest] * 100)
