import math
import re
import warnings

import pytest
import torch

import llmlab
from llmlab.inspect.shrinking import shrink as shrinking
from llmlab.inspect.shrinking.matrices import FORMATS
from llmlab.inspect.shrinking.sensitivity import Sensitivity
from llmlab.models.model import engine_of
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.models.checkpoint.quantised.writing import quantised
from tests.support import ALL_LAYOUTS, DOWN, UP, edit_weight, load, random_ids, tiny

SEEN, UNSEEN = (random_ids(2, 32, seed=seed).tolist() for seed in (0, 1))
QUICK = ("gpt2", "gemma2", "granitemoe", "qwen3_5_moe", "nemotron_h")


@pytest.fixture
def model(tmp_path):
    return load(checkpoint(tmp_path), kernels="eager")


def held(model):
    """The bytes of the tensors that the model really has in memory."""
    return sum(tensor.nbytes for tensor in engine_of(model).residency.tensors.values())


def least(model):
    with pytest.raises(llmlab.LlmlabError, match="cannot fit in 1 bytes") as refusal:
        llmlab.shrink(model, SEEN, size=1)
    return int(re.search(r"can take is ([\d,]+)", str(refusal.value))[1].replace(",", ""))


@pytest.mark.parametrize(
    "layout",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.full) for each in ALL_LAYOUTS],
)
def test_the_printed_calls_give_the_settings_the_bytes_and_the_kl(layout):
    model = tiny(layout, kernels="eager")  # 32 does not divide the rows of some matrices
    size = least(model) + 30_000
    model.quantize("fp8", "1")
    before = model.settings
    result = llmlab.shrink(model, SEEN[:1], size=size)
    assert model.settings == before
    with warnings.catch_warnings(action="error"):
        exec(repr(result), {"model": model})
    assert model.settings == result.settings
    assert held(model) == result.bytes <= size
    assert result.kl == pytest.approx(llmlab.scan(model, SEEN[:1]).kl, rel=1e-3)
    assert result.table.estimated_kl.sum() > 0


def test_a_fragile_tensor_keeps_more_bits_and_no_uniform_format_does_as_well(model):
    # The function stays as it was, but a few huge columns now set the scale of their blocks.
    up, down = model.weights[UP], model.weights[DOWN]
    up[::32] /= 30
    down[:, ::32] *= 30
    model.weights[UP], model.weights[DOWN] = up, down
    uniform = {}
    for format in FORMATS:
        model.quantize(format)
        uniform[format] = held(model), llmlab.scan(model, UNSEEN).kl
    for format in ("q4_1", "q5_1"):
        size = uniform[format][0]
        result = llmlab.shrink(model, SEEN, size=size)
        assert result.table.estimated_kl_q4_0.idxmax() == DOWN
        assert result.table.format[DOWN] == "q8_0"
        model.apply(result.settings)
        best = min(kl for n_bytes, kl in uniform.values() if n_bytes <= size)
        assert llmlab.scan(model, UNSEEN).kl < 0.8 * best
    assert "set through model.weights" in repr(result)


def test_a_mixture_does_better_than_in_one_format(tmp_path):
    model = load(checkpoint(tmp_path, "granitemoe"), kernels="eager")
    model.quantize("q5_0")
    uniform = llmlab.scan(model, UNSEEN).kl
    model.apply(llmlab.shrink(model, SEEN, size=held(model)).settings)
    assert llmlab.scan(model, UNSEEN).kl < 0.5 * uniform


@pytest.mark.parametrize("odd", [torch.Tensor.to_sparse, lambda ids: ids.to("meta")])
def test_prompts_without_plain_values_are_refused(model, odd):
    with pytest.raises(llmlab.LlmlabError, match="Give an ordinary tensor"):
        llmlab.shrink(model, odd(random_ids(2, 4)), size="1GB")


def test_the_estimate_for_one_tensor_is_near_its_measured_kl(model):
    prompts = random_ids(6, 48).tolist()
    table = llmlab.shrink(model, prompts, size="1GB").table
    for name in (DOWN, "model.layers.0.self_attn.k_proj.weight", *table.index[[0, -1]]):
        model.quantize(None)
        model.quantize("q4_0", tensors=name)
        assert table.estimated_kl_q4_0[name] == pytest.approx(
            llmlab.scan(model, prompts).kl, rel=0.3
        )


