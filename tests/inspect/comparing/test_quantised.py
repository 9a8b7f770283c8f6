"""A format's own error is a cost, and whatever else is wrong in a quantised model is a fault."""

import pytest
import torch

import llmlab
from llmlab.inspect.comparing.checking import Checking
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.inspect.records.divergence import kl_by_token
from llmlab.inspect.tracing.trace import trace_record
from llmlab.models.forward.state import KVCache
from tests.inspect.quantised_models import as_gguf, as_safetensors, live, original, resident
from tests.support import DOWN, UP, edit_weight, load, tiny, use

pytestmark = pytest.mark.filterwarnings("ignore:.*also asks for quantised activations")
PROMPT = "Hello there"
PROMPTS = [PROMPT, "hi"]


def kl(logits, wanted):
    return float(kl_by_token(logits, wanted).mean())


@pytest.mark.parametrize(
    ("layout", "format", "options"),
    [
        ("llama", "q8_0", {}),
        ("gemma2", "q4_0", {"dtype": "float16", "placement": "disk"}),  # a tied embedding
        ("qwen3_moe", "nvfp4", {"dtype": "bfloat16", "placement": "disk"}),
        ("gpt_oss", "mxfp4", {"kernels": "eager"}),
    ],
)
def test_live_quantisation_is_a_cost(tmp_path, layout, format, options):
    model = live(tmp_path, format, layout, **options)
    result = llmlab.compare(model, PROMPTS, max_new_tokens=2)
    assert result.first is None
    assert result.onset is None
    assert list(result.costs) == [f"weights in {format}"]
    assert f"weights in {format}" in str(result)
    got, right = comparison_record(result).values("blocks.1.mlp_out", 0, 2)
    assert (got - right).norm() < 0.02 * right.norm()


def test_the_cost_is_the_kl_of_the_format_alone(tmp_path):
    model = live(tmp_path, "q4_1", "qwen3_moe", kernels="eager")
    wanted = load(tmp_path, kernels="eager")(PROMPT)
    alone = kl(model(PROMPT), wanted)
    model.cast("bfloat16")
    result = llmlab.compare(model, PROMPT)
    assert result.flips
    assert result.first is None
    assert result.costs["weights in q4_1"] == pytest.approx(alone, rel=1e-3)


def test_a_large_cost_withholds_the_all_clear(tmp_path):
    model = load(original(tmp_path))
    model.weights["model.norm.weight"] *= 4
    model.quantize("q4_0")
    result = llmlab.compare(model, PROMPT)
    assert result.first is None
    assert result.kl > 0.05
    assert not result.passed
    assert "It arises from the formats" in str(result)
    assert llmlab.compare(model, PROMPT, reference=model.settings).passed


def test_so_do_the_experts_that_a_format_flips():
    model = tiny("deepseek_v3", kernels="eager")
    model.quantize("fp8")
    result = llmlab.compare(model, ["hello", "hi"], max_new_tokens=3)
    assert result.kl < 0.05 < result.costs["weights in fp8"]
    assert (result.first, result.passed) == (None, False)
    assert "With the experts that they flip" in str(result)


def test_a_quantised_reference_is_no_fault_either(tmp_path):
    folder = original(tmp_path / "original")
    model = load(folder)
    for reference in (model.settings.with_format("q4_0"), as_gguf(folder, "Q4_0")):
        result = llmlab.compare(model, PROMPT, reference=reference)
        assert result.first is None
        assert result.costs == {"the reference's weights in q4_0": pytest.approx(result.kl, 0.01)}


@pytest.mark.parametrize(("layout", "op"), [("llama", "linear"), ("qwen3_moe", "expert_linear")])
@pytest.mark.parametrize("formats", [(), "q4_0"])
def test_a_kernel_far_closer_than_the_format_is_found(tmp_path, layout, op, formats):
    model, right = live(tmp_path / "model", "q4_0", layout), llmlab.kernels.get(op)
    llmlab.kernels.register(op, "bad", formats=formats)(lambda *args: right(*args) * 1.001)
    model.use_kernels("bad", op=op, blocks=1)
    fault = llmlab.compare(model, PROMPT).first
    assert (fault.block, fault.op, fault.cause) == (1, op, "kernel")
    fault.save(path := tmp_path / "call.safetensors")
    assert not llmlab.replay(path, "bad").passed
    assert llmlab.replay(path).passed


def test_a_misreading_is_explained(tmp_path):
    model, right = live(tmp_path, "q4_0", "qwen3_moe"), llmlab.kernels.get("expert_linear")
    use(model, "expert_linear", lambda x, chosen, w, b: right(x, (chosen + 1) % 8, w, b), 1)
    assert llmlab.compare(model, "hi").first.explanation.kind == "expert_order"


