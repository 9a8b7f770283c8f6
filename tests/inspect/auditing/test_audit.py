"""`audit`, of models, PyTorch modules and checkpoints."""

import json
import math

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import llmlab
from llmlab.inspect.auditing.problems import underflow
from tests.support import UP, edit_weight, editing_tensors, tiny


def found(source, **options):
    return [(p.name, p.problem) for p in llmlab.audit(source, **options).problems]


def test_audit_names_tensors_and_indices_as_the_checkpoint_does():
    model = tiny("gpt2")
    assert llmlab.audit(model).problems == ()
    qkv, norm, bias = (
        f"transformer.h.1.{n}" for n in ("attn.c_attn.weight", "ln_1.weight", "ln_2.bias")
    )
    with editing_tensors(model.path) as tensors:
        tensors[qkv][5, 200] = math.inf
        tensors[qkv][7, 1] = math.nan
        tensors[qkv][9, 2] = -7e4
        tensors[norm].fill_(1e-9)
        tensors[bias].zero_()
    result = llmlab.audit(model.path, dtype="float16")
    assert list(map(str, result.problems)) == [
        f"{qkv}[5, 200] is +inf (and 1 more)",
        f"{qkv}[9, 2]: about -70,000 exceeds float16's 65,504 in magnitude",
        f"{norm} is all zero in float16",
        f"{bias} is all zero",
    ]
    assert result.tensors == len(model.weights)
    assert llmlab.audit(model.path).table.problem.tolist() == ["non-finite", "all zero"]


def test_audit_uses_each_units_dtype_and_what_was_set(model):
    edit_weight(model, UP, (0, 0), 1e5)
    model.cast("float16", "2-")
    assert llmlab.audit(model).problems == ()
    model.cast("float16", 1)
    assert [(p.name, p.problem) for p in llmlab.audit(model).problems] == [(UP, "out of range")]


def test_a_tensor_that_mostly_becomes_zero_underflows(model):
    model.weights[UP] *= 1e-7
    assert found(model) == found(model, dtype="bfloat16") == []
    model.cast("float16")
    (problem,) = llmlab.audit(model).problems
    lost = int((model.weights[UP].half() == 0).sum())
    assert (problem.name, problem.problem, problem.count) == (UP, "underflow", lost)
    assert problem.share == lost / model.weights[UP].numel() > 0.9
    assert "of its values underflow to zero in float16" in str(problem)


@pytest.mark.parametrize(
    ("values", "share"),
    [
        ([1e-9, 1e-9, 1], 2 / 3),
        ([1e-9, 1], None),
        ([0, 0, 0, 1], None),  # pruned
        ([0, 0, 0, 1e-9, 1e-9, 1], 2 / 3),
        ([1e-6, 1e-6, 1e-7], None),  # subnormal, and not zero
        ([1e-9, 1e-9, math.nan], 2 / 3),
        ([1e-9], 1),
    ],
)
def test_the_rule_for_underflow(values, share):
    problem = underflow("w", torch.tensor(values).float(), torch.float16)
    assert (problem and problem.share) == share


def test_any_module():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(4), nn.Linear(4, 4, device="meta"))
    net[1].bias.data += 1
    net.register_buffer("causal", torch.full((3, 3), -math.inf).triu(1))
    net.register_buffer("fill", torch.tensor(-1e9))
    net.register_buffer("angles", torch.ones(2, dtype=torch.complex64))
    assert found(net, dtype="float16") == []
    assert llmlab.audit(net).unread == ("2.weight", "2.bias")
    assert "Not read: 2 more, such as 2.weight" in repr(llmlab.audit(net))

    net[0].weight.data *= 3e-7
    net[1].running_var[2] = math.inf
    both = [("0.weight", "underflow"), ("1.running_var", "non-finite")]
    assert found(net) == both[1:]
    assert found(net, dtype="float16") == found(net.half()) == both


TENSORS = {"a.weight": torch.ones(2, 32), "b.weight": torch.ones(2, 32), "c": torch.ones(2, 32)}
TENSORS["a.weight"][1, 3], TENSORS["b.weight"][0, 5] = math.nan, 1e6
TENSORS["c"][:, 1:] = 1e-9
WRONG = [("a.weight", "non-finite"), ("b.weight", "out of range"), ("c", "underflow")]


@pytest.mark.parametrize(
    ("file", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_a_checkpoint_of_any_family(tmp_path, file, save):
    save(TENSORS | {"h.attn.masked_bias": torch.tensor(-math.inf)}, tmp_path / file)
    assert found(tmp_path / file) == found(tmp_path) == WRONG[:1]
    assert found(tmp_path / file, dtype="half") == WRONG
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "new", "dtype": "float16"}))
    assert found(tmp_path) == WRONG


def test_an_unknown_quantisation_is_judged_as_it_is_stored(tmp_path):
    packed = {
        "a.weight": TENSORS["a.weight"].to(torch.float8_e4m3fn),
        "a.weight_scale": torch.tensor([math.inf]),
        "b.qweight": torch.ones(2, dtype=torch.int32),
    }
    save_file(packed, tmp_path / "model.safetensors")
    config = {"model_type": "llama", "quantization_config": {"quant_method": "quark"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    result = llmlab.audit(tmp_path, dtype="float16")
    assert sorted(map(str, result.problems)) == [
        "a.weight[1, 3] is NaN",
        "a.weight_scale[0] is +inf",
    ]
    assert result.unread == ("b.qweight",)


def test_a_gguf_file_of_any_architecture(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "new.gguf", "new")
    for name, tensor in TENSORS.items():
        writer.add_tensor(name, tensor.numpy())
    kind = gguf.GGMLQuantizationType.Q8_0
    packed = gguf.quantize(np.ones((2, 32), np.float32), kind)
    packed[1, :2] = np.array([np.nan], np.float16).view(np.uint8)  # the second block's scale
    writer.add_tensor("d", packed, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert found(tmp_path / "new.gguf", dtype="float16") == [*WRONG, ("d", "non-finite")]


def test_what_is_no_whole_checkpoint_is_refused(model, tmp_path):
    with editing_tensors(model.path) as tensors:
        del tensors[UP]
    for source, words in [(model.path, UP), (tmp_path, "has no"), (5, "torch.nn.Module")]:
        with pytest.raises(llmlab.LlmlabError, match=words):
            llmlab.audit(source)


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "EleutherAI/pythia-160m",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
    ],
)
def test_published_checkpoints_raise_no_alarm(name):
    result = llmlab.audit(name, dtype="float16")
    assert (result.problems, result.unread) == ((), ())
    assert result.tensors > 100


def test_it_reads_each_experts_tensor_and_knows_which_stay_in_float32():
    model = tiny("deepseek_v3", dtype="float16")
    assert not llmlab.audit(model).problems
    down, router = (
        "model.layers.2.mlp.experts.11.down_proj.weight",
        "model.layers.2.mlp.gate.weight",
    )
    for name in (down, router):
        edit_weight(model, name, (1, 2), 1e6)
    found = [(each.name, each.problem, each.index) for each in llmlab.audit(model).problems]
    assert found == [(down, "out of range", (1, 2))]


def test_an_empty_expert_is_found_within_a_stack():
    model, name = tiny("granitemoe"), "model.layers.1.block_sparse_moe.output_linear.weight"
    with editing_tensors(model.path) as tensors:
        tensors[name][5] = 0
    for source in (model.path, llmlab.load(model.path)):
        assert list(map(str, llmlab.audit(source).problems)) == [f"expert 5 of {name} is all zero"]
