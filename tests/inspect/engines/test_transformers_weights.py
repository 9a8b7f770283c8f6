"""The weights that a live transformers model computes with."""

import pytest
import torch
from torch import nn

from llmlab.inspect.engines.formats import weight_error
from llmlab.inspect.engines.roundings import rounded
from llmlab.inspect.engines.transformers.bitsandbytes import compute_dtype, dequantised
from llmlab.inspect.engines.transformers.capturing import capture_module, describe_module
from llmlab.models.architecture.layout import parameters
from tests.inspect.engines.live_models import (
    ONE,
    adapted,
    bitsandbytes,
    offloaded,
    ours,
    peft,
    quantised,
    theirs,
)


def read(module):
    found = capture_module(module, ONE, 0).parameters
    units = parameters(*describe_module(module))
    return {(unit, role): found.get(unit, role) for unit in units for role in units[unit]}


def checkpoint(layout):
    units = parameters(*describe_module(theirs(layout, "eager")))
    return {
        (unit, role): param.view(ours(layout).weights[param.name]).reshape(param.shape)
        for unit in units
        for role, param in units[unit].items()
    }


@pytest.mark.parametrize("layout", ["llama", "gpt2", "gpt_neox", "falcon_40b", "gemma3_text"])
def test_they_are_the_checkpoints(layout):
    right = checkpoint(layout)
    for key, stored in read(theirs(layout)).items():
        assert stored.format == "float32"
        assert torch.equal(stored.tensor, right[key]), key


def test_offloaded_ones_are_fetched(tmp_path):
    module, right = offloaded(tmp_path), checkpoint("llama")
    assert all(torch.equal(stored.tensor, right[key]) for key, stored in read(module).items())
    assert module.model.layers[1].mlp.up_proj.weight.is_meta


@pytest.mark.parametrize(
    ("layout", "targets", "options"),
    [
        ("llama", ["v_proj", "embed_tokens"], {"use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("gpt2", ["c_attn", "c_proj"], {"fan_in_fan_out": True}),
        ("gpt_neox", ["query_key_value"], {"lora_bias": True}),
        ("gpt2", ["c_attn"], {"fan_in_fan_out": True, "use_dora": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:All adapters are already merged")
def test_an_adapter_is_merged_as_peft_merges_it(layout, targets, options):
    module = adapted(theirs(layout), targets, **options)
    for name, parameter in module.named_parameters():
        if "modules_to_save" in name or "magnitude" in name:
            parameter.data *= 2
    with module.disable_adapter():
        base = read(module)
    assert all(torch.equal(base[key].tensor, right) for key, right in checkpoint(layout).items())
    live = read(module)
    assert not torch.equal(live[0, "attn.v.weight"].tensor, base[0, "attn.v.weight"].tensor)
    module.merge_adapter()
    for merged in (read(module), read(module.merge_and_unload())):
        for key, stored in merged.items():
            torch.testing.assert_close(live[key].tensor, stored.tensor)


@pytest.mark.parametrize(
    ("format", "layout", "options"),
    [
        ("NF4", "llama", {}),
        ("NF4", "gpt2", {"bnb_4bit_use_double_quant": True}),
        ("FP4", "gpt_neox", {}),
        ("int8", "gpt2", {}),
    ],
)
def test_bitsandbytes_is_dequantised(format, layout, options):
    module, right = quantised(format, layout, **options), checkpoint(layout)
    for key, stored in read(module).items():
        error, allowed = weight_error(stored.tensor, right[key], stored.format)
        assert error <= allowed, key
    dump = capture_module(module, ONE, 0)
    assert dump.arithmetic.weights["blocks.3.attn.k"] == format
    assert "logits" not in dump.arithmetic.weights
    assert bool(dump.arithmetic.inputs) == (format == "int8")
    stored = dump.parameters.get(0, "attn_out.weight")
    layer = module.get_submodule(stored.name.removesuffix(".weight"))
    assert stored.format == format
    used = layer(torch.eye(96)) - (0 if layer.bias is None else layer.bias)
    torch.testing.assert_close(stored.tensor, used.T)


@pytest.mark.parametrize("threshold", [0.0, 6.0])
def test_the_rounding_of_activations_is_that_of_8_bit_layers(threshold):
    module = quantised("int8", llm_int8_threshold=threshold)
    dump = capture_module(module, ONE, 0)
    x = torch.randn(1, 96, generator=torch.Generator().manual_seed(0)).half().float()
    x[0, 5] = 50
    weight = dump.parameters.get(0, "attn.q.weight").tensor
    used = module.model.layers[0].self_attn.q_proj(x)
    expected = rounded(x, dump.arithmetic.inputs["blocks.0.attn.q"]) @ weight.T
    assert (used - expected).norm() < 0.3 * (used - x @ weight.T).norm()


def test_codes_that_were_repacked_for_the_cpu():
    layer = bitsandbytes.nn.Linear4bit(128, 64, quant_type="nf4").to("cpu")
    plain = dequantised(layer)
    repack = bitsandbytes.functional._convert_weight_packed_for_cpu
    layer.weight.data, _ = repack(layer.weight.data, layer.weight.quant_state)
    assert compute_dtype(layer) == torch.bfloat16
    assert ((dequantised(layer) - plain).abs() <= plain.abs() * 2**-8).all()  # bfloat16 scales


def test_what_cannot_be_known_is_none():
    class Shifted(nn.Module):
        def __init__(self, norm):
            super().__init__()
            self.weight = nn.Parameter(norm.weight - 1)

        def forward(self, x):
            return nn.functional.rms_norm(x, x.shape[-1:], 1 + self.weight, 1e-6)

    base = theirs()
    base.model.norm = Shifted(base.model.norm)
    module = peft.get_peft_model(
        base, peft.IA3Config(target_modules=["o_proj"], feedforward_modules=[])
    )
    unknown = [key for key, stored in read(module).items() if stored is None]
    assert unknown == [*((i, "attn_out.weight") for i in range(4)), ("head", "ln_final.weight")]


def test_a_weight_that_changed_after_the_run_is_none():
    module = adapted(theirs())
    with module.disable_adapter():
        found = capture_module(module, ONE, 0).parameters
    with torch.no_grad():
        module.get_base_model().model.layers[0].mlp.up_proj.weight.mul_(2)
    assert found.get(0, "attn.v.weight") is None
    assert found.get(0, "mlp.pre_linear.weight") is None
    assert found.get(0, "mlp.pre.weight") is not None
