import json
import warnings

import pytest
import torch
import transformers

import llmlab
from llmlab.models.checkpoint.quantised.group import Weight
from llmlab.models.model import engine_of
from llmlab.models.tiny_configs import CONFIGS
from tests.models.checkpoint.quantised.writing import FORMATS, gpt_oss, plain, quantised, state
from tests.models.checkpoint.saving import convert
from tests.support import UP, assert_logits_match, editing_tensors, load, random_ids

pytestmark = pytest.mark.filterwarnings("ignore:.*also asks for")
IDS = random_ids(2, 7)
# bitsandbytes takes seconds to import.
EVERY_FORMAT = [
    pytest.param(name, marks=[pytest.mark.full] * (options.get("quant_method") == "bitsandbytes"))
    for name, (_, options) in FORMATS.items()
]


def held_bytes(model):
    return sum(tensor.nbytes for tensor in engine_of(model).residency.tensors.values())


def assert_runs_packed(folder, expected):
    """It gives these logits, on disk too, and holds what its plan says and about what it stores."""
    model = load(folder, kernels="eager")
    logits = model(IDS)
    assert_logits_match(logits, expected)
    planned = llmlab.plan(folder, memory={"cpu": "1GiB"}).usage.weights["cpu"]
    stored = sum(path.stat().st_size for path in folder.glob("*model*"))
    assert planned == held_bytes(model) <= 1.1 * stored
    model.place("disk")
    assert torch.equal(model(IDS), logits)
    return model


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_a_format_is_held_packed_and_widens_to_its_values(tmp_path, format):
    widened = quantised(tmp_path / "packed", format)
    expected = load(plain(tmp_path / "plain", widened), kernels="eager")(IDS)
    model = assert_runs_packed(tmp_path / "packed", expected)
    assert len(widened) == 14
    for name, weight in widened.items():
        torch.testing.assert_close(model.weights[name], weight, rtol=3e-7, atol=0)


@pytest.mark.parametrize(
    ("layout", "format"),
    [
        ("phi3", "fp8 block"),  # fused projections, which are cut within a tile
        ("phi3", "gptq v2, act-order"),
        ("qwen3_moe", "nvfp4"),
        ("mixtral", "awq"),
        ("deepseek_v3", "fp8 block"),
    ],
)
def test_fused_projections_experts_and_latent_attention(tmp_path, layout, format):
    widened = quantised(tmp_path / "packed", format, layout)
    expected = load(plain(tmp_path / "plain", widened, layout), kernels="eager")(IDS)
    assert_runs_packed(tmp_path / "packed", expected)


@pytest.mark.parametrize("form", ["safetensors", "zip"])
@pytest.mark.parametrize("format", ["nvfp4", "gptq"])
def test_a_weights_tensors_may_lie_in_different_shards(tmp_path, format, form):
    quantised(tmp_path, format)
    expected = load(tmp_path, kernels="eager")(IDS)
    shards = convert(tmp_path, form, shards=3)
    model = load(tmp_path, kernels="eager", placement="disk")
    assert torch.equal(model(IDS), expected)
    shards[1].write_bytes(b"")
    with pytest.raises(llmlab.CheckpointError, match="has been changed"):
        model(IDS)


