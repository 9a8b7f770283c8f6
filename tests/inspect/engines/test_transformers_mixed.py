"""`llmlab.verify` of transformers' mixtures, hybrids, latent attention and Gemma 4."""

import shutil

import pytest
import torch

import llmlab
from llmlab.errors import LlmlabError
from llmlab.models.tiny_configs import CONFIGS
from tests.inspect.engines.live_models import load_theirs, ours, peft, quantised, theirs
from tests.inspect.engines.mixed_campaign import RECORDED, only, outcome, planted
from tests.inspect.engines.mixed_faults import FAULTS
from tests.models.architecture.test_storage import MULTIMODAL, save_multimodal
from tests.support import GRANITE, editing_config, editing_tensors, load_config, random_ids

IDS = random_ids(1, 20)
FOUND = ("located and explained", "located, rightly unexplained")


def in_full_but(values, *usual):
    return [pytest.param(x, marks=[] if x in usual else pytest.mark.full) for x in values]


def verify(module, layout, ids=IDS, **options):
    return llmlab.verify(module, ours(layout), ids, **options)


def copied(layout, folder):
    return shutil.copytree(ours(layout).path, folder / "model")


@pytest.mark.parametrize(
    "name",
    in_full_but(
        FAULTS,
        *("softmax for sigmoid", "bias in the weights", "shared expert dropped", "key heads tiled"),
        *("scan's state lost", "convolution's state lost", "gate before the norm"),
        "gate after the norm",
    ),
)
def test_a_planted_fault(name):
    layout, _, site, kind = FAULTS[name]
    fault = llmlab.verify(planted(name, IDS), ours(layout)).first
    assert (fault.site, fault.explanation and fault.explanation.kind) == (site, kind)
    assert fault.cause in ("code", "config")


@pytest.mark.parametrize(
    "name",
    in_full_but(
        (
            *("sigmoid for softmax", "softmax for sigmoid", "not renormalised"),
            *("bias in the weights", "routed scale dropped", "shared expert dropped"),
            *("gate and up swapped", "Mamba's state lost", "gate before the norm"),
        ),
        *("sigmoid for softmax", "not renormalised"),
    ),
)
def test_a_planted_fault_from_the_sublayers_outputs_in_bfloat16(name):
    dump = only(planted(name, IDS, "bfloat16"), RECORDED["sublayers"])
    assert outcome(name, llmlab.verify(dump, ours(FAULTS[name][0]))) in FOUND


def test_a_wrong_choice_names_an_expert_that_should_not_be_in_it():
    dump = planted("second best skipped", IDS)
    fault = llmlab.verify(dump, ours("qwen3_moe")).first
    ranked = dump["blocks.1.moe.logits"][0, fault.token].argsort(descending=True).tolist()
    assert fault.expert == ranked[3]
    assert f"expert {ranked[3]} in place of expert {ranked[1]}" in str(fault)


def test_an_expert_is_named_if_its_tokens_are_the_wrong_ones():
    dump = planted("one expert negated", IDS)
    for endings in (None, RECORDED["sublayers"]):
        assert llmlab.verify(only(dump, endings), ours("qwen3_moe")).first.expert == 5


@pytest.mark.parametrize("layout", in_full_but(("granitemoe", "gpt_oss"), "granitemoe"))
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_each_implementation_of_the_experts(layout, implementation):
    module = theirs(layout, "eager", experts_implementation=implementation, dtype="bfloat16")
    result = verify(module, layout, max_new_tokens=2)
    result.assert_passed()
    assert {"blocks.3.moe.logits", "blocks.3.moe.chosen"} <= set(result.table.site)
    assert not [note for note in result.notes if "could not be read" in note]


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", ["qwen3_next", "granitemoehybrid"])
def test_more_tokens_than_a_chunk_and_then_decoding(layout, dtype):
    module = theirs(layout, dtype=dtype)
    verify(module, layout, random_ids(1, 270), max_new_tokens=8).assert_passed()


@pytest.mark.parametrize("case", in_full_but(MULTIMODAL, "qwen3_5"))
def test_the_text_model_within_a_multimodal_one(tmp_path, case):
    module = save_multimodal(tmp_path, case)
    result = llmlab.verify(module, tmp_path, random_ids(1, 9, 50) + 10, max_new_tokens=3)
    result.assert_passed()
    assert {"embed", "blocks.1.attn_out", "ln_final", "logits"} <= set(result.table.site)
    assert not [note for note in result.notes if "could not be read" in note]


@pytest.mark.parametrize(
    ("layout", "tensor", "site"),
    [
        ("gpt_oss", "1.self_attn.sinks", "blocks.1.attn.pattern"),
        ("deepseek_v3", "1.mlp.gate.e_score_correction_bias", "blocks.1.moe.chosen"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [
                ("gpt_oss", "1.mlp.experts.gate_up_proj_bias", "blocks.1.mlp_out"),
                ("deepseek_v3", "1.self_attn.kv_b_proj.weight", "blocks.1.attn.pattern"),
                ("gemma4", "1.layer_scalar", "blocks.1.resid_post"),
                ("qwen3_next", "1.linear_attn.A_log", "blocks.1.delta.y"),
                ("nemotron_h", "0.mixer.conv1d.bias", "blocks.0.mamba.conv_x"),
                ("minimax_m2", "1.mlp.gate.weight", "blocks.1.moe.logits"),
            ]
        ),
    ],
)
def test_an_edited_tensor_is_named_once(layout, tensor, site):
    module = theirs(layout, "eager")
    module.state_dict()[f"model.layers.{tensor}"].mul_(1.5)
    result = verify(module, layout, IDS[:, :5])
    assert (result.first.site, result.first.cause) == (site, "weights")
    assert str(result).count(tensor) == 1