def test_the_least_size_can_be_reached_and_one_byte_less_cannot(model):
    size = least(model)
    result = llmlab.shrink(model, SEEN, size=size)
    assert (result.bytes, set(result.table.format)) == (size, {"mxfp4"})
    assert [line for line in repr(result).splitlines() if line.startswith("model")] == [
        'model.quantize("mxfp4")'
    ]
    with pytest.raises(llmlab.LlmlabError, match=f"can take is {size:,}"):
        llmlab.shrink(model, SEEN, size=size - 1)


def test_with_room_for_everything_nothing_is_rounded(model):
    result = llmlab.shrink(model, SEEN, size="1GB")
    assert (result.settings, result.bytes, result.kl) == (model.settings, held(model), 0)
    assert "model.quantize(None)" in result._repr_html_()


def test_a_tied_tensor_has_one_format_and_counts_once(tmp_path):
    model = load(checkpoint(tmp_path, tie_word_embeddings=True), dtype="bfloat16", kernels="eager")
    result = llmlab.shrink(model, SEEN, size=least(model) + 40_000)
    assert result.settings.formats["embed"] == result.settings.formats["head"] != ()
    model.apply(result.settings)
    assert held(model) == result.bytes
    assert result.kl == pytest.approx(llmlab.scan(model, SEEN).kl, rel=0.05)


def test_a_quantised_checkpoint_is_only_made_smaller(tmp_path):
    path = convert(checkpoint(tmp_path)).quantise("Q5_0").write(tmp_path / "a.gguf")
    model = load(path, kernels="eager")
    result = llmlab.shrink(model, SEEN, size=held(model) - 10_000)
    assert {"q5_0"} < set(result.table.format) <= {"q5_0", "q4_1", "q4_0", "mxfp4"}
    assert "already quantised" in repr(result)
    assert "--allow-requantize" in result.llama_quantize
    model.apply(result.settings)
    assert held(model) == result.bytes
    assert result.kl == pytest.approx(llmlab.scan(model, SEEN).kl, rel=1e-2)


@pytest.mark.filterwarnings("ignore:.*asks for quantised activations")
@pytest.mark.parametrize("stored", ["fp8 block", "gptq"])
def test_a_stored_format_that_llama_cpp_lacks_can_stay(stored, tmp_path):
    quantised(tmp_path, stored)
    model = load(tmp_path, kernels="eager", dtype="float32")
    result = llmlab.shrink(model, SEEN[:1], size=held(model) - 10_000)
    model.apply(result.settings)
    assert held(model) == result.bytes
    assert "llama-quantize cannot do the same" in repr(result)
    with pytest.raises(llmlab.LlmlabError, match=r"stays in (fp8|int4), which it cannot make"):
        _ = result.llama_quantize


def test_prompts_in_several_groups_give_nearly_the_same(model, monkeypatch):
    whole = llmlab.shrink(model, SEEN, size="220kB")
    groups, add = [], Sensitivity.add
    monkeypatch.setattr(shrinking, "_MOST_KEPT", 1)
    monkeypatch.setattr(Sensitivity, "add", lambda s, p, t: (groups.append([*p]), add(s, p, t)))
    with torch.inference_mode():
        apart = llmlab.shrink(model, SEEN, size="220kB")
    assert groups == [[0], [1]]
    assert apart.settings == whole.settings
    assert apart.kl == pytest.approx(whole.kl)


def test_an_interrupt_leaves_the_model_as_it_was(model):
    def interrupt(x, site):
        raise KeyboardInterrupt

    before, logits = model.settings, model(SEEN[0])
    with model.hook("blocks.2.mlp_out", interrupt), pytest.raises(KeyboardInterrupt):
        llmlab.shrink(model, SEEN, size="220kB")
    assert model.settings == before
    assert torch.equal(model(SEEN[0]), logits)
    assert not any(tensor.requires_grad for tensor in engine_of(model).residency.tensors.values())
    assert not engine_of(model).store.spool._kept


def test_a_run_that_is_not_finite_is_said_to_be(model):
    with model.hook("blocks.2.mlp_out", lambda x, site: x * math.inf):
        result = llmlab.shrink(model, SEEN, size="220kB")
    assert result.kl == math.inf
    assert "not finite" in repr(result)
    assert "hooks" in repr(result)
    edit_weight(model, UP, (1, 2), math.nan)
    with pytest.raises(llmlab.LlmlabError, match="prompt 0 is not finite after block 1"):
        llmlab.shrink(model, SEEN, size="220kB")