def test_formats_are_mixed_by_module_and_the_head_may_have_one(tmp_path):
    def choose(module):
        if module.endswith(("q_proj", "o_proj")):
            return "fp8 tensor"
        return "nvfp4" if module.startswith(("lm_head", "model.layers.1.mlp")) else None

    widened = quantised(tmp_path / "packed", "nvfp4", choose=choose)
    layers = {
        name.removesuffix(".weight"): {"quant_algo": "FP8"} for name in widened if "attn" in name
    }
    layers |= {name: {"quant_algo": "W4A16_NVFP4"} for name in ("lm_head", "model.layers.1.mlp")}
    state(tmp_path / "packed", {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    expected = load(plain(tmp_path / "plain", widened), kernels="eager")(IDS)
    assert_runs_packed(tmp_path / "packed", expected)


def test_gpt_oss_agrees_with_transformers_and_reads_only_the_chosen_experts(tmp_path, monkeypatch):
    gpt_oss(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True), dtype="float32"
    )
    model = assert_runs_packed(tmp_path, theirs.float()(IDS).logits.detach())
    name = "model.layers.1.mlp.experts.down_proj"
    assert torch.equal(model.weights[name], theirs.state_dict()[name].mT)

    read, packed = [], Weight.packed
    monkeypatch.setattr(Weight, "packed", lambda w, n: read.append((w.name, n)) or packed(w, n))
    model(IDS[:1, :1])
    assert sum(each == name for each, _ in read) == CONFIGS["gpt_oss"]["num_experts_per_tok"]
    store, read[:] = engine_of(model).store, []
    store.expert(store.params[1]["moe.out.weight"], 3)
    assert read == [(name, 3)]


@pytest.mark.parametrize("format", ["fp8 block", "fp8 tensor", "nvfp4"])
def test_experts_that_are_stacked_and_perhaps_transposed(tmp_path, format):
    """Qwen3-VL's FP8 files have them `[experts, in, out]`."""
    quantised(tmp_path, format, "qwen3_moe", choose=lambda module: None)
    stacks, widened, turned = {}, {}, format != "nvfp4"
    with editing_tensors(tmp_path) as tensors:
        for name in sorted(name for name in tensors if ".experts." in name):
            module, expert, projection, _ = name.rsplit(".", 3)
            stack = f"{module}.{'down' if projection == 'down_proj' else 'gate_up'}_proj"
            stacks.setdefault(stack, {}).setdefault(int(expert), []).append(tensors.pop(name))
        for name, experts in stacks.items():
            matrices = [torch.cat(experts[number]) for number in sorted(experts)]
            written = [FORMATS[format][0](each.T if turned else each) for each in matrices]
            widened[name] = torch.stack([wide.T if turned else wide for _, wide in written])
            for part in written[0][0].keys() - {"input_scale"}:
                stack = torch.stack([stored[part] for stored, _ in written])
                tensors[name + part.removeprefix("weight")] = stack.contiguous()
    skipped = {"modules_to_not_convert": ["self_attn"], "exclude_modules": ["*self_attn"]}
    state(tmp_path, FORMATS[format][1] | skipped)
    with editing_tensors(plain(tmp_path / "plain", widened, "qwen3_moe")) as tensors:
        for name in [name for name in tensors if ".experts." in name and name not in widened]:
            del tensors[name]
    expected = load(tmp_path / "plain", kernels="eager")(IDS)
    model = load(tmp_path, kernels="eager")
    assert_logits_match(model(IDS), expected)
    assert held_bytes(model) <= 1.1 * (tmp_path / "model.safetensors").stat().st_size
    name, place = "model.layers.1.mlp.experts.gate_up_proj", (2, 100, 30)
    assert torch.equal(model.weights[name], widened[name])
    scale = engine_of(model).store.scales_of(name, place)[0]
    assert scale.index == {"fp8 block": (2, 1, 1), "fp8 tensor": (2,), "nvfp4": (2, 100, 1)}[format]


def test_block_fp8_agrees_with_transformers(tmp_path, monkeypatch):
    options = {"quant_method": "fp8", "weight_block_size": [16, 32]}  # it takes no short tile
    write = FORMATS["fp8 block"][0]
    monkeypatch.setitem(FORMATS, "fp8 block", (lambda w: write(w, tile=(16, 32)), options))
    quantised(tmp_path, "fp8 block")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True)
    )
    assert_runs_packed(tmp_path, theirs.float()(IDS).logits.detach())


def test_an_older_gptq_folder_has_its_own_config_and_biases_of_zero(tmp_path):
    quantised(tmp_path, "gptq")
    expected, bias = load(tmp_path, kernels="eager")(IDS), UP.replace("weight", "bias")
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    with editing_tensors(tmp_path) as tensors:
        tensors[bias] = torch.zeros(160)
    assert torch.equal(load(tmp_path, kernels="eager")(IDS), expected)
    with editing_tensors(tmp_path) as tensors:
        tensors[bias][5] = 1
    with pytest.raises(llmlab.CheckpointError, match=f"Unexpected: {bias}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("format", "more", "asked"),
    [
        ("fp8 block", {}, "quantised activations"),
        ("nvfp4", {"kv_cache_quant_algo": "FP8"}, "quantised activations and a quantised KV cache"),
        ("nvfp4", {"quant_algo": "W4A16_NVFP4"}, None),
        ("gptq", {}, None),
    ],
)
def test_what_is_not_applied_is_said_once(tmp_path, format, more, asked):
    quantised(tmp_path, format)
    state(tmp_path, FORMATS[format][1] | more)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = load(tmp_path)
    assert len(caught) == bool(asked) == ("not applied" in repr(model))
    if asked:
        assert f"asks for {asked}, which llmlab does not apply" in str(caught[0].message)


def test_a_config_that_outlived_its_quantisation_is_flagged(model):
    state(model.path, FORMATS["gptq"][1])
    with pytest.warns(UserWarning, match="quantised with GPTQ, but no weight is"):
        load(model.path)
