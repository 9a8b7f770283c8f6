"""`llmlab.verify` of live transformers models: no false alarm, and each planted fault found."""

import shutil
from collections import defaultdict

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import llmlab
from llmlab.inspect.verifying.extra_sites import FEATURES
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.outline import unit_sites
from llmlab.models.tiny_configs import CONFIGS
from tests.inspect.engines.live_models import (
    ATTENTIONS,
    IDS,
    adapted,
    load_theirs,
    offloaded,
    ours,
    quantised,
    theirs,
)
from tests.models.oracle import save_random
from tests.support import (
    ALL_LAYOUTS,
    BANANA,
    DTYPES,
    EVERY_FEATURE,
    GPT2,
    LONGROPE,
    PYTHIA,
    SMOLLM,
    editing_config,
    load_config,
    random_ids,
)

PROMPTS = ["Hello!", "Hi"]  # the second is padded
_IN_MAKE_TEST = ("llama", "gpt2", "bloom", "qwen3_5_moe")


def verify(module, layout="llama", max_new_tokens=3):
    return llmlab.verify(module, ours(layout), PROMPTS, max_new_tokens=max_new_tokens)


def found(result):
    fault = result.first
    assert fault, "it passed"
    return fault.site, fault.explanation and fault.explanation.kind


@pytest.mark.parametrize(
    ("layout", "attention"),
    [pytest.param(*x, marks=[] if x[0] in _IN_MAKE_TEST else pytest.mark.full) for x in ATTENTIONS],
)
def test_a_healthy_model_passes(layout, attention):
    verify(theirs(layout, attention), layout).assert_passed()


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("layout", "attention"),
    [*((each, "eager") for each in EVERY_FEATURE), ("gemma3_text", "sdpa"), ("falcon_rw", "sdpa")],
)
def test_a_healthy_model_passes_in_half_precision(layout, attention, dtype):
    verify(theirs(layout, attention, dtype=dtype), layout).assert_passed()


@pytest.mark.parametrize(
    ("layout", "attention", "dtype"),
    [("llama", "eager", torch.bfloat16), ("gpt2", "sdpa", torch.float16)],
)
def test_autocast_passes(layout, attention, dtype):
    with torch.autocast("cpu", dtype):
        verify(theirs(layout, attention), layout).assert_passed()


def test_float64_passes():
    verify(theirs(dtype=torch.float64)).assert_passed()


def test_offloaded_passes(tmp_path):
    verify(offloaded(tmp_path)).assert_passed()


def test_positions_that_change_while_decoding_pass(tmp_path):
    model = load_config(tmp_path, LONGROPE)
    llmlab.verify(load_theirs(tmp_path), model, IDS, max_new_tokens=7).assert_passed()


@pytest.mark.full
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [GPT2, PYTHIA, SMOLLM])
def test_published_models(name, dtype, attention):
    module = load_theirs(name, attention, dtype=dtype)
    result = llmlab.verify(module, name, BANANA, max_new_tokens=2)
    if (name, dtype, attention) == (PYTHIA, "float16", "eager"):
        assert result.onset.site.endswith("attn.qk")
        assert result.onset.cause == "overflow"
    elif (name, dtype) == (PYTHIA, "bfloat16"):  # rounding alone takes it far from float32
        assert (result.first, result.onset) == (None, None)
    else:
        result.assert_passed()


@pytest.mark.full
@pytest.mark.parametrize("name", [GPT2, PYTHIA, SMOLLM])
def test_published_models_from_a_few_sites(name):
    dump = llmlab.capture(load_theirs(name, dtype="float16"), BANANA, max_new_tokens=2)
    for sites in ((), ("resid_post",), ("attn_out", "mlp_out")):
        few = {key: x for key, x in dump.items() if key.endswith(("token_ids", "logits", *sites))}
        llmlab.verify(few, name).assert_passed()


@pytest.mark.parametrize(("base", "kind"), [(500_000.0, "rope_scaling"), (10_000.0, "rope_base")])
def test_a_module_that_ignored_rope_parameters(base, kind):
    module = theirs("llama3", rope_parameters={"rope_type": "default", "rope_theta": base})
    assert found(verify(module, "llama3")) == ("blocks.0.attn.rot_q", kind)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.full)])
