"""Configs of mixtures and hybrids: older spellings, defaults, refusals and malformed values."""

import contextlib
import copy
import json
import random

import pytest
import transformers

import llmlab
from llmlab import CheckpointError
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.layout import parameters
from llmlab.models.tiny_configs import CONFIGS
from tests.models.architecture.cases import CASES, FULL, SLIDING, YARN
from tests.models.oracle import reference
from tests.support import (
    ALL_LAYOUTS,
    DENSE_LAYOUTS,
    assert_logits_match,
    load_config,
    random_ids,
)

LATER_LAYOUTS = [layout for layout in ALL_LAYOUTS if layout not in DENSE_LAYOUTS]


def describe(values):
    return families.describe(Config({"vocab_size": 257, **values}, "config.json"))


def as_saved(model_type, options):
    """With every default filled in, and in today's spellings."""
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))
    return json.loads(config.to_json_string(use_diff=False))


@pytest.mark.parametrize("case", CASES)
def test_absent_keys_and_older_spellings_mean_what_they_do_in_transformers(case):
    model_type, options = CASES[case]
    written, _ = describe({"model_type": model_type, **options})
    assert written == describe(as_saved(model_type, options))[0]


@pytest.mark.parametrize(
    ("layout", "change"),
    [
        ("nemotron_h", {"time_step_limit": [0.0, 1e308]}),
        ("nemotron_h", {"mamba_d_conv": 3, "mamba_n_groups": 3, "mamba_dt_limit": [0.2, 0.3]}),
        ("lfm2", {"block_ff_dim": 72, "tie_embedding": False}),
        ("deepseek_v3", {"rope_scaling": {**YARN, "beta_fast": 1.0, "beta_slow": 1.0}}),
        ("deepseek_v3", {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0}}),
    ],
)
def test_spellings_that_were_published(tmp_path, layout, change):
    model, ids = load_config(tmp_path, CONFIGS[layout] | change), random_ids(1, 24)
    if change.get("time_step_limit"):  # transformers cannot turn 1e308 into float32
        load_config(tmp_path, CONFIGS[layout])
    assert_logits_match(model(ids), reference(tmp_path)(ids).logits)


def test_kimi_k2_is_deepseek_v3_alone_or_within_k2_5():
    kimi = CONFIGS["deepseek_v3"] | {"model_type": "kimi_k2", "vocab_size": 257}
    expected = describe(CONFIGS["deepseek_v3"])[0].blocks
    assert describe(kimi)[0].blocks == expected
    assert describe({"model_type": "kimi_k25", "text_config": kimi})[0].blocks == expected


@pytest.mark.parametrize(
    ("model_type", "billions"),
    [("mixtral", 46.7), ("qwen3_next", 79.7), ("gpt_oss", 116.8), ("deepseek_v3", 671.0)],
)
def test_a_model_of_published_size_is_planned_from_its_config(tmp_path, model_type, billions):
    (tmp_path / "config.json").write_text(json.dumps(as_saved(model_type, {})))
    plan = llmlab.plan(tmp_path, memory={"cpu": "4000GiB"}, dtype="float32")
    assert round(plan.usage.weights["cpu"] / 4e9, 1) == billions


