"""`numba` and `int8` on packed weights. `test_numba.py` runs numba's conformance in each format."""

import ctypes
import mmap
from dataclasses import replace

import gguf
import pytest
import torch

import llmlab
from llmlab import kernels
from llmlab.dtypes import parse_dtype
from llmlab.kernels import int8, registry
from llmlab.kernels.conformance.running import run_cases
from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.examples import FORMATS, like
from llmlab.kernels.formats.packed import Packed
from llmlab.kernels.formats.scaled import Fp8, Integers
from llmlab.kernels.numba import encoders, machine
from llmlab.kernels.numba.instructions import BadArgumentError
from llmlab.kernels.numba.packed import layout
from llmlab.kernels.ops import OPS
from llmlab.kernels.timing import benching
from tests.inspect.engines.gguf_files import quantise, tiny_file
from tests.kernels.test_formats import assert_same, random_packed
from tests.models.forward import test_tape
from tests.models.forward.test_tape import OPTIONS, op_by_op, replayed  # noqa: F401
from tests.support import DTYPES, load, random_ids, tiny

pytestmark = pytest.mark.filterwarnings("ignore:A row of")  # tiny MLPs are not whole blocks

BACKENDS = ("numba", "int8")
NATIVE = {name: format for name, format in FORMATS.items() if layout.is_native(format, 256)}
GGUF = {name: format for name, format in NATIVE.items() if isinstance(format, Blocks)}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_right(backend, op, *args):
    """Against the op in float64, on the input as the kernel rounds it."""
    kernel = registry.find(op, backend)
    x, *rest = kernel.rounded(args)
    wide = [arg.widened().double() if isinstance(arg, Packed) else arg for arg in rest]
    true, out = OPS[op].definition(x.double(), *wide), kernel.direct(*args)
    assert (out - true).abs().max() <= 2e-6 * true.abs().max()
    return out


@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_conforms_in_each_of_ggufs_formats(dtype):
    cases = [
        (registry.find(op, "int8"), case, parse_dtype(dtype))
        for op in ("linear", "expert_linear")
        for case in OPS[op].cases
        if case.format in (None, *GGUF.values())
        if case.quick or (case.format and (op, dtype) == ("linear", "float32"))
    ]
    results = list(run_cases(cases, torch.device("cpu")))
    assert [result for result in results if result.outcome != "passed"] == []
    assert {case.format for _, case, _ in cases} >= {*GGUF.values(), None}


@pytest.mark.parametrize(
    "format", [*NATIVE.values(), Integers(2, 64), Integers(4, 96, torch.float32, True)], ids=repr
)
def test_any_bytes_widen_natively_to_the_same_values(format):
    weight = random_packed(format, (70, 512))
    if isinstance(format, Fp8):  # the native code needs 256 times a scale to be finite
        weight.parts["scales"].clamp_(-1e36, 1e36)
    got = machine.run(encoders.widen_rows(weight, 3, torch.empty(66, 512)), torch.float32)
    expected = weight.rows(slice(3, 69))
    assert torch.equal(got.isfinite(), expected.isfinite())
    assert_same(got[got.isfinite()], expected[got.isfinite()])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "at"),
    [("q8_0", 0), ("q5_0", 0), ("q4_0", 0), ("q4_1", 2), ("q4_k", 2), ("q6_k", 208), ("fp8", None)],
)
def test_a_bad_scale_gives_nan_where_eager_does(name, at, backend, bad):
    format = FORMATS[name]
    width = 5 * max(32, format.block)
    weight, x = like(format, noise(9, width)), noise(1, 5, width)
    if at is None:
        weight.parts["scales"][6] = bad
    else:
        block = weight.parts["blocks"][6].view(5, -1)[3]
        block[at : at + 2] = torch.tensor([bad]).half().view(torch.uint8)
    expected = kernels.get("linear")(x, weight, None).isnan()
    assert expected.sum((0, 1)).tolist() == [0] * 6 + [5, 0, 0]
    assert torch.equal(kernels.get("linear", backend)(x, weight, None).isnan(), expected)


def test_int8_multiplies_what_ggufs_q8_0_makes_of_the_input():
    x, weight = noise(1, 3, 576), like(Blocks("q4_0"), noise(50, 576))
    kind = gguf.GGMLQuantizationType.Q8_0
    rounded = torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), kind), kind))
    assert_same(int8.rounded_input(x, weight.format), rounded)
    out, wide = kernels.get("linear", "int8")(x, weight, None), weight.widened().double().T
    assert (out - rounded.double() @ wide).abs().max() < 2e-5
    assert (out - x.double() @ wide).abs().max() > 0.1