def test_an_adapter_differs_from_its_base_and_not_from_its_merge(dtype, tmp_path):
    module = adapted(theirs(dtype=dtype))
    fault = verify(module).first
    assert (fault.site, fault.cause) == ("blocks.0.attn.v", "weights")
    with module.disable_adapter():
        verify(module).assert_passed()
    adapted(theirs(dtype=dtype)).merge_and_unload().save_pretrained(tmp_path)
    llmlab.verify(module, tmp_path, IDS, max_new_tokens=3).assert_passed()


def test_an_adapter_that_is_smaller_than_the_error_of_its_format(tmp_path):
    module = adapted(quantised("NF4"), lora_alpha=0.3)
    fault = verify(module).first
    assert (fault.site, fault.cause) == ("blocks.0.attn.v", "weights")
    adapted(theirs(), lora_alpha=0.3).merge_and_unload().save_pretrained(tmp_path)
    llmlab.verify(module, tmp_path, IDS).assert_passed()


@pytest.mark.parametrize(
    ("format", "layout", "options"),
    [
        ("NF4", "llama", {}),
        ("NF4", "gpt2", {"bnb_4bit_use_double_quant": True, "dtype": torch.bfloat16}),
        ("FP4", "gpt_neox", {"bnb_4bit_compute_dtype": torch.float16}),
        ("int8", "llama", {}),
        ("int8", "gpt2", {"llm_int8_threshold": 2.0}),
    ],
)
def test_quantisation_is_a_cost_and_no_fault(format, layout, options):
    result = verify(quantised(format, layout, **options), layout)
    result.assert_passed()
    assert result.costs[f"weights in {format}"] > 0


@pytest.mark.parametrize("format", ["NF4", "int8"])
def test_a_fault_is_found_under_quantisation(format):
    module = quantised(format)
    module.model.layers[2].mlp.act_fn = torch.nn.GELU()
    assert found(verify(module)) == ("blocks.2.mlp.post", "activation")


def test_patched_modules():
    module = theirs()
    module.model.layers[1].post_attention_layernorm.variance_epsilon = 1e-2
    assert found(verify(module)) == ("blocks.1.ln2", "eps")
    module = theirs()
    module.model.layers[3].self_attn.scaling = 1 / 16
    assert found(verify(module)) == ("blocks.3.attn.z", "attention_scale")
    module = theirs(attention="eager")
    module.model.layers[3].self_attn.scaling = 1 / 16
    assert found(verify(module)) == ("blocks.3.attn.pattern", "attention_scale")


def test_a_patched_rotary_function(monkeypatch):
    def interleaved(q, k, cos, sin):
        cos, sin = (x[:, None, :, :8].repeat_interleave(2, -1) for x in (cos, sin))
        turned = (torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) for x in (q, k))
        return tuple(x * cos + y * sin for x, y in zip((q, k), turned, strict=True))

    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama, "apply_rotary_pos_emb", interleaved)
        assert found(verify(theirs())) == ("blocks.0.attn.rot_q", "rope_pairing")
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.roll(8, -1))  # no minus sign
    assert found(verify(theirs()))[0] == "blocks.0.attn.rot_q"


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("spoilt", [0, 1], ids=["keys", "values"])
def test_a_cache_that_errs_only_while_decoding(attention, spoilt, monkeypatch):
    update = transformers.DynamicCache.update

    def stale(self, keys, values, block, **options):
        both = list(update(self, keys, values, block, **options))
        if block == 2 and keys.shape[2] == 1:
            both[spoilt] = both[spoilt].clone()
            both[spoilt][:, :, -1] = 0
        return both

    monkeypatch.setattr(transformers.DynamicCache, "update", stale)
    module = theirs(attention=attention)
    verify(module, max_new_tokens=0).assert_passed()
    fault = verify(module).first
    site = "attn.pattern" if (attention, spoilt) == ("eager", 0) else "attn.z"
    assert (fault.site, fault.step, fault.token) == (f"blocks.2.{site}", 1, 6)


@pytest.mark.full
def test_casting_a_module_rounds_its_rotary_frequencies():
    ids = random_ids(1, 300)
    llmlab.verify(theirs(dtype=torch.bfloat16), ours(), ids).assert_passed()
    fault = llmlab.verify(theirs().bfloat16(), ours(), ids).first
    assert fault.site == "blocks.0.attn.rot_q"
    assert "frequencies that were rounded to bfloat16" in str(fault.explanation)


