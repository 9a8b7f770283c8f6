import json

import pytest

import llmlab
from llmlab.models.checkpoint.opening import open_source
from llmlab.models.tiny_configs import CONFIGS
from tests.models.checkpoint.quantised.writing import FORMATS, quantised, state

pytestmark = pytest.mark.filterwarnings("ignore:.*also asks for")
ATTENTION = {"attn.q", "attn.k", "attn.v", "attn_out"}
EXPERTS = {"moe.pre", "moe.pre_linear", "moe.out"}
CT = FORMATS["ct int8"][1]


def describe(folder, config, options):
    (folder / "config.json").write_text(json.dumps({"vocab_size": 257, **config}))
    state(folder, options)
    return folder


def packed(folder, unit):
    params = open_source(folder).parameters()[unit]
    return {role.removesuffix(".weight") for role, param in params.items() if param.kept_format}


def test_a_llama_of_70b_in_fp8(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = {"model_type": "llama", "vocab_size": 128_256, "dtype": "bfloat16", **sizes, **heads}
    describe(tmp_path, config, FORMATS["fp8 tensor"][1])
    codes = 8192 * (2 * 8192 + 2 * 1024 + 3 * 28_672)
    scales = 4 * (3 * 8192 + 2 * 1024 + 2 * 28_672)
    plain = 2 * 8192 * (2 * 128_256 + 2 * 80 + 1)
    weights = llmlab.plan(tmp_path, memory={"cpu": "1TiB"}).usage.weights["cpu"]
    assert weights == 80 * (codes + scales) + plain
    assert round(weights / 1e9) == 73


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"quant_method": "fp8"}, ATTENTION | EXPERTS),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "q"]}, ATTENTION | EXPERTS),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.self_attn"]}, EXPERTS),
        (
            {"quant_method": "fp8", "ignored_layers": ["*.experts", "o_proj"]},
            ATTENTION - {"attn_out"},
        ),
        ({"quant_algo": "FP8", "exclude_modules": ["model.layers.1.self_attn*"]}, EXPERTS),
        ({"quant_algo": "FP8", "exclude_modules": ["model.layers.11*"]}, ATTENTION | EXPERTS),
        (
            {"quant_algo": "FP8", "exclude_modules": ["*.experts.2.down_proj", "*attn"]},
            EXPERTS - {"moe.out"},
        ),
        (CT | {"ignore": ["re:.*self_attn", "mlp"]}, EXPERTS),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*experts": {}}}, ATTENTION),
        (
            {
                "quant_method": "gptq",
                "bits": 4,
                "modules_in_block_to_quantize": [["self_attn.k_proj"]],
            },
            {"attn.k"},
        ),
    ],
)
def test_each_librarys_lists_of_modules(tmp_path, options, expected):
    assert packed(describe(tmp_path, CONFIGS["qwen3_moe"], options), 1) == expected


@pytest.mark.parametrize(
    ("options", "tied", "expected"),
    [
        ({"quant_method": "fp8"}, False, False),
        (CT, False, False),
        (CT | {"ignore": []}, False, True),
        (CT | {"ignore": []}, True, False),
        ({"quant_method": "gptq", "bits": 4, "lm_head": True}, False, True),
    ],
)
def test_the_head_stays_unless_the_config_packs_it(tmp_path, options, tied, expected):
    describe(tmp_path, CONFIGS["llama"] | {"tie_word_embeddings": tied}, options)
    assert (packed(tmp_path, "embed"), bool(packed(tmp_path, "head"))) == (set(), expected)


def test_a_load_says_when_the_config_misled_its_plan(tmp_path):
    quantised(tmp_path, "nvfp4", choose=lambda module: "nvfp4" if "mlp" in module else None)
    plan = llmlab.plan(tmp_path, memory={"cpu": "1GiB"})
    with pytest.warns(UserWarning, match=f"its plan counts {plan.usage.weights['cpu']:,}"):
        llmlab.load(tmp_path, placement=plan)