@pytest.mark.parametrize("name", ["q4_0", "q4_k"])
def test_int8_rounds_awkward_blocks_as_it_says(name):
    x, weight = noise(6, 512), like(FORMATS[name], noise(8, 512))
    x[0], x[1, :256] = 0, x[1, :256] * 1e-39
    x[2] = torch.arange(512) % 32 - 15.5  # with the next line, all are ties
    x[2, ::32], x[3, 300], x[4, 7], x[5, 40] = 127, 1e7, torch.nan, -torch.inf
    assert_right("int8", "linear", x[:3], weight, None)
    lost = [False] * 3 + [name == "q4_0", True, True]  # Q8_0's float16 scale overflows
    assert kernels.get("linear", "int8")(x, weight, None).isnan().all(1).tolist() == lost
    assert int8.rounded_input(x, weight.format).isnan().any(1).tolist() == lost


@pytest.mark.parametrize("format", [None, Fp8(), FORMATS["nvfp4"]], ids=repr)
def test_int8_is_numba_where_llama_cpp_does_not_round(format):
    x, weight = noise(1, 3, 64), noise(9, 64)
    weight = weight if format is None else like(format, weight)
    assert_same(*(kernels.get("linear", each)(x, weight, None) for each in BACKENDS))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("format", "width"), [(Blocks("iq2_xxs"), 256), (Fp8(8, 24), 72)], ids=str)
def test_a_format_without_native_code_goes_tile_by_tile(format, width, backend, monkeypatch):
    weight, x = like(format, noise(3, 19, width)), noise(1, 2, width)
    chosen = torch.tensor([[[2.0, 0.0], [0.0, 1.0]]])
    expected = assert_right(backend, "expert_linear", x, chosen, weight, None)
    monkeypatch.delattr(Packed, "widened")
    out = kernels.get("linear", backend)(x, weight[0], None)
    torch.testing.assert_close(out[0, 1], expected[0, 0, 1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("native_rows", [24, 512])
def test_a_long_prompt_over_several_tiles(backend, native_rows, monkeypatch):
    monkeypatch.setattr(machine, "native_rows", lambda: native_rows)
    weight, x = like(Blocks("q6_k"), noise(531, 2048)), noise(1, 75, 2048)
    assert_right(backend, "linear", x, weight, None)
    stack = like(Blocks("q4_0"), noise(3, 21, 64))
    chosen = (torch.arange(75) % 9).clamp(max=2).float().view(1, 75, 1)
    assert_right(backend, "expert_linear", x[..., :64], chosen, stack, None)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_bits_depend_on_neither_threads_nor_batch(backend):
    linear, x = kernels.get("linear", backend), noise(1, 7, 576)
    weight, bias = like(Blocks("q5_0"), noise(301, 576)), noise(301)
    expected, before = linear(x, weight, bias), torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            assert_same(torch.cat([linear(r, weight, bias) for r in x.split(1, 1)], 1), expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", NATIVE)
def test_a_read_only_stack_with_gaps_is_read_within_its_bounds(name):
    """The last matrix ends at a page that cannot be read."""
    format, chosen = NATIVE[name], torch.tensor([[[1.0, 0.0]]])
    for width in (max(32, format.block) * blocks for blocks in (1, 5)):
        weight = like(format, noise(2, 3, width))
        size, gap = weight.data.shape[1], 3 if name in GGUF else 12
        end = -(-(2 * size + gap) // mmap.PAGESIZE) * mmap.PAGESIZE
        raw = torch.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), dtype=torch.uint8)
        data = raw.as_strided((2, size), (size + gap, 1), end - 2 * size - gap).copy_(weight.data)
        for start, count, allowed in ((0, end, mmap.PROT_READ), (end, mmap.PAGESIZE, 0)):
            span = ctypes.c_void_p(raw.data_ptr() + start), ctypes.c_size_t(count)
            assert ctypes.CDLL(None).mprotect(*span, allowed) == 0
        for backend in BACKENDS:
            args = noise(1, 1, width), chosen, replace(weight, data=data), None
            assert_right(backend, "expert_linear", *args)


@pytest.mark.parametrize("backend", BACKENDS)
def test_bad_arguments_never_reach_the_native_code(backend):
    weight, x = like(Blocks("q4_0"), noise(2, 5, 64)), noise(1, 1, 64)
    one = weight[0]
    for bad in (
        *(replace(one, data=data) for data in (one.data[1:], one.data.int())),
        *(replace(one, shape=shape) for shape in ((6, 64), (10, 32))),
        replace(one, dtype=torch.float16),
        weight,
    ):
        for tokens in (1, 600):
            with pytest.raises(BadArgumentError):
                kernels.get("linear", backend)(x.expand(1, tokens, 64), bad, None)
    with pytest.raises(BadArgumentError, match="experts are 0 to 1"):
        kernels.get("expert_linear", backend)(x, torch.tensor([[[2.0]]]), weight, None)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "format", "dtype"),
    [("llama", "q4_0", "float32"), ("llama", "fp8", "float16"), ("mixtral", "q5_0", "bfloat16")],
)
def test_a_replay_gives_the_same_bits(family, format, dtype, backend, replayed):  # noqa: F811
    """In FP8, the MLP's last matrix has a width that no native code reads."""
    model = tiny(family, dtype=dtype)
    model.quantize(format)
    model.use_kernels(backend)
    expected = op_by_op(model, ["hi", "hello"], **OPTIONS)
    replayed.clear()
    run = llmlab.trace(model, ["hi", "hello"], **OPTIONS)
    assert set(replayed) == set(model.kernels.index) - {"embed", "head"}
    test_tape.assert_same(run, expected, model.sites)
    assert set(run.stats[run.stats.op == "linear"].backend) == {backend}