def test_a_text_model_within_a_multimodal_one(tmp_path):
    text = {key: value for key, value in CONFIGS["gemma3_text"].items() if key != "model_type"}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    options = {"text_config": text | {"vocab_size": 300}, "mm_tokens_per_image": 1}
    save_random(
        tmp_path, "gemma3", options | {"vision_config": vision | {"num_attention_heads": 2}}
    )
    dump = llmlab.capture(load_theirs(tmp_path), IDS, max_new_tokens=2)
    assert {"embed", "blocks.3.attn.rot_q", "ln_final"} <= set(dump)
    llmlab.verify(dump, tmp_path).assert_passed()


def test_positions_that_ignore_padding():
    module = theirs("gpt2")
    module.transformer.register_forward_pre_hook(
        lambda _, args, options: (args, options | {"position_ids": None}), with_kwargs=True
    )
    fault = verify(module, "gpt2").first
    assert (fault.site, fault.row) == ("pos_embed", 1)


def test_a_capture_can_be_judged_elsewhere(tmp_path):
    llmlab.capture(quantised("NF4"), PROMPTS, max_new_tokens=3).save(tmp_path / "run.safetensors")
    llmlab.verify(tmp_path / "run.safetensors", ours()).assert_passed()


def misconfigured(folder, layout, attention="sdpa", **changes):
    """The layout's weights in transformers, under another config."""
    shutil.copytree(ours(layout).path, folder / "model")
    with editing_config(folder / "model") as config:
        config.update(changes)
    return load_theirs(folder / "model", attention)


@pytest.mark.parametrize(("attention", "site"), [("sdpa", "attn.z"), ("eager", "attn.qk")])
def test_rotary_in_a_block_that_should_have_none(tmp_path, attention, site):
    module = misconfigured(tmp_path, "smollm3", attention, no_rope_layers=[1] * 4)
    llmlab.capture(module, IDS).save(saved := tmp_path / "run.safetensors")
    for result in (verify(module, "smollm3"), llmlab.verify(saved, ours("smollm3"))):
        assert (result.first.site, result.first.cause) == (f"blocks.2.{site}", "config")
        assert "applies rotary positions in block 2, and the config says not to" in str(
            result.first
        )

    module.model.layers[2].self_attn.use_rope = False  # now only its config is wrong
    verify(module, "smollm3").assert_passed()


def test_a_sequential_block_that_should_be_parallel(tmp_path):
    module = misconfigured(tmp_path, "gpt_neox", use_parallel_residual=False)
    first = verify(module, "gpt_neox").first
    assert (first.site, first.cause) == ("blocks.0.ln2", "config")
    assert "gives attention's output to the MLP in block 0" in str(first)


def test_every_optional_site_is_known_as_a_feature():
    specs = [
        families.describe(Config({"vocab_size": 257, **CONFIGS[name]}, name))[0]
        for name in ALL_LAYOUTS
    ]
    having = defaultdict(list)  # by the kind of unit
    for spec in specs:
        kinds = [(type(block.mixer), type(block.feed_forward)) for block in spec.blocks]
        for unit, kind in [("embed", "embed"), *enumerate(kinds), ("head", "head")]:
            sites = unit_sites(spec, unit, None, transfer=False, fused=False)
            having[kind].append({site.local for site in sites if site.part_of is None})
    optional = (set.union(*each) - set.intersection(*each) for each in having.values())
    assert set.union(*optional) <= FEATURES.keys()
    assert FEATURES.keys() <= set.union(*(sites for each in having.values() for sites in each))


@pytest.mark.parametrize(
    ("key", "site", "power"),
    [
        ("residual_multiplier", "blocks.0.resid_mid", -1),
        ("embedding_multiplier", "embed", -1),
        ("logits_scaling", "logits", 1),
    ],
)
def test_an_ignored_multiplier_is_explained(tmp_path, key, site, power):
    result = verify(misconfigured(tmp_path, "granite", **{key: 1.0}), "granite")
    assert found(result) == (site, "scale_factor")
    assert result.first.explanation.value == pytest.approx(CONFIGS["granite"][key] ** power, 1e-4)
