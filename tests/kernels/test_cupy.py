"""The CUDA kernels without a GPU: compiled by NVRTC, and run on the CPU."""

import contextlib
import itertools
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from llmlab import kernels
from llmlab.kernels import registry
from llmlab.kernels.cupy import backend, driver, launching, sources
from tests.kernels.cuda_host import ORDERS, HostLauncher
from tests.kernels.whole_model import assert_model_matches_eager
from tests.support import DTYPES, LAYOUTS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC and fibers need Linux")
FILES = sorted(set(sources.FILES.values()))


@pytest.fixture
def host(monkeypatch):
    launcher = HostLauncher()
    monkeypatch.setattr(driver, "launch", launcher)
    monkeypatch.setattr(launching, "_launches", {})
    monkeypatch.setattr(driver, "unavailable", lambda device, dtype: None)
    return launcher


@pytest.mark.slow
@pytest.mark.parametrize("arch", [75, 80, 90])
@pytest.mark.parametrize("file", FILES)
def test_every_variant_compiles(file, arch):
    from cupy.cuda import compiler

    # What CuPy adds to our options when it compiles for a GPU.
    added = ("-ftz=true", f"-arch=sm_{arch}", "--device-as-default-execution-space")
    names, options = sources.variants(file), sources.OPTIONS + added
    cubin, mapping = compiler._NVRTCProgram(
        sources.source(file), file, name_expressions=names, method="cubin"
    ).compile(options)
    assert cubin.startswith(b"\x7fELF")
    assert all(mapping[name].encode() in cubin for name in names)

    ptx = compiler._NVRTCProgram(sources.source(file), file, name_expressions=names).compile(
        options
    )[0]
    entries = {re.match(r"\w+", text)[0]: text for text in ptx.decode().split(".entry ")[1:]}
    for name in names:
        code = entries[mapping[name]]
        assert ".local" not in code, f"{name} keeps an array out of registers"
        if not re.search(r", 1[,>]", name):
            accesses = re.findall(r"(?:ld|st)\.global(?:\.nc)?(\.v\d)?\.[a-z](\d+)", code)
            assert {int(v[2:] or 1) * int(bits) for v, bits in accesses} == {128}, name


@pytest.mark.slow
@pytest.mark.parametrize(
    "order", [pytest.param(o, marks=() if o == "shuffled" else pytest.mark.full) for o in ORDERS]
)
@pytest.mark.usefixtures("short_cases")
def test_conformance(host, order):
    host.order = order
    report = kernels.check("cupy", device="cpu")
    assert {result.outcome for result in report.results} == {"passed"}, report
    assert set(host.launched) == {name for file in FILES for name in sources.variants(file)}


@pytest.mark.full
@pytest.mark.usefixtures("long_cases")
def test_the_long_cases(host):
    report = kernels.check("cupy", device="cpu")
    assert {result.outcome for result in report.results} == {"passed"}, report


@pytest.mark.slow
@pytest.mark.usefixtures("short_cases")
def test_blocks_take_several_turns_when_the_grid_is_capped(host, monkeypatch):
    monkeypatch.setattr(launching, "MOST_BLOCKS", 2)
    host.order = "shuffled"
    assert kernels.check("cupy", dtype="float16", device="cpu").passed


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_whole_models(host, layout, dtype):
    assert_model_matches_eager(layout, "cupy", dtype)
    assert host.launched


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "old", "new"),
    [
        ("rms_norm", "__syncthreads();  // all are written", ""),
        ("rms_norm", "__syncthreads();  // all are read, so the next row may write", ""),
        ("add", "index.i2 * x##_2", "int(index.i2 * x##_2)"),
        ("add", "width / V, [&]", "width / V + 1, [&]"),
    ],
    ids=["first-barrier", "second-barrier", "32-bit-offset", "past-the-row"],
)
@pytest.mark.usefixtures("short_cases")
def test_the_host_run_exposes_a_planted_fault(host, monkeypatch, op, old, new):
    monkeypatch.setattr(launching, "MOST_BLOCKS", 2)
    assert old in sources.source(sources.FILES[op])
    host.edit = lambda source: source.replace(old, new)
    assert kernels.check("cupy", op, dtype="float16", device="cpu").failures


@pytest.mark.slow
@pytest.mark.usefixtures("short_cases")
def test_the_host_run_exposes_a_misaligned_vector(host, monkeypatch):
    monkeypatch.setattr(launching, "_aligned", lambda tensor, strides: strides[3] == 1)
    (failure,) = kernels.check("cupy", "add", dtype="float16", device="cpu").failures
    assert (failure.case, "misaligned address" in failure.detail) == ("offset view", True)


@pytest.mark.slow
def test_copy_between_every_pair_of_dtypes_rounds_every_value_correctly(host):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    low = torch.tensor([0, 1, 0x0FFF, 0x1000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    values = [every.short().view(torch.float16), every.short().view(torch.bfloat16)]
    values.append((every[:, None] << 16 | low).view(torch.float32))
    for src, dtype in itertools.product(values, [value.dtype for value in values]):
        got = backend.copy(src, torch.empty_like(src, dtype=dtype))
        torch.testing.assert_close(got, src.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_broadcasts_many_axes_and_bad_arguments(host):
    a = torch.randn(2, 3, 2, 3, 2, 5, generator=torch.Generator().manual_seed(0))
    scrambled = a.permute(5, 3, 1, 4, 2, 0)
    assert torch.equal(backend.add(scrambled, a[0, 0, 0, 0, :, 0]), scrambled + a[0, 0, 0, 0, :, 0])
    torch.testing.assert_close(backend.softmax(scrambled), scrambled.softmax(-1))
    assert backend.add(a[:0], a[:0]).shape == a[:0].shape
    with pytest.raises(ValueError, match="float16"):
        backend.add(a, a.half())
    with pytest.raises(RuntimeError, match="size"):
        backend.rms_norm(a, torch.ones(4), 1e-5)


def test_the_launch_is_on_the_tensors_device_and_torchs_stream(monkeypatch):
    """With CuPy's and torch's CUDA calls replaced: this shows what is asked, not that it works."""
    active, launches = [], []

    @contextlib.contextmanager
    def scope(value):
        active.append(value)
        yield
        active.pop()

    stream = SimpleNamespace(from_external=lambda s: scope(s.__cuda_stream__()))
    cupy = SimpleNamespace(cuda=SimpleNamespace(Device=scope, Stream=stream))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda d: SimpleNamespace(cuda_stream=70 + d.index)
    )
    monkeypatch.setattr(
        driver, "_function", lambda *key: lambda *a: launches.append((*active, key[2], *a))
    )
    monkeypatch.setattr(driver, "_stream", driver._stream.__wrapped__)
    driver.launch("rope.cu", "rope<f16, 8, true>", torch.device("cuda:3"), 5, 64, [1])
    assert launches == [(3, (0, 73), 3, (5,), (64,), (1,))]


def test_it_has_every_op_of_a_dense_model_but_the_matrix_products():
    dense = {"rms_norm", "layer_norm", "rope", "softmax", "activation", "add", "copy"}
    assert set(registry.ops_of("cupy")) == dense