def test_auto_never_takes_int8_and_a_dense_model_compiles_nothing_for_formats(monkeypatch):
    model = tiny()
    with monkeypatch.context() as patch:
        patch.delattr(layout, "layout")
        model.generate("hi", max_new_tokens=2)
    model.quantize("q8_0")
    assert set(model.kernels.linear) <= {"numba", ""}


def test_a_users_backend_named_int8_replaces_all_of_ours():
    assert registry.is_ours("int8")
    kernels.register("add", "int8")(lambda a, b: a + b)
    assert (registry.ops_of("int8"), registry.is_ours("int8")) == (["add"], False)
    kernels.register("linear", "int8")(lambda x, weight, bias: x @ weight.T)
    kernel, model = registry.find("linear", "int8"), tiny()
    assert (kernel.ours, kernel.native, kernel.rounds) == (False, False, None)
    model.quantize("q8_0")
    expected = model(random_ids(1, 4))
    model.use_kernels("int8")
    torch.testing.assert_close(model(random_ids(1, 4)), expected, rtol=0, atol=1e-4)


def test_bench_times_the_formats_that_a_model_holds(monkeypatch):
    monkeypatch.setattr(benching, "_ROUNDS", 1)
    kernels.register("linear", "mine")(lambda x, weight, bias: x @ weight.T)
    model = tiny()
    model.quantize("q4_0", "0", tensors="*q_proj*")
    result = kernels.bench("mine", "linear", model=model, tokens=4)
    result.assert_passed()
    packed = result.table[result.table.sites == "attn.q (q4_0)"]
    assert packed.backend.tolist() == ["mine", "eager", "numba", "int8"] * 2
    assert packed.seconds.notna().all()
    assert ["widening" in detail for detail in packed.detail] == [True, False, False, False] * 2


@pytest.mark.full
@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_0", "Q2_K", "Q4_K_M", "Q5_K_M", "IQ4_XS"])
def test_int8_gives_llama_cpps_logits(tmp_path, kind):
    """A value at the edge between two codes may round the other way, so the median token counts."""
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    path, ids = tmp_path / "packed.gguf", random_ids(1, 9)
    quantise(tiny_file(tmp_path, num_hidden_layers=1, **sizes), path, kind)
    engine = llmlab.LlamaCpp(path, flash_attn=False, type_k="f32", type_v="f32")
    theirs, model, errors = llmlab.capture(engine, ids)["logits"], load(path), {}
    for backend in BACKENDS:
        model.use_kernels(backend)
        errors[backend] = ((model(ids) - theirs).norm(dim=-1) / theirs.norm(dim=-1)).median()
    assert errors["int8"] < 2e-6
    assert errors["numba"] > 1e-3