@pytest.mark.parametrize(
    ("layout", "key", "value"),
    [
        ("deepseek_v2", "norm_topk_prob", True),
        ("deepseek_v2", "scoring_func", "sigmoid"),
        ("deepseek_v2", "topk_method", "noaux_tc"),
        ("deepseek_v2", "mlp_bias", True),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "n_group", 12),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "topk_group", None),
        ("deepseek_v3", "qk_rope_head_dim", 7),
        ("deepseek_v3", "num_experts_per_tok", 13),
        ("deepseek_v32", "rope_interleave", False),
        ("glm4_moe_lite", "first_k_dense_replace", 2),
        ("minimax_m2", "use_routing_bias", False),
        ("minimax_m2", "qk_norm_type", "per_head"),
        ("minimax_m2", "attn_type_list", [1, 0, 1, 1]),
        ("minimax_m2", "partial_rotary_factor", 0.25),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "linear_num_key_heads", 3),
        ("qwen3_5_moe", "norm_topk_prob", False),
        ("lfm2_moe", "hidden_act", "gelu"),
        ("nemotron_h", "residual_in_fp32", True),
        ("nemotron_h", "hybrid_override_pattern", "MX"),
        ("nemotron_h", "time_step_limit", [1, 0.5]),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("granitemoehybrid", "mamba_d_head", 16),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "attn_logit_softcapping", 50),
        ("gemma4", "num_kv_shared_layers", 3),
        ("gemma4", "vocab_size_per_layer_input", 200),
    ],
)
def test_an_option_that_would_be_misread_is_refused_by_name(layout, key, value):
    with pytest.raises(CheckpointError, match=key):
        describe(CONFIGS[layout] | {key: value})


@pytest.mark.parametrize(
    ("values", "words"),
    [
        (CONFIGS["deepseek_v2"] | {"rope_scaling": {**YARN, "mscale": 0.7}}, "mscale = 0.7"),
        (CONFIGS["deepseek_v3"] | {"rope_scaling": {**YARN, "mscale_all_dim": 1}}, "differently"),
        (CONFIGS["ministral3"] | {"model_type": "mistral"}, "llama_4_scaling_beta"),
        (CONFIGS["gemma4"] | {"per_layer_config": {"1": {"intermediate_size": 8}}}, "1.interm"),
        (CONFIGS["gemma4"] | {"rope_parameters": {SLIDING: {"rope_theta": 9}}}, f"{FULL}.rope_th"),
        (
            CONFIGS["qwen3_moe"] | {"use_sliding_window": True, "layer_types": [FULL, SLIDING] * 2},
            "layer_types",
        ),
        ({"model_type": "mistral3", "text_config": CONFIGS["mixtral"]}, "text_config.model_type"),
        ({"model_type": "gemma4", "text_config": {"is_causal": False}}, "text_config.is_causal"),
    ],
)
def test_a_nested_option_that_would_be_misread_is_refused_by_name(values, words):
    with pytest.raises(CheckpointError, match=words):
        describe(values)


MALFORMED = [
    *(-1, 2**31, 10**400, -0.5, 1e308, float("nan"), float("inf"), "", "many", "9" * 5000),
    *([[]], [None] * 4, [{}] * 4, [-1, "x"], {"x": []}, {"9" * 5000: {}}),
]
PLAUSIBLE = [None, True, False, 0, 1, 2, 3, 7, 0.5, 1e-30, 1e30, 2**14, 2**31 - 1, [], {}]


def paths(values, above=()):
    for key, value in values.items():
        yield (*above, key)
        if isinstance(value, dict):
            yield from paths(value, (*above, key))


def changed(values, path, value):
    key, *below = path
    return {**values, key: changed(values[key], below, value) if below else value}


@pytest.mark.parametrize("layout", LATER_LAYOUTS)
def test_any_value_gives_a_model_or_an_error_and_a_malformed_one_is_named(layout):
    options = {"vocab_size": 257, **CONFIGS[layout]}
    saved = options | as_saved(options.pop("model_type"), options)
    rng, refused = random.Random(layout), 0
    for values in (CONFIGS[layout], saved):
        for path in paths(values):
            for value in rng.sample(MALFORMED, 3):
                try:
                    describe(changed(values, path, value))
                except CheckpointError as error:
                    refused += 1
                    assert path[-1] in str(error), (path, value)  # noqa: PT017
    assert refused > 30
    for path in rng.sample(list(paths(CONFIGS[layout])), 8):
        with contextlib.suppress(CheckpointError):
            parameters(*describe(changed(CONFIGS[layout], path, rng.choice(PLAUSIBLE))))
