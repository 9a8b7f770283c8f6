"""Our Triton kernels and Liger's: in Triton's interpreter, and compiled for absent GPUs."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from llmlab import kernels
from llmlab.inspect.judging.errors import judge
from llmlab.kernels import liger
from llmlab.kernels.conformance.buffers import GuardedAllocations
from llmlab.kernels.conformance.running import run_case
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.formats.examples import FORMATS, like
from llmlab.kernels.formats.packed import Packed
from llmlab.kernels.ops import OPS
from llmlab.kernels.triton import decoding, packed, runtime
from tests.kernels.repeats import SMALL_SHAPES, unsteady
from tests.kernels.whole_model import assert_model_matches_eager
from tests.support import LAYOUTS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux only"),
]
interpreted = pytest.mark.skipif(
    not runtime.interpreting(), reason="there is a GPU, so the gpu tests run these kernels on it"
)
NO_SINKS = ("not supported", "triton lacks the option sinks")
SHARED_KIB = {75: 64, 80: 163, 86: 99, 90: 227}


def compiled_for(arch):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("triton_compile.py")
    return json.loads(subprocess.check_output([sys.executable, script, str(arch)], env=env))


@pytest.mark.full
@pytest.mark.parametrize("arch", SHARED_KIB)
def test_it_compiles_and_fits_in_shared_memory_with_its_barriers(arch):
    compiled = compiled_for(arch)
    assert len(compiled) == 25
    assert all(each["size"] > 0 and each["shared"] <= SHARED_KIB[arch] * 1024 for each in compiled)
    orders = [each["order"] for each in compiled if each["name"] == "decode"]
    assert len(orders) == 3
    for order in orders:
        assert_the_join_is_ordered(order)


def assert_the_join_is_ordered(order):
    """Stores, a barrier, one atomic for the whole GPU, a barrier, and loads that skip L1."""
    [at] = [index for index, name in enumerate(order) if name.startswith(("atom", "red"))]
    assert {"acq_rel", "gpu", "add"} <= set(order[at].split("."))
    assert order[at - 1].startswith("bar")
    assert order[at + 1].startswith("bar")
    assert [name for name in order[:at] if not name.startswith("bar")][-1].startswith("st.")
    loads = [name for name in order[at:] if name.startswith("ld.")]
    assert loads
    assert all("cg" in name.split(".") for name in loads)


def split_keys():
    """Three splits, and two sets of programs, since one takes only 16 of the heads."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, *n, 16, generator=generator) for n in ((18, 1), (1, 100), (1, 100))]


@interpreted
def test_the_order_in_which_splits_finish_changes_no_bit(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    attention, args, place = kernels.get("attention", "triton"), split_keys(), builder.set_grid_idx
    expected = attention(*args)
    assert builder.grid_dim == (1, 2, 3)
    assert judge(OpCall("attention", tuple(args), {}, torch.float32), expected).excess.max() <= 1
    for order in ((2, 1, 0), (0, 2, 1)):
        monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z, o=order: place(x, y, o[z]))
        with GuardedAllocations():  # so that a split that is read too early is NaN
            assert torch.equal(attention(*args), expected)


