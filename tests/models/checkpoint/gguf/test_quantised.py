import warnings

import gguf
import numpy as np
import pytest
import torch

import llmlab
from llmlab import CheckpointError
from llmlab.kernels.formats import packed
from llmlab.kernels.formats.blocks import Blocks
from llmlab.models.model import engine_of
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.support import assert_logits_match, edit_weight, editing_tensors, load

PROMPT = "Hello there"
Kind = gguf.GGMLQuantizationType


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q5_1", "Q4_0"])
def test_the_model_runs_on_the_widened_values(tmp_path, path, kind, monkeypatch):
    monkeypatch.setattr(packed, "TILE", 1000)
    folder = checkpoint(tmp_path)
    model = load(convert(folder).quantise(kind).write(path), kernels="eager")
    with editing_tensors(folder) as tensors:  # blocks lie within rows, whatever the rows' order
        for name, tensor in tensors.items():
            if tensor.ndim == 2:
                raw = gguf.quantize(tensor.numpy(), Kind[kind])
                tensors[name] = torch.from_numpy(gguf.dequantize(raw, Kind[kind]))
    logits = load(folder, kernels="eager")(PROMPT)
    assert set(model.settings.dtypes.values()) == {"float32"}
    assert torch.equal(model(PROMPT), logits)
    device = llmlab.SimulatedDevice("sim", "1GiB")
    for placement in ("disk", {"embed,0": device, "1": ("disk", device), "2": ("cpu", device)}):
        model.place(placement)
        assert torch.equal(model(PROMPT), logits)


@pytest.mark.parametrize("kind", ["Q2_K", "Q4_K", "Q6_K", "IQ4_XS", "IQ2_XXS"])
def test_blocks_of_256_are_read_as_the_package_reads_them(tmp_path, path, kind):
    """It cannot write these, but any bytes are a block."""
    draft = convert(checkpoint(tmp_path, intermediate_size=512, num_hidden_layers=1))
    width = 2 * gguf.GGML_QUANT_SIZES[Kind[kind]][1]
    raw = np.random.default_rng(0).integers(0, 48, (96, width), np.uint8)
    draft.tensors["blk.0.ffn_down.weight"] = (raw, Kind[kind])
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = load(draft.write(path), kernels="eager")
    slow = [each for each in caught if f"in {kind.lower()}, which are widened" in str(each.message)]
    assert len(slow) == (kind == "IQ2_XXS")
    stored = next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.ffn_down.weight")
    expected = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
    assert torch.equal(model.weights[stored.name], expected)
    logits = model(PROMPT)
    model.place("disk")
    assert torch.equal(model(PROMPT), logits)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_the_fastest_kernels_decode_from_disk(draft, path, kind):
    draft.quantise(kind).write(path)
    expected = load(path, dtype="float16").generate(PROMPT, max_new_tokens=6)
    assert (
        load(path, dtype="float16", placement="disk").generate(PROMPT, max_new_tokens=6).token_ids
        == expected.token_ids
    )


def test_only_the_rows_of_a_prompt_are_widened(draft, path, monkeypatch):
    model = load(
        draft.quantise("Q8_0", "token_embd").write(path), placement="disk", kernels="eager"
    )
    shapes, widen = [], Blocks.widen
    monkeypatch.setattr(
        Blocks,
        "widen",
        lambda f, parts, n: shapes.append(len(parts["blocks"])) or widen(f, parts, n),
    )
    model("abc")
    assert shapes == [3]


@pytest.mark.parametrize("placement", ["cpu", "disk"])
@pytest.mark.parametrize("scale", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("name", "row", "site"),
    [
        ("blk.2.ffn_down.weight", 7, "blocks.2.mlp_out"),
        ("blk.1.attn_k.weight", 21, "blocks.1.attn.k"),  # its rows are in the converter's order
        ("token_embd.weight", ord("t"), "embed"),
    ],
)
def test_a_bad_block_scale_is_reported_by_tensor(draft, path, name, row, site, scale, placement):
    raw, _ = draft.quantise("Q8_0").tensors[name]
    raw[row, 34:36] = np.float16([scale]).view(np.uint8)  # of the row's second block
    with warnings.catch_warnings(action="error"):
        model = load(draft.write(path), kernels="eager", placement=placement)
        onset = llmlab.trace(model, PROMPT).onset
    assert (onset.site, onset.cause) == (site, "weights")
    assert f"{name}[{row}, 32]" in str(onset)
    edit_weight(model, name, (row, slice(32, 64)), 0.0)
    assert llmlab.trace(model, PROMPT).onset is None


def test_compare_shows_which_block_a_quantisation_costs(original, draft, path):
    model = load(draft.quantise("Q4_0", "blk.2.").write(path), kernels="eager")
    result = llmlab.compare(model, PROMPT, reference=original)
    assert result.first is None
    assert not result.table.wrong.any()
    assert result.kl > 1e-4
    assert result.blame.index[0] == 2
    assert result.blame.kl[2] < 1e-9
    assert llmlab.compare(model, PROMPT).first is None  # the file is its own default reference


def test_a_lookup_is_allowed_its_formats_error_and_no_more(original, draft, path):
    raw, _ = draft.quantise("Q8_0").tensors["token_embd.weight"]
    model = load(draft.write(path), kernels="eager")
    assert llmlab.compare(model, PROMPT, reference=original).first is None
    raw[ord("t")] = raw[ord("u")]
    model = load(draft.write(path), kernels="eager")
    first = llmlab.compare(model, PROMPT, reference=original).first
    assert (first.site, first.cause) == ("embed", "weights")
    assert "token_embd.weight" in str(first)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_plan_counts_packed_weights(original, draft, path, dtype):
    draft.quantise("Q4_0").write(path)
    options = {"memory": {"cpu": "1GiB"}, "context": 8, "dtype": dtype}
    plans = [llmlab.plan(source, **options) for source in (path, original)]
    model = load(path, dtype=dtype, kernels="eager")
    held = engine_of(model).held().total()
    assert plans[0].usage.weights["cpu"] == held <= 1.1 * path.stat().st_size
    assert llmlab.to_device_map(plans[0]) == llmlab.to_device_map(plans[1])
    assert llmlab.from_device_map(llmlab.to_device_map(plans[1]), path) == plans[1].placement

    room = int(plans[0].usage.working["cpu"] + 0.8 * held)
    tight = llmlab.plan(path, **options | {"memory": {"cpu": room}})
    assert "disk" in tight.placement.values()
    assert_logits_match(load(path, placement=tight, kernels="eager")(PROMPT), model(PROMPT))


def test_a_trace_is_saved_reported_and_repeated(draft, path, tmp_path):
    model = load(draft.quantise("Q4_0").write(path), kernels="eager", placement={"1-": "disk"})
    run = llmlab.trace(model, PROMPT, max_new_tokens=3)
    run.save(tmp_path / "trace")
    saved, scope = llmlab.load_trace(tmp_path / "trace"), {}
    exec(saved.to_code(), scope)
    assert scope["run"].stats.absmax.equals(run.stats.absmax)
    assert path.name in saved.report(tmp_path / "report.html").path.read_text()


@pytest.mark.parametrize(("kind", "width"), [("I32", 384), ("Q8_1", 120)])
def test_a_type_that_cannot_be_widened_is_named(draft, path, kind, width):
    draft.tensors["output.weight"] = (np.zeros((257, width), np.uint8), Kind[kind])
    with pytest.raises(CheckpointError, match=rf"stores output\.weight as {kind}"):
        load(draft.write(path))
