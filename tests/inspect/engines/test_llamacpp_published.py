"""llama.cpp on SmolLM2, Pythia and Granite, in files that its own quantiser wrote."""

import ctypes
import itertools
import os
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from filelock import FileLock

import llmlab
from llmlab import LlamaCpp
from llmlab.inspect.engines.formats import weight_error
from tests.inspect.engines.gguf_files import quantise, runnable
from tests.support import GRANITE, PYTHIA, SMOLLM, load

pytestmark = pytest.mark.full

TEXT = "The lighthouse keeper counted 312 steps to the lamp, and wrote in his log:"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Makes each file once in a run, for all of its processes."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder

    def made(name, kind):
        path = folder / f"{Path(name).name}-{kind}.gguf"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                part = path.with_suffix(".part")
                if kind == "F16":
                    runnable(llmlab.load(name, placement="disk").path).quantise(kind).write(part)
                else:
                    quantise(made(name, "F16"), part, kind)
                part.rename(path)
        return path

    return made


def test_compare_finds_no_fault_in_a_sound_file_against_its_original(file):
    ids = load(SMOLLM, placement="disk").tokenizer.encode(TEXT)  # the file has no vocabulary
    result = llmlab.compare(load(file(SMOLLM, "Q4_K_M")), ids, reference=SMOLLM)
    assert (result.first, result.onset) == (None, None)
    assert cost(result, "q4_k") == pytest.approx(result.kl, rel=0.01)


def cost(result, word):
    (kl,) = [kl for name, kl in result.costs.items() if word in name]
    return kl


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        *itertools.product(
            [SMOLLM, PYTHIA],
            ["F16", "Q8_0", "Q4_0", "Q4_K_M"],
            [{"flash_attn": False}, {"flash_attn": True}],
        ),
        (SMOLLM, "Q4_0", {"flash_attn": False, "type_k": "q8_0"}),
        (SMOLLM, "Q4_K_M", {"flash_attn": True, "n_ubatch": 8}),
        (PYTHIA, "Q4_0", {"flash_attn": True, "type_k": "q8_0", "type_v": "q8_0"}),
    ],
)
def test_no_false_alarm(file, name, kind, options):
    result = llmlab.verify(LlamaCpp(file(name, kind), **options), name, TEXT, max_new_tokens=3)
    result.assert_passed()
    assert cost(result, "KV cache") > 0
    if kind != "F16":
        assert cost(result, "weights") > 0
        assert cost(result, "activations") > 0
    elif not options["flash_attn"]:  # a float16 matrix takes its input in float32
        assert not any("activations" in rounding for rounding in result.costs)


def test_no_false_alarm_on_a_mixture(tmp_path):
    """Its block 0 has scores beyond float16's range, and its experts have near ties."""
    folder, path = llmlab.load(GRANITE, placement="disk").path, tmp_path / "granite.gguf"
    runnable(folder, kind="F16").write(path)
    try:
        result = llmlab.verify(LlamaCpp(path), GRANITE, "The capital of France is")
    finally:
        path.unlink()  # 2.7 GB
    result.assert_passed()
    assert "blocks.23.moe.chosen" in set(result.table.site)


def test_a_rounded_cache_may_flip_a_softmax(file):
    engine = LlamaCpp(file(PYTHIA, "Q4_K_M"), type_k="q4_0", type_v="q4_0")
    assert llmlab.verify(engine, PYTHIA, "MIT License\n\nCopyright").first is None


def test_the_approximation_of_gelu_is_noted_with_its_cost(file):
    engine = LlamaCpp(file(PYTHIA, "F16"), flash_attn=False)
    result = llmlab.verify(engine, PYTHIA, TEXT, max_new_tokens=3)
    result.assert_passed()
    assert 0 < cost(result, "GELU") < 1e-4
    assert any("tanh" in note and f"{cost(result, 'GELU'):.2g}" in note for note in result.notes)


@pytest.mark.parametrize(
    ("kind", "cache", "low", "high"), [("Q8_0", "q8_0", 5e-5, 1e-3), ("F16", "q4_0", 0.02, 0.06)]
)
def test_a_quantised_cache_is_a_cost_and_no_fault(file, kind, cache, low, high):
    """llama.cpp#23044."""
    engine = LlamaCpp(file(SMOLLM, kind), flash_attn=True, type_k=cache, type_v=cache)
    result = llmlab.verify(engine, SMOLLM, TEXT, max_new_tokens=3)
    result.assert_passed()
    assert low < cost(result, "KV cache") < high
    assert 0.5 < sum(result.costs.values()) / result.kl < 2  # llama.cpp's own loss


def test_a_wrong_rotary_base(file):
    fault = llmlab.verify(LlamaCpp(file(SMOLLM, "Q4_K_M"), rope_freq_base=1e4), SMOLLM, TEXT).first
    assert (fault.site, fault.token) == ("blocks.0.attn.rot_q", 1)
    assert (fault.explanation.kind, fault.explanation.value) == ("rope_base", pytest.approx(1e4))


def test_an_overridden_epsilon(file):
    overrides = {"llama.attention.layer_norm_rms_epsilon": 1e-6}
    engine = LlamaCpp(file(SMOLLM, "Q4_K_M"), kv_overrides=overrides)
    fault = llmlab.verify(engine, SMOLLM, TEXT).first
    assert fault.site == "blocks.0.ln1"
    assert (fault.explanation.kind, fault.explanation.value) == ("eps", pytest.approx(1e-6))


def test_reversed_rows_in_a_quantised_file(file, tmp_path):
    """unsloth#2860. The same file passes above, as it was."""
    path = shutil.copy(file(SMOLLM, "Q8_0"), tmp_path / "damaged.gguf")
    (rows,) = [
        t.data for t in gguf.GGUFReader(path, "r+").tensors if t.name == "blk.2.ffn_down.weight"
    ]
    rows[:] = rows[::-1].copy()
    rows.flush()
    fault = llmlab.verify(LlamaCpp(path), SMOLLM, TEXT).first
    assert (fault.site, fault.cause) == ("blocks.2.mlp_out", "weights")
    assert 1.2 < fault.own < 1.8
    assert "blk.2.ffn_down.weight" in str(fault)


def test_weights_that_were_fitted_to_an_importance_matrix_pass(file):
    """Block 11 has SmolLM2's largest activations, so the quantiser neglects the other columns."""
    import llama_cpp

    dump = llmlab.capture(LlamaCpp(file(SMOLLM, "F16")), torch.arange(500, 564)[None])
    weight = dump.parameters.get(11, "mlp_out.weight").tensor
    importance = dump["blocks.11.mlp.post"][0].square().mean(0)
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int, pointer, pointer, count, count, count, pointer)
    pack = signature(("ggml_quantize_chunk", llama_cpp.llama_cpp._lib))
    for name in ("Q6_K", "Q5_K", "Q5_0", "Q4_K", "Q4_0", "IQ4_XS", "Q3_K", "Q2_K"):
        kind = gguf.GGMLQuantizationType[name]
        raw = np.empty(gguf.quant_shape_to_byte_shape(weight.shape, kind), np.uint8)
        pack(kind, weight.data_ptr(), raw.ctypes.data, 0, *weight.shape, importance.data_ptr())
        theirs = torch.from_numpy(gguf.dequantize(raw, kind))
        error, limit = weight_error(theirs, weight, name)
        assert error <= limit, name
        theirs[[5, 6]] = theirs[[6, 5]]
        error, limit = weight_error(theirs, weight, name)
        assert error > limit, name