@interpreted
def test_an_interrupted_decode_does_not_spoil_the_next(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    attention, args, place = kernels.get("attention", "triton"), split_keys(), builder.set_grid_idx
    expected = attention(*args)

    def interrupting(x, y, z):
        if z == 1:
            raise KeyboardInterrupt
        place(x, y, z)

    with monkeypatch.context() as patch:
        patch.setattr(builder, "set_grid_idx", interrupting)
        with pytest.raises(KeyboardInterrupt):
            attention(*args)
    with GuardedAllocations():
        assert torch.equal(attention(*args), expected)


@interpreted
@pytest.mark.full
def test_the_check_for_races_notices_a_join_that_starts_early(monkeypatch):
    assert unsteady("triton", "float16", "cpu", SMALL_SHAPES, 4) == []
    counters, calls = decoding._counters, itertools.count()

    def early_once(device):
        return nullcontext(torch.full((4,), 2).int()) if next(calls) == 3 else counters(device)

    monkeypatch.setattr(decoding, "_counters", early_once)
    assert unsteady("triton", "float16", "cpu", SMALL_SHAPES[:1], 4) == [
        "(1, 6, 2, 130, 24): 1 results differ from the first"
    ]


@interpreted
@pytest.mark.usefixtures("short_cases")
@pytest.mark.parametrize(
    "op", ["attention", "softmax", pytest.param("linear", marks=pytest.mark.full)]
)
def test_conformance(op):
    report = kernels.check("triton", op)
    expected = {("passed", "")} | ({NO_SINKS} if op == "attention" else set())
    assert {(result.outcome, result.detail) for result in report.results} == expected, report


@interpreted
@pytest.mark.parametrize("format", [*packed.FORMATS, "fp8 in tiles"])
def test_linear_reads_the_packed_bytes_itself(format, monkeypatch):
    x = torch.randn(2, 3, 256, generator=torch.Generator().manual_seed(0)).half()
    weight = like(FORMATS[format], x.repeat(1, 3, 1).view(18, 256).roll(1, 1))
    expected = x.float() @ weight.widened().float().T
    monkeypatch.delattr(Packed, "rows")
    out = kernels.get("linear", "triton")(x, weight, None)
    assert (out - expected).abs().max() <= 1e-3 * expected.abs().max()


@interpreted
@pytest.mark.full
@pytest.mark.parametrize("format", packed.FORMATS)
def test_linear_with_the_tiles_of_a_gpu(format, monkeypatch):
    monkeypatch.setattr(packed, "interpreter_tiles", packed.gpu_tiles)
    (case,) = (case for case in OPS["linear"].cases if case.name == f"{format}, one block")
    kernel = kernels.registry.find("linear", "triton")
    result = run_case(kernel, case, torch.float32, torch.device("cpu"))
    assert result.outcome == "passed", result


@interpreted
def test_linear_widens_every_fp8_code_and_keeps_a_nan():
    codes = torch.arange(256, dtype=torch.uint8)[:, None]
    weight = Packed.of(FORMATS["fp8"], (256, 1), {"codes": codes, "scales": torch.ones(256, 1)})
    out = kernels.get("linear", "triton")(torch.ones(1, 1, 1), weight, None)
    torch.testing.assert_close(out[0].T, weight.widened(), rtol=0, atol=0, equal_nan=True)


@interpreted
def test_linear_is_chosen_only_by_its_own_name(model):
    model.use_kernels("triton")
    assert (model.kernels.attention[0], model.kernels.linear[0]) == ("triton", "eager")
    model.use_kernels("triton", op="linear")
    assert model.kernels.linear[0] == "triton"


@interpreted
@pytest.mark.full
@pytest.mark.usefixtures("long_cases")
def test_the_long_cases():
    report = kernels.check("triton")
    assert {result.outcome for result in report.results} == {"passed"}, report


@interpreted
@pytest.mark.full
@pytest.mark.parametrize("name", ["decoding after thousands", "queries after thousands"])
def test_long_cases_with_the_tiles_of_a_gpu(name, monkeypatch):
    monkeypatch.setattr(runtime, "needs_huge_tiles", lambda n_keys: False)
    (case,) = (case for case in OPS["attention"].cases if case.name == f"all options, {name}")
    kernel = kernels.registry.find("attention", "triton")
    result = run_case(kernel, case, torch.float16, torch.device("cpu"))
    assert result.outcome == "passed", result


@interpreted
@pytest.mark.parametrize("layout", LAYOUTS)
def test_whole_models(layout):
    assert_model_matches_eager(layout, "triton", "float16" if layout == "llama" else "float32")


@interpreted
def test_softmax_under_eager_attention(model):
    expected = model("hello")
    model.use_kernels("triton", op="softmax")
    assert model.kernels.softmax[0] == "triton"
    assert (model("hello") - expected).abs().max() < 1e-4


@interpreted
@pytest.mark.parametrize("n_queries", [1, 20])
@pytest.mark.parametrize("spread", [0.05, 1, 25])
def test_the_cap_is_as_exact_for_small_scores_as_for_large(spread, n_queries):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 2, n, 64, generator=generator) for n in (n_queries, 64, 64))
    call = OpCall("attention", (q * spread, k, v), {"softcap": 50.0}, torch.float32)
    out = kernels.get("attention", "triton")(*call.args, **call.options)
    assert judge(call, out).excess.max() < 0.25


@interpreted
def test_auto_never_takes_the_interpreter(model):
    model.use_kernels("auto")
    model.use_kernels("eager", op="attention")
    assert model.kernels.softmax[0] == "eager"


@interpreted
def test_ligers_rotary_runs_in_the_plain_interpreter():
    matrix = kernels.check("liger", dtype="float16").matrix["float16"]
    assert matrix.to_dict() == {
        "rms_norm": "not supported",
        "rope": "16 passed, 11 not supported, 1 not run",
        "activation": "not supported",
    }


@pytest.fixture
def fuller_interpreter(monkeypatch):
    """Adds the two things that Liger uses and the interpreter lacks."""
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from triton.runtime import interpreter

    convert = interpreter._implicit_cvt

    def floats_too(arg):
        if not isinstance(arg, float):
            return convert(arg)
        return tl.tensor(interpreter.TensorHandle(np.float32([arg]), tl.float32), tl.float32)

    monkeypatch.setattr(interpreter, "_implicit_cvt", floats_too)
    monkeypatch.setattr(rms_norm, "rsqrt", lambda x: tl.rsqrt(x))  # libdevice's is for GPUs only
    monkeypatch.setattr(liger, "INTERPRETED", {"rope", "rms_norm", "activation"})


@interpreted
@pytest.mark.usefixtures("fuller_interpreter", "short_cases")
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_liger(dtype):
    report = kernels.check("liger", dtype=dtype)
    assert report.passed, report
    assert all("lacks the option" in r.detail for r in report.results if r.outcome != "passed")
    assert_model_matches_eager("llama", "liger", dtype)