def test_a_damaged_expert_is_named_even_if_no_token_chooses_it():
    module = theirs("qwen3_moe")
    module.model.layers[1].mlp.experts.down_proj.data[5, 2, 3] = torch.nan
    dump = llmlab.capture(module, IDS)
    first_routed = int((dump["blocks.1.moe.chosen"][0] == 5).any(-1).nonzero()[0])
    result = llmlab.verify(dump, ours("qwen3_moe"))
    for found in (result.first, result.onset):
        assert (found.cause, found.expert, found.token) == ("weights", 5, first_routed)
    assert result.flips == 0  # the choices after it differ, and not through rounding

    result = verify(module, "qwen3_moe", IDS[:, :first_routed])
    assert (result.first.cause, result.first.expert, result.onset) == ("weights", 5, None)


def test_an_overflow_inside_an_expert(tmp_path):
    with editing_tensors(folder := copied("qwen3_moe", tmp_path)) as tensors:
        tensors["model.layers.1.mlp.experts.5.up_proj.weight"] *= 8e4
    dump = llmlab.capture(load_theirs(folder, dtype="float16"), IDS)
    onset = llmlab.verify(dump, folder).onset
    assert (onset.site, onset.cause, onset.expert) == ("blocks.1.mlp_out", "overflow", 5)
    assert 5 in dump["blocks.1.moe.chosen"][0, onset.token]


@pytest.mark.parametrize(
    ("layout", "tensor"),
    [
        ("qwen3_5", "model.layers.0.linear_attn.in_proj_qkv.weight"),
        ("nemotron_h", "backbone.layers.0.mixer.in_proj.weight"),
    ],
)
def test_a_nan_that_a_chunked_scan_spreads_back_is_named_at_its_token(tmp_path, layout, tensor):
    with editing_tensors(folder := copied(layout, tmp_path)) as tensors:
        table = next(x for name, x in tensors.items() if "embed" in name)
        table[:, 3] = 0
        table[IDS[0, 12], 3] = 50
        tensors[tensor][130, 3] = 3e4
    dump = llmlab.capture(load_theirs(folder, dtype="float16"), IDS)
    assert dump["blocks.0.resid_post"][0, 0].isnan().any()
    for endings in (None, RECORDED["blocks"]):
        result = llmlab.verify(only(dump, endings), folder)
        for found in (result.first, result.onset):
            assert (found.block, found.token, found.cause) == (0, 12, "overflow")


def test_a_nan_of_unknown_origin_is_not_pinned_on_the_first_token_of_its_chunk():
    module = theirs("qwen3_5")
    projection = module.model.layers[1].linear_attn.in_proj_qkv
    spoilt = torch.tensor([12])
    projection.register_forward_hook(lambda _, args, out: out.index_fill(1, spoilt, torch.nan))
    dump = llmlab.capture(module, IDS)
    fault = llmlab.verify(dump, ours("qwen3_5")).first
    assert (fault.site, fault.token) == ("blocks.1.delta.q", 12)
    onset = llmlab.verify(only(dump, RECORDED["blocks"]), ours("qwen3_5")).onset
    assert "it may begin at a later token" in str(onset)


def test_another_number_of_experts_for_each_token():
    fault = verify(theirs("qwen3_moe", num_experts_per_tok=2), "qwen3_moe").first
    assert (fault.site, fault.cause) == ("blocks.0.mlp_out", "config")
    assert "gives each token 2 experts, and the config says 3" in str(fault)


def test_keys_that_should_be_shared(tmp_path):
    config = {**CONFIGS["gemma4"], "use_double_wide_mlp": False, "num_kv_shared_layers": 0}
    load_config(tmp_path, config)
    module = load_theirs(tmp_path)
    with editing_config(tmp_path) as config:
        config["num_kv_shared_layers"] = 2
    fault = llmlab.verify(module, tmp_path, IDS).first
    assert (fault.block, fault.cause) == (2, "config")
    assert "projects keys or values of its own in block 2" in str(fault)


def test_another_kind_of_block_is_refused():
    with pytest.raises(
        LlmlabError, match="block 0 is the delta rule, and the reference's attention"
    ):
        verify(theirs("qwen3_5"), "qwen3")


def test_experts_under_an_adapter_are_said_to_be_unread():
    options = {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, init_lora_weights=False, **options)
    torch.manual_seed(0)
    result = verify(peft.get_peft_model(theirs("qwen3_moe"), config).eval(), "qwen3_moe")
    assert (result.first.site, result.first.cause) == ("blocks.0.mlp_out", "unknown")
    assert "weights at blocks.0.moe.pre and 11 more sites could not be read" in str(result)


@pytest.mark.full
@pytest.mark.parametrize(("layout", "format"), [("deepseek_v3", "NF4"), ("qwen3_5_moe", "int8")])
def test_quantisation_is_no_fault(layout, format):
    result = verify(quantised(format, layout), layout, max_new_tokens=3)
    assert (result.first, result.onset) == (None, None)
    assert result.costs[f"weights in {format}"] > 0


@pytest.mark.full
def test_published_granite():
    module = load_theirs(GRANITE, dtype="bfloat16")
    module.model.layers[23].block_sparse_moe.router.register_forward_hook(
        lambda _, args, out: (out[0], out[0].softmax(-1).gather(-1, out[2]).to(out[1]), out[2])
    )
    result = llmlab.verify(module, GRANITE, "The capital of France is", max_new_tokens=3)
    assert set(result.table[result.table.wrong].site) == {"blocks.23.moe.weights"}
    assert result.first.explanation.kind == "router_norm"
