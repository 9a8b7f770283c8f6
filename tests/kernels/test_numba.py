import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from llmlab import kernels
from llmlab.kernels import eager
from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.numba import instructions, machine, worker
from llmlab.kernels.numba.packed import loops
from tests.kernels.whole_model import assert_model_matches_eager
from tests.support import DTYPES, LAYOUTS, MIXED_LAYOUTS, tiny

HALVES = [torch.float16, torch.bfloat16]


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


@pytest.mark.usefixtures("short_cases")
def test_conformance(monkeypatch):
    monkeypatch.setattr(machine, "native_rows", lambda: 24)  # so that it covers the BLAS path
    report = kernels.check("numba", device="cpu")
    assert {result.outcome for result in report.results} == {"passed"}, report


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_whole_models(layout, dtype):
    assert_model_matches_eager(layout, "numba", dtype)


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_whole_mixtures_and_hybrids(layout):
    """In float32 only: in half precision, rounding sends tokens to other experts."""
    assert_model_matches_eager(layout, "numba")


@pytest.mark.parametrize("layout", ["llama", *MIXED_LAYOUTS])
def test_auto_takes_it_on_the_cpu(layout):
    assert set(tiny(layout).kernels.drop(columns="notes").loc[1]) == {"numba", ""}


def test_auto_says_why_if_pytorch_has_no_usable_openmp(monkeypatch):
    monkeypatch.setattr(machine, "_runtime", lambda: None)
    monkeypatch.setattr(machine, "_missing", machine._missing.__wrapped__)
    table = tiny().kernels
    assert (table.linear[0], table.attention[0]) == ("eager", "sdpa")
    assert "numba needs a PyTorch whose OpenMP" in table.notes[0]


@pytest.mark.parametrize("dtype", HALVES)
def test_every_value_widens_and_rounds_correctly(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    low = torch.tensor(
        [0, 1, 0x0FFF, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xF000], dtype=torch.int32
    )
    for src, to in (
        (every.short().view(dtype), torch.float32),
        ((every[:, None] << 16 | low).view(torch.float32), dtype),
    ):
        got = machine.run(instructions.convert(src, torch.empty_like(src, dtype=to)), dtype)
        torch.testing.assert_close(got, src.to(to), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", eager.ACTIVATIONS)
def test_activations_over_their_whole_range(kind):
    x = torch.cat([torch.linspace(-100, 100, 20_001), torch.tensor([-3e38, -1e20, 1e20, 3e38])])
    got, true = (
        kernels.get("activation", "numba")(x, None, kind=kind),
        eager.activation(x.double(), None, kind=kind),
    )
    torch.testing.assert_close(got.double(), true, rtol=1e-6, atol=5e-7)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("native_rows", [24, 512])
def test_a_long_product_over_several_tiles(dtype, native_rows, monkeypatch):
    monkeypatch.setattr(machine, "native_rows", lambda: native_rows)
    x, weight, bias = (
        noise(2, 20, 700, dtype=dtype),
        noise(3101, 700, dtype=dtype),
        noise(3101, dtype=dtype),
    )
    true = x.double() @ weight.double().T + bias
    torch.testing.assert_close(
        kernels.get("linear", "numba")(x, weight, bias), true.to(dtype), rtol=8e-3, atol=1e-3
    )


def test_the_bits_depend_on_neither_threads_nor_batch():
    linear, x, weight = kernels.get("linear", "numba"), noise(1, 5, 333), noise(1001, 333)
    expected, before = linear(x, weight, None), torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            assert torch.equal(
                torch.cat([linear(row, weight, None) for row in x.split(1, 1)], 1), expected
            )
    finally:
        torch.set_num_threads(before)


def test_models_run_side_by_side_in_background_threads():
    models = [tiny(layout, dtype="float16") for layout in ("llama", "gpt2", "bloom")]
    expected = [model.generate("x" * 40) for model in models]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda model: model.generate("x" * 40), models)) == expected


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("linear", (noise(1, 8), noise(3, 7), None)),
        ("linear", (noise(1, 8), noise(3, 8).half(), None)),
        ("linear", (noise(600, 8).half(), noise(3, 7).half(), None)),
        ("rms_norm", (noise(1, 8), noise(9), 1e-5)),
        ("add", (noise(1, 8), noise(1, 8).to("meta"))),
        ("add", (noise(1, 8).double(), noise(1, 8).double())),
        ("rope", (noise(1, 1, 2, 4), noise(1, 2, 3), noise(1, 2, 3))),
        ("attention", (noise(1, 3, 1, 4), noise(1, 2, 1, 4), noise(1, 2, 1, 4))),
    ],
)
def test_bad_arguments_never_reach_the_native_code(op, args):
    with pytest.raises((ValueError, RuntimeError)):
        kernels.get(op, "numba")(*args)


