"""`diff` on transformers' models."""

import pytest
import torch

import llmlab
from tests.inspect.diffing.modules import causal, padded, twin
from tests.support import BANANA, GPT2, PYTHIA, SMOLLM

MIXTURE = {"num_local_experts": 5, "num_experts_per_tok": 2}


def found(result):
    assert not result.passed
    return result.first.site, result.first.cause


@pytest.mark.parametrize(
    ("dtype", "attention"),
    [(torch.float32, "sdpa"), (torch.float16, "eager"), (torch.bfloat16, "sdpa")],
    ids=str,
)
def test_healthy_models_pass(dtype, attention):
    result = llmlab.diff(causal("llama", attention, dtype), causal(), padded())
    result.assert_passed()
    assert 0 <= result.kl < 1e-3
    assert "18 tokens, leaving out 4 of padding" in repr(result)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 0.01), (torch.bfloat16, 0.002)])
def test_a_merge_that_leaves_the_experts_at_the_base(dtype, size):
    """In bfloat16 the fine-tuning is so slight that rounding could explain the outputs."""
    base, tuned = (causal("mixtral", **MIXTURE) for _ in range(2))
    generator = torch.Generator().manual_seed(1)
    for weight in tuned.parameters():
        weight.data += size * torch.randn(weight.shape, generator=generator)
    merged = twin(tuned)
    stale = {name: x for name, x in base.state_dict().items() if ".experts." in name}
    merged.load_state_dict(stale, strict=False)
    result = llmlab.diff(merged.to(dtype), tuned, padded())
    assert found(result) == ("model.layers.0.mlp.experts", "weights")
    assert "model.layers.0.mlp.experts.gate_up_proj differs" in str(result.first)
    assert all(site.endswith("experts") for site in result.table.site[result.table.wrong])


@pytest.mark.full
def test_a_near_tie_in_a_router_is_no_fault():
    reference = causal("mixtral", num_hidden_layers=1, **MIXTURE)
    router = reference.model.layers[0].mlp.gate.weight.data
    router[1] = router[0] + 0.003 * router[1]
    result = llmlab.diff(twin(reference, torch.bfloat16), reference, padded(30))
    assert result.first is None
    assert result.table.set_index("site").own["model.layers.0.mlp.gate"] == 1  # another expert


def drop_the_mask(module, args, kwargs):
    return args, kwargs | {"attention_mask": None}


@pytest.mark.full
@pytest.mark.parametrize(
    ("change", "site", "cause"),
    [
        (lambda m: m.rotary_emb.inv_freq.pow_(1.2), "rotary_emb", "weights"),
        (lambda m: setattr(m.layers[1].self_attn, "scaling", 0.4), "layers.1.self_attn", "code"),
        (lambda m: setattr(m.norm, "variance_epsilon", 0.5), "norm", "code"),
        (
            lambda m: m.layers[0].self_attn.register_forward_pre_hook(
                drop_the_mask, with_kwargs=True
            ),
            "layers.0.self_attn",
            "code",
        ),
    ],
)
def test_faults_in_bfloat16(change, site, cause):
    change((module := causal("llama", "sdpa", torch.bfloat16)).model)
    result = llmlab.diff(module, causal(), padded())
    assert found(result) == (f"model.{site}", cause)
    assert result.table.wrong.sum() == 1


@pytest.mark.full
def test_positions_computed_in_half_precision():
    """The table's dtype alone would excuse errors this large at late tokens."""
    module = causal(num_hidden_layers=1, dtype=torch.bfloat16)
    reference = causal(num_hidden_layers=1)
    module.model.rotary_emb = twin(reference.model.rotary_emb)
    inputs = {"input_ids": padded()["input_ids"], "position_ids": torch.arange(2000, 2011)[None]}
    llmlab.diff(module, reference, inputs).assert_passed()
    module.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"position_ids": kwargs["position_ids"].bfloat16().long()}),
        with_kwargs=True,
    )
    assert found(llmlab.diff(module, reference, inputs)) == ("model.rotary_emb", "code")


def test_padding_is_left_out():
    inputs, reference = padded(), causal(num_hidden_layers=1)
    module = twin(reference)
    cells = (inputs["attention_mask"] == 0)[..., None]
    module.model.layers[0].mlp.register_forward_hook(lambda _, x, y: y.masked_fill(cells, 50))
    result = llmlab.diff(module, reference, inputs)
    assert (result.passed, result.kl) == (True, 0)
    cells[1, 6] = True
    first = llmlab.diff(module, reference, inputs).first
    assert (first.site, first.row, first.token) == ("model.layers.0.mlp", 1, 6)


def test_a_cache_is_not_advanced():
    reference, inputs = causal(), padded()
    ids, mask = inputs.values()
    cache = reference(ids[:, :9], mask[:, :9]).past_key_values
    step = {"input_ids": ids[:, 9:], "attention_mask": mask, "past_key_values": cache}
    llmlab.diff(causal("llama", "sdpa", torch.bfloat16), reference, step).assert_passed()
    assert cache.get_seq_length() == 9


@pytest.mark.full
def test_a_fault_in_decoding():
    reference, ids = causal(), padded()["input_ids"]
    step = {"input_ids": ids[:, 9:10], "past_key_values": reference(ids[:, :9]).past_key_values}
    (module := causal()).model.layers[1].self_attn.layer_idx = 0  # it reads another layer's cache
    module.set_attn_implementation("sdpa")
    assert found(llmlab.diff(module, reference, step)) == ("model.layers.1.self_attn", "code")


@pytest.mark.full
def test_a_head_that_lost_its_tie():
    reference = causal(tie_word_embeddings=True)
    module = twin(reference)
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.flip(0))
    assert found(llmlab.diff(module, reference, padded())) == ("lm_head", "weights")


@pytest.mark.full
def test_peft():
    import peft

    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(causal(), config).eval()
    merged = twin(adapted).merge_and_unload()
    llmlab.diff(merged, adapted, padded()).assert_passed()
    for pair in ((adapted, causal()), (causal(), adapted)):
        result = llmlab.diff(*pair, padded())
        assert found(result) == ("model.layers.0.self_attn.v_proj", "weights")
        assert "lora_A" in str(result.first)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "dtype", "attention"),
    [(GPT2, "float16", "sdpa"), (PYTHIA, "bfloat16", "eager"), (SMOLLM, "bfloat16", "sdpa")],
)
def test_real_models_raise_no_false_alarm(name, dtype, attention):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    load = AutoModelForCausalLM.from_pretrained
    module = load(name, dtype=dtype, attn_implementation=attention)
    reference = load(name, dtype="float32", attn_implementation="eager")
    inputs = AutoTokenizer.from_pretrained(name)(BANANA, return_tensors="pt")
    result = llmlab.diff(module, reference, inputs)
    assert result.first is None
    assert result.passed == (result.kl <= 0.05)
