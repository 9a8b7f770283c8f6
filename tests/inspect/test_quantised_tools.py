"""The tools besides `trace` and `compare`, on models with packed weights."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import llmlab
from llmlab.inspect import archive
from llmlab.inspect.judging.saved_calls import Case
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.formats.examples import FORMATS, like
from llmlab.kernels.formats.packed import Packed
from tests.inspect.quantised_models import as_gguf, as_safetensors, live, original
from tests.support import load

PROMPT = "Hello there"
SAVED = Path(__file__).parents[1] / "data" / "call-v1-packed.safetensors"


def test_zoom_repeats_a_quantised_run(tmp_path):
    model = live(tmp_path, "q4_0", "qwen3_moe", placement="disk")
    run = llmlab.trace(model, PROMPT, max_new_tokens=2)
    model.quantize(None)
    assert llmlab.zoom(model, run, 1)._record.differs is None


def test_headroom_measures_the_weights_as_they_are_held(tmp_path):
    model = live(tmp_path, "q4_0", kernels="eager")
    room = llmlab.headroom(model, PROMPT).set_index("site")
    assert room.absmax["logits"] == pytest.approx(float(model(PROMPT).abs().max()), rel=1e-5)


def test_survey_keeps_a_models_formats(tmp_path):
    model = live(tmp_path, "q5_1")
    cell = llmlab.survey(model, dtypes="float32", kernels="int8", max_new_tokens=0).table.iloc[0]
    assert cell.status == "ok"
    assert cell.kl > 1e-3


def test_repair_takes_back_only_the_quantisation_that_harms(tmp_path):
    model = live(tmp_path, "q8_0")
    model.quantize("q4_0", 1)
    fix = llmlab.repair(model, PROMPT, max_kl=1e-3)
    assert [str(change) for change in fix.changes] == ['model.quantize(None, blocks="1")']
    assert fix.kl <= 1e-3 < fix.kl_before
    assert fix.extra_bytes > 0


def test_verify_takes_a_quantised_checkpoint_as_what_is_right(tmp_path):
    model = load(path := as_gguf(original(tmp_path / "original"), "Q4_0"))
    run = llmlab.trace(model, PROMPT, keep=["*.resid_post", "logits"])
    dump = {"token_ids": torch.tensor(list(PROMPT.encode()))}
    dump |= {site: run[site] for site in ("blocks.0.resid_post", "blocks.1.resid_post", "logits")}
    assert llmlab.verify(dump, path).passed
    assert llmlab.verify(dump, model).passed


@pytest.mark.filterwarnings("ignore:.*also asks for quantised activations")
def test_verify_finds_an_engine_that_drops_the_scales_of_an_fp8_checkpoint(tmp_path):
    folder = as_safetensors(original(tmp_path / "original"), "fp8 tensor")
    engine, stored = load(folder, dtype="float32"), load_file(folder / "model.safetensors")
    for name in (f"model.layers.0.mlp.{each}_proj.weight" for each in ("gate", "up")):
        engine.weights[name] = stored[name].float()
    sites = ["blocks.0.ln2", "blocks.0.mlp.pre", "blocks.0.resid_post", "logits"]
    run = llmlab.trace(engine, PROMPT, keep=sites)
    dump = {"token_ids": torch.tensor(list(PROMPT.encode())), **{s: run[s] for s in sites}}
    fault = llmlab.verify(dump, folder).first
    assert (fault.site, fault.explanation.kind) == ("blocks.0.mlp.pre", "scale_factor")


def spy():
    """Registers the backend "spy", and gives the list of the weights that it is handed."""
    seen = []

    @llmlab.kernels.register("linear", "spy", formats=["q4_0", "fp8", "int4", "nf4", "nvfp4"])
    def linear(x, weight, bias):
        seen.append(weight)
        return llmlab.kernels.get("linear")(x, weight, bias)

    return seen


def save_call(path, format):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(1, 2, 64, generator=generator), torch.randn(3, 64, generator=generator)
    call = OpCall("linear", (x, like(FORMATS[format], weight), None), {}, torch.float32)
    Case.copy(call, {}, None).save(path, "logits", "eager", "a test")


@pytest.mark.parametrize("format", ["fp8 in tiles", "int4", "nf4", "nvfp4", "q8_0"])
def test_a_saved_call_is_packed_for_a_kernel_that_takes_its_format(tmp_path, format):
    seen = spy()
    save_call(path := tmp_path / "call.safetensors", format)
    assert llmlab.replay(path, "spy").passed
    assert llmlab.replay(path, "int8").passed
    assert getattr(seen[0], "format", None) == (None if format == "q8_0" else FORMATS[format])


def test_a_released_packed_call_opens_and_an_edited_one_is_refused(tmp_path):
    seen = spy()
    assert llmlab.replay(SAVED, "spy").passed
    assert isinstance(seen[0], Packed)
    with archive.reading(SAVED, "call") as (document, tensors):
        tensors["weight"][0, 0] += 1
    archive.write(path := tmp_path / "call.safetensors", "call", document, tensors)
    with pytest.raises(llmlab.LlmlabError, match="damaged"):
        llmlab.replay(path)