@pytest.mark.full
@pytest.mark.parametrize("features", ["", "+avx2,+fma,+f16c"], ids=["no-f16c", "avx2"])
def test_older_processors(features, tmp_path):
    if features and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this processor has no AVX2")
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    env = {**os.environ, **target, "NUMBA_CACHE_DIR": str(tmp_path)}
    packed = "tests/kernels/test_packed.py::test_int8_conforms_in_each_of_ggufs_formats[float32]"
    tests = [__file__, packed, "-k", "test_conformance or every_value or int8_conforms"]
    command = [sys.executable, "-m", "pytest", "-q", *tests]
    assert "4 passed" in subprocess.check_output(command, env=env, text=True)


@pytest.mark.slow
def test_a_second_process_loads_the_code_from_disk():
    tiny(dtype="float16").generate("hi", max_new_tokens=1)
    loops.compiled(Blocks("q4_0"), "floats")
    script = """if True:
        import torch
        from llmlab.kernels.formats.blocks import Blocks
        from llmlab.kernels.numba import products, worker
        from llmlab.kernels.numba.packed import loops

        print(worker.compile_worker().cache_hits)
        print(worker.compile_routine(products.linear, torch.float16).cache_hits)
        print(loops.compiled(Blocks("q4_0"), "floats").cache_hits)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n1\n1\n"


def test_a_dense_model_compiles_nothing_of_mixtures_or_recurrent_mixers(monkeypatch):
    needed, routine = set(), machine._routine
    monkeypatch.setattr(
        machine, "_routine", lambda code, dtype: needed.add(code) or routine(code, dtype)
    )
    tiny().generate("hi", max_new_tokens=2, stop_at_eos=False)
    names = {worker.ROUTINES[code].__name__ for code in needed}
    assert names == {"linear", "attention", "by_row", "measure"}


@pytest.mark.slow
def test_it_compiles_for_arm(tmp_path):
    """With eight lanes and hardware float16, as on Arm, through the Arm backend of LLVM."""
    script = """if True:
        import re, torch
        from llvmlite import binding
        from llmlab.kernels.formats.examples import FORMATS
        from llmlab.kernels.numba import worker
        from llmlab.kernels.numba.packed import loops

        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        routines = dict.fromkeys(worker.ROUTINES.values())
        compiled = [worker.compile_routine(routine, torch.float16) for routine in routines]
        compiled += [loops.compiled(FORMATS[name], "floats") for name in ("q4_k", "nvfp4")]
        compiled.append(loops.compiled(FORMATS["q5_0"], "integers"))
        for each in (worker.compile_worker(), *compiled):
            # The x86 backend has already rewritten the atomic in Numba's own reference counting.
            code = each.inspect_llvm().replace("llvm.x86.atomic", "atomic").replace(" immarg", "")
            module = binding.parse_assembly(re.sub(r"(?m)^target .*$", "", code))
            module.triple = "aarch64-unknown-linux-gnu"
            target = binding.Target.from_triple(module.triple)
            print(target.create_target_machine().emit_assembly(module))
    """
    target = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+avx,+f16c"}
    env = {**os.environ, **target, "NUMBA_CACHE_DIR": str(tmp_path)}
    assembly = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert all(instruction in assembly for instruction in ("fcvtl", "fcvtn", "fmla"))
    assert "hfsf" not in assembly  # a call to convert float16, which the JIT could not link