def test_a_packed_weight_that_was_written_over(tmp_path):
    model = live(tmp_path, "q8_0")
    resident(model, UP).numpy()[40] ^= 64
    fault = llmlab.compare(model, PROMPT).first
    assert (fault.site, fault.cause) == ("blocks.1.mlp.pre_linear", "weights")
    assert f"{UP} is not in memory as it is stored" in str(fault)


def test_a_kernel_that_writes_to_its_packed_weight(tmp_path):
    model = live(tmp_path, "q8_0")

    @llmlab.kernels.register("linear", "bad", formats="q8_0")
    def linear(x, weight, bias):
        out = llmlab.kernels.get("linear")(x, weight, bias)
        weight.data.numpy()[5] ^= 1
        return out

    model.use_kernels("bad", blocks=1)
    fault = llmlab.compare(model, PROMPT).first
    assert fault.cause == "kernel"
    assert "writes to its weight" in str(fault)


@pytest.mark.parametrize("layout", ["llama", "qwen3_moe"])
def test_int8_is_judged_on_the_input_that_it_rounds(tmp_path, layout):
    model = live(tmp_path, "q8_0", layout)
    model.use_kernels("int8")
    result = llmlab.compare(model, PROMPTS, max_new_tokens=2)
    assert result.first is None
    assert list(result.costs) == ["weights in q8_0", "activations in int8"]
    assert all(cost > 1e-6 for cost in result.costs.values())
    with model.hook("blocks.1.attn.v", lambda x, site: x * 1.001):
        assert llmlab.compare(model, PROMPT).first.cause == "hook"


@pytest.mark.parametrize(
    ("layout", "format", "new"),
    [
        ("gemma2", "q4_0", 8),
        ("deepseek_v3", "fp8", 2),
        ("gemma4", "q8_0", 2),
        ("llama", "float16", 0),
    ],
)
def test_a_caches_format_is_a_cost(layout, format, new):
    model = tiny(layout)
    model.cast_cache(format)
    result = llmlab.compare(model, PROMPTS, max_new_tokens=new, stop_at_eos=False)
    assert (result.first, result.onset) == (None, None)
    expected = pytest.approx(result.free_kl, rel=0.1)
    assert result.costs == {f"KV cache in {format}": expected}


def test_a_cache_may_change_its_format_during_the_run(tmp_path):
    model, formats = load(original(tmp_path)), iter(["q8_0", "q4_0", None, "fp8"])
    with model.hook("logits", lambda x, site: model.cast_cache(next(formats))):
        assert llmlab.compare(model, PROMPT, max_new_tokens=4, stop_at_eos=False).first is None


def test_one_wrong_code_in_a_quantised_cache_is_found(tmp_path, monkeypatch):
    model, commit = load(original(tmp_path)), KVCache.commit
    model.cast_cache("q8_0", 1)

    def spoiling(cache):
        commit(cache)
        if "q8_0" in cache.tensors and cache not in logs_own:
            cache.tensors["q8_0"][1, 0, 0, 3, 2] ^= 1

    def remembered(*args):
        logs_own.append(KVCache(*args))
        return logs_own[-1]

    logs_own = []
    monkeypatch.setattr("llmlab.inspect.comparing.log.KVCache", remembered)
    monkeypatch.setattr(KVCache, "commit", spoiling)
    fault = llmlab.compare(model, PROMPT, max_new_tokens=2).first
    assert (fault.block, fault.step, fault.cause) == (1, 1, "cache")


def test_blame_and_repair_cover_the_cache(tmp_path):
    model = load(original(tmp_path))
    model.cast_cache("q8_0")
    model.cast_cache("q4_0", 1)
    result = llmlab.compare(model, PROMPT)
    assert result.blame.index[0] == 1
    assert list(result.blame_by("tensor").index) == ["KV cache of block 1", "KV cache of block 0"]
    fix = llmlab.repair(model, PROMPT, max_kl=result.kl / 10)
    assert [str(change) for change in fix.changes] == ['model.cast_cache(None, blocks="1")']


def test_the_background_check_names_the_formats(tmp_path):
    model = live(tmp_path, "q4_0", "gemma2")
    run = trace_record(llmlab.trace(model, PROMPT, max_new_tokens=2))
    checking = Checking.of(model, run, lambda: None)
    while not checking.check.done:
        checking.advance()
    check = checking.check
    assert (check.faults, check.differs, check.formats) == ([], None, ["weights in q4_0"])


@pytest.mark.parametrize("layout", ["llama", "granitemoe"])
def test_a_gguf_file_against_itself_and_its_original(tmp_path, layout):
    folder = original(tmp_path / "original", layout)
    model = load(as_gguf(folder, "Q8_0"))
    result = llmlab.compare(model, PROMPT)
    assert result.passed
    assert not result.costs
    assert "the same weights in q8_0" in str(result)
    model.quantize("q5_0", 1)
    result = llmlab.compare(model, PROMPT, reference=folder)
    assert result.first is None
    assert list(result.costs) == ["weights in q5_0 and q8_0"]
    assert "Smaller damage could hide" in str(result)


