import itertools
import math

import pytest
import torch
from torch.nn import functional

from llmlab import LlmlabError, kernels
from llmlab.dtypes import DTYPES
from llmlab.kernels import eager, masks
from llmlab.kernels.conformance.inputs import make_inputs
from llmlab.kernels.ops import KERNEL_OPS

pytestmark = pytest.mark.usefixtures("short_cases")  # test_long_cases.py has the others
CASES = [case for op in KERNEL_OPS.values() for case in op.cases]


def checked(op, fn, **options):
    kernels.register(op, "candidate")(fn)
    return kernels.check("candidate", device="cpu", **options)


def flat(x):
    """The memory from x's first element on, as a native kernel sees it."""
    return x.as_strided((x.untyped_storage().nbytes() // x.itemsize - x.storage_offset(),), (1,))


def squares_in_half(x, weight, eps):
    return x * torch.rsqrt(x.square().float().mean(-1, keepdim=True) + eps).to(x.dtype) * weight


def assumes_contiguous_rows(x, cos, sin):
    return eager.rope(flat(x)[: x.numel()].view(x.shape), cos, sin)


def writes_whole_vectors(a, b):
    """Right in every row, but the last vector of the last row runs past the end."""
    out, width = torch.empty(a.shape, dtype=a.dtype), a.shape[-1]
    for index, row in enumerate((a + b).reshape(-1, width)):
        flat(out)[index * width :][: -(-width // 8) * 8] = functional.pad(row, (0, -width % 8))
    return out


def offsets_in_32_bits(x):
    offsets = [
        x.storage_offset() + (i * x.stride(0) + 2**31) % 2**32 - 2**31 for i in range(len(x))
    ]
    return torch.stack([x.as_strided(x.shape[1:], x.stride()[1:], at) for at in offsets]).softmax(
        -1
    )


def attention_with(change):
    """Correct attention, but for what `change` does to the scores."""

    def kernel(q, k, v, *, scale, window, slopes):
        k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        distance = masks.distances(q.shape[2], k.shape[2], q.device)
        scores = q.float() @ k.mT * scale
        bias = 0 if slopes is None else masks.alibi_bias(distance, slopes)
        seen = masks.visible(distance, None, window)
        bias, seen = change(bias, seen, distance, window, slopes)
        return ((scores + bias).masked_fill(~seen, -math.inf).softmax(-1) @ v).to(q.dtype)

    return kernel


def positions_in_bfloat16(bias, seen, distance, window, slopes):
    keys = torch.arange(distance.shape[1]).bfloat16().float()
    return 0 if slopes is None else slopes[:, None, None] * (keys - keys[-1]), seen


def window_from_the_cache_start(bias, seen, distance, window, slopes):
    lost = window and len(distance) == 1
    return bias, (torch.arange(distance.shape[1]) < window) if lost else seen


def reads_an_unused_cache_slot(q, k, v):
    longer = v.as_strided((*v.shape[:2], v.shape[2] + 1, v.shape[3]), v.stride())
    beyond = longer[:, :, -1:].repeat_interleave(q.shape[1] // v.shape[1], 1)
    return eager.attention(q, k, v) + (0 * beyond if q.shape[2] == 1 else 0)


def plain_sdpa(q, k, v):
    mask = masks.visible(masks.distances(q.shape[2], k.shape[2], q.device), None, None)
    return functional.scaled_dot_product_attention(
        q, k, v, None if mask.all() else mask, enable_gqa=True
    )


def tiles_kv_heads(q, k, v):
    return eager.attention(q, *(x.repeat(1, q.shape[1] // x.shape[1], 1, 1) for x in (k, v)))


def leaves_the_tail(src, dst):
    whole = src.shape[-1] // 32 * 32 or None
    dst[..., :whole] = src[..., :whole]


def truncates(src, dst):
    chop = src.dtype == torch.float32 and dst.dtype == torch.bfloat16
    dst.copy_((src.view(torch.int32) & -65536).view(torch.float32) if chop else src)


def one_pass_variance(x, weight, bias, eps):
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    variance = wide.square().mean(-1, keepdim=True) - mean.square()
    return ((wide - mean) * (variance + eps).rsqrt() * weight + (0 if bias is None else bias)).to(
        x.dtype
    )


def sums_in_its_own_dtype(x, weight, bias):
    total = x.new_zeros((*x.shape[:-1], len(weight))) + (0 if bias is None else bias)
    for start in range(0, x.shape[-1], 16):
        total = total + eager.linear(
            x[..., start : start + 16], weight[:, start : start + 16], None
        )
    return total


def scribbles_on_its_input(a, b):
    out = a + b
    flat(a)[0] = 0
    return out


def scribbles_between_rows(src, dst):
    dst.copy_(src)
    if not dst.is_contiguous() and dst.stride(-1) == 2:
        flat(dst)[1] = 0


def unrepeatable(x):
    return (x.float().softmax(-1) * (1 + 1e-6 * torch.rand(x.shape))).to(x.dtype)


# An op, a faulty kernel, and a case that must expose it.
FAULTS = {
    "norm squares in float16": ("rms_norm", squares_in_half, "one huge channel"),
    "eps outside the root": (
        "rms_norm",
        lambda x, w, eps: eager.rms_norm(x, w, eps**2),
        "tiny values",
    ),
    "offset ignored": ("rms_norm", lambda x, w, eps, **_: eager.rms_norm(x, w, eps), "offset"),
    "one-pass variance": ("layer_norm", one_pass_variance, "large mean"),
    "wrong pairing": (
        "rope",
        lambda x, c, s: eager.rope(x, c, s, interleaved=True),
        "half-split, 6 of 6",
    ),
    "first row's tables": ("rope", lambda x, c, s: eager.rope(x, c[:1], s[:1]), "one token"),
    "contiguous rows": ("rope", assumes_contiguous_rows, "half-split, rows view"),
    "past the row": ("add", writes_whole_vectors, "width 769"),
    "changes its input": ("add", scribbles_on_its_input, "one element"),
    "clamps": ("add", lambda a, b: (a + b).clamp(-6e4, 6e4), "+inf"),
    "32-bit offsets": ("softmax", offsets_in_32_bits, "offsets past 2^31"),
    "no maximum": ("softmax", lambda x: x.exp() / x.exp().sum(-1, keepdim=True), "large values"),
    "unrepeatable": ("softmax", unrepeatable, "width 769"),
    "wrong dtype": ("softmax", lambda x: x.float().softmax(-1), "one element"),
    "unwritten": ("softmax", lambda x: torch.empty_like(x), "one element"),
    "raises": (
        "softmax",
        lambda x: x.view(-1, x.shape[-1]).softmax(-1).view(x.shape),
        "transposed view",
    ),
    "bfloat16 positions": (
        "attention",
        attention_with(positions_in_bfloat16),
        "slopes past 256 tokens",
    ),
    "window loses its place": (
        "attention",
        attention_with(window_from_the_cache_start),
        "window, decoding",
    ),
    "window off by one": (
        "attention",
        attention_with(lambda b, seen, d, w, s: (b, masks.visible(d, None, w and w + 1))),
        "window, prompt",
    ),
    "unused cache slot": ("attention", reads_an_unused_cache_slot, "decoding"),
    "hides a NaN query": ("attention", plain_sdpa, "NaN query, 3 keys"),
    "wrong KV head": ("attention", tiles_kv_heads, "shared KV heads"),
    "copy zeroes": ("copy", lambda src, dst: dst.zero_(), "one element"),
    "copy leaves the tail": ("copy", leaves_the_tail, "width 33"),
    "copy truncates": ("copy", truncates, "from float32"),
    "copy writes in the gaps": ("copy", scribbles_between_rows, "columns view"),
    "half accumulator": ("linear", sums_in_its_own_dtype, "width 4104"),
    "tanh for exact GELU": (
        "activation",
        lambda x, gate, kind: eager.activation(x, gate, kind=kind.replace("gelu", "gelu_tanh")[:9]),
        "gelu",
    ),
    "drops NaN": ("activation", lambda x, gate: eager.activation(x.nan_to_num(), gate), "NaN"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_fails(fault):
    op, fn, case = FAULTS[fault]
    report = checked(op, fn)
    assert not report.passed
    assert case in {failure.case for failure in report.failures}


def norm_by_hypotenuse(x, weight, eps):
    rms = (
        torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True) ** 2 / x.shape[-1] + eps
    ).sqrt()
    return (x / rms * weight).to(x.dtype)


def rope_as_complex(x, cos, sin, *, interleaved):
    n, wide = cos.shape[-1], x.float()
    a, b = (
        (wide[..., 0 : 2 * n : 2], wide[..., 1 : 2 * n : 2])
        if interleaved
        else wide[..., : 2 * n].chunk(2, -1)
    )
    z = torch.complex(a, b) * torch.complex(cos.float(), sin.float())[:, None]
    turned = torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)
    return torch.cat([turned, wide[..., 2 * n :]], -1).to(x.dtype)


def unfused_with_tap(q, k, v, *, tap, **options):
    return eager.attention(q, k, v, tap=tap, **options)


def linear_backwards(x, weight, bias):
    out = torch.zeros((*x.shape[:-1], len(weight)))
    torch.matmul(x.float().flip(-1), weight.float().flip(-1).T, out=out)
    return (out + (0 if bias is None else bias)).to(x.dtype)


@pytest.mark.parametrize(
    ("op", "fn"),
    [
        ("rms_norm", norm_by_hypotenuse),
        ("rms_norm", lambda x, weight, eps: functional.rms_norm(x, x.shape[-1:], weight, eps)),
        (
            "layer_norm",
            lambda x, w, b, eps: eager.layer_norm(
                x.double(), w.double(), b if b is None else b.double(), eps
            ).to(x.dtype),
        ),
        ("rope", rope_as_complex),
        ("linear", functional.linear),
        ("linear", linear_backwards),
        ("softmax", lambda x: x.double().log_softmax(-1).exp().to(x.dtype)),
        ("activation", lambda x, gate: x * x.sigmoid() * (1 if gate is None else gate)),
        ("attention", attention_with(lambda bias, seen, *_: (bias, seen))),
        ("attention", unfused_with_tap),
        ("add", torch.add),
        ("copy", lambda src, dst: dst.copy_(src.float())),
    ],
)
def test_a_correct_kernel_written_differently_passes(op, fn):
    report = checked(op, fn)
    assert report.passed, report


def test_the_built_in_cpu_backends_pass():
    report = kernels.check("eager", device="cpu")
    assert {(result.op, result.outcome) for result in report.results} == {
        (op, "passed") for op in KERNEL_OPS
    }
    fused = kernels.check("sdpa", device="cpu")
    assert fused.passed, fused
    assert {r.detail for r in fused.results if r.outcome != "passed"} == {
        "sdpa lacks the option softcap"
    }


def test_cases_are_distinct_cover_every_option_and_stay_where_eager_is_finite():
    assert len({(case.op, case.name) for case in CASES}) == len(CASES)
    for op in KERNEL_OPS:
        covered = {name for case in CASES if case.op == op for name in case.options}
        assert covered == set(KERNEL_OPS[op].options) - {"tap"}
    for case in (case for case in CASES if not case.long):
        for dtype in DTYPES.values() if not case.plant or math.isfinite(case.plant[2]) else ():
            args, options = make_inputs(case, dtype)
            assert kernels.get(case.op)(*args, **options).isfinite().all(), case


def test_the_report_shows_the_smallest_failure_and_where_it_is():
    def wrong_from_width_7(a, b):
        out = a + b
        out[..., 6:7] += 1
        return out

    report = checked("add", wrong_from_width_7, dtype="float32")
    assert (report.failures[0].case, report.failures[0].shape) == ("width 7", (2, 3, 7))
    for shown in (repr(report), report._repr_html_()):
        assert "6 of 42 values are wrong, first at [0, 0, 6]" in shown
    assert report.matrix.loc["add", "float32"].endswith("failed, 2 passed")
    assert len(report.table) == len(report.results)


def reusing(op, buffers):
    """Right at each call, but it takes its output from a few buffers for each shape, in turn."""
    rings = {}

    def kernel(*args, **options):
        out = kernels.get(op)(*args, **options)
        key = out.shape, out.dtype
        if key not in rings:
            rings[key] = itertools.cycle([torch.empty_like(out) for _ in range(buffers)])
        return next(rings[key]).copy_(out)

    return kernel


@pytest.mark.parametrize("buffers", [1, 2])
@pytest.mark.parametrize("op", sorted(KERNEL_OPS.keys() - {"copy"}))
def test_a_kernel_that_reuses_its_output_fails(op, buffers):
    report = checked(op, reusing(op, buffers), dtype="float16")
    assert len(report.failures) > 0.9 * len(report.results)
    assert all("changed the result of an earlier one" in r.detail for r in report.failures)


def test_a_kernel_that_returns_views_of_one_workspace_fails():
    workspace = torch.zeros(2**16)
    report = checked("add", lambda a, b: workspace[: a.numel()].view(a.shape).copy_(a + b))
    assert {r.outcome for r in report.results if r.dtype == "float32"} == {"failed"}


def test_a_kernel_that_takes_an_earlier_input_for_scratch_fails():
    earlier = []

    def recycles(a, b):
        for spent in earlier:
            spent.fill_(3)
        earlier[:] = [a]
        return a + b

    report = checked("add", recycles, dtype="float32")
    assert all("kept an earlier call's arguments" in r.detail for r in report.results)


def test_scratch_that_is_kept_between_calls_is_no_fault():
    scratch = {}

    def add(a, b):
        key = a.shape, a.dtype
        if key not in scratch:
            scratch[key] = a.new_empty(a.shape)  # made with guard zones, which it outlives
        return torch.add(a, b, out=scratch[key]).clone()

    assert checked("add", add).passed


def test_not_supported_is_neither_a_pass_nor_a_failure():
    def declines(a, b):
        raise NotImplementedError("<not yet>")

    report = checked("add", declines)
    assert (report.passed, report.failures) == (False, [])
    assert "&lt;not yet&gt;" in report._repr_html_()
    kernels.register("add", "single", dtypes="float32")(torch.add)
    report = kernels.check("single", device="cpu")
    assert report.passed
    assert report.matrix.loc["add"].tolist()[1:] == ["not supported"] * 2


@pytest.mark.parametrize(
    ("args", "options", "words"),
    [
        (["eagre"], {}, "Did you mean 'eager'"),
        (["auto"], {}, "Name the backend"),
        (["sdpa", "add"], {}, "no add kernel"),
        (["eager"], {"device": "cuda:63"}, "This machine has"),
        (["eager"], {"dtype": "int8"}, "Unknown dtype"),
    ],
)
def test_bad_requests(args, options, words):
    with pytest.raises(LlmlabError, match=words):
        kernels.check(*args, **options)