def test_a_damaged_gguf_file_names_its_tensor(tmp_path):
    folder, name = original(tmp_path / "original"), "blk.1.ffn_down.weight"

    def reverse(draft):
        draft.tensors[name] = draft.tensors[name][0][::-1].copy(), draft.tensors[name][1]

    result = llmlab.compare(load(as_gguf(folder, "Q8_0", reverse)), PROMPT, reference=folder)
    assert (result.first.site, result.first.cause) == ("blocks.1.mlp_out", "weights")
    assert name in str(result)
    assert "where q8_0 explains" in str(result)
    assert not result.costs


def test_a_small_edit_to_a_quantised_file_is_found_against_that_file(tmp_path):
    path = as_gguf(original(tmp_path / "original"), "Q4_0")
    model = load(path)
    edit_weight(model, "blk.1.ffn_down.weight", (3, 5), 0.01)
    assert llmlab.compare(model, PROMPT, reference=path).first.site == "blocks.1.mlp_out"


def test_a_damaged_expert_is_told_from_the_sound_ones(tmp_path):
    folder = original(tmp_path / "original", "qwen3_moe")
    name = "model.layers.1.mlp.experts.5.down_proj.weight"
    damaged = as_safetensors(folder, "fp8 tensor", lambda tensors: tensors[name].mul_(1.05))
    fault = llmlab.compare(load(damaged, dtype="float32"), PROMPT, reference=folder).first
    assert (fault.site, fault.cause, fault.expert) == ("blocks.1.moe.out", "weights", 5)
    assert name in str(fault)


@pytest.mark.parametrize(
    "format", ["fp8 block", "nvfp4", "gptq", pytest.param("nf4", marks=pytest.mark.full)]
)
def test_a_safetensors_checkpoint_against_its_original(tmp_path, format):
    folder = original(tmp_path / "original", hidden_size=192, intermediate_size=128)
    model = load(as_safetensors(folder, format), dtype="float32")
    result = llmlab.compare(model, "hi", reference=folder)
    assert result.first is None
    assert list(result.costs.values()) == [pytest.approx(result.kl, 0.01)]
    damaged = as_safetensors(folder, format, lambda tensors: tensors[DOWN][7].neg_())
    fault = llmlab.compare(load(damaged, dtype="float32"), "hi", reference=folder).first
    assert (fault.site, fault.cause) == ("blocks.1.mlp_out", "weights")
    assert DOWN in str(fault)


def moving_scales(forget=None):
    """As AWQ does: from each norm into its readers, and from up into down."""

    def move(tensors):
        for source, readers in {
            "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
            "mlp.up_proj": ["mlp.down_proj"],
        }.items():
            weight = tensors[f"model.layers.1.{source}.weight"]
            scales = (0.4 * torch.randn(len(weight))).exp()
            weight.view(len(weight), -1).div_(scales[:, None])
            for reader in set(readers) - {forget}:
                tensors[f"model.layers.1.{reader}.weight"] *= scales

    return move


@pytest.mark.parametrize(
    ("forget", "site"),
    [(None, None), ("self_attn.k_proj", "attn.k"), ("mlp.down_proj", "mlp.pre_linear")],
)
def test_scales_that_were_moved_between_weights_must_cancel(tmp_path, forget, site):
    folder = original(tmp_path / "original")
    model = load(as_safetensors(folder, "awq", moving_scales(forget)), dtype="float32")
    result = llmlab.compare(model, "hi", reference=folder)
    assert (result.first and result.first.site) == (site and f"blocks.1.{site}")
    assert ("as AWQ does" in str(result)) == (site is None)


def test_blame_goes_down_to_tensors(tmp_path):
    model = load(original(tmp_path))
    model.quantize("q8_0")
    model.quantize("q4_0", tensors=DOWN)
    result = llmlab.compare(model, PROMPT)
    assert result.blame.index[0] == result.blame_by("unit", "0-1").index[0] == 1
    table = result.blame_by("tensor", "embed,1")
    assert (len(table), table.index[0], table["format"].iloc[0]) == (8, DOWN, "q4_0")
    model.quantize(None, tensors=DOWN)
    assert table["kl"].iloc[0] == pytest.approx(llmlab.compare(model, PROMPT).kl, rel=1e-3)
    with pytest.raises(llmlab.LlmlabError, match="tensor"):
        result.blame_by("tensors")


def test_blame_by_tensor_borrows_from_another_checkpoint(tmp_path):
    folder = original(tmp_path / "original")
    damaged = as_safetensors(folder, "fp8 tensor", lambda tensors: tensors[UP].neg_())
    result = llmlab.compare(load(damaged, dtype="float32"), PROMPT, reference=folder)
    table = result.blame_by("tensor", 1)
    assert table.index[0] == UP
    assert table["kl"].iloc[0] < result.kl / 10
