import re
from dataclasses import replace
from functools import cache

import pytest
import torch

import llmlab
from llmlab import KernelError, LlmlabError, UnsupportedError, kernels
from llmlab.kernels import eager, registry
from llmlab.kernels.conformance.inputs import make_inputs
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.kernels.taps import PlainTap
from tests.support import MIXED_LAYOUTS, assert_logits_match, tiny


def test_a_kernel_runs_where_it_was_chosen_and_is_replaced_live(model):
    calls, expected = [], model("hi")

    @kernels.register("rms_norm", "mine")
    def first(x, weight, eps):
        calls.append("first")
        return eager.rms_norm(x, weight, eps)

    model.use_kernels("auto")
    assert "mine" not in model.kernels.to_numpy()
    model.use_kernels("mine", blocks="1,head")
    assert model.kernels["rms_norm"].tolist() == ["", "numba", "mine", "numba", "numba", "mine"]
    assert_logits_match(model("hi"), expected)

    @kernels.register("rms_norm", "mine")
    def second(x, weight, eps):
        calls.append("second")
        return x * 2

    model("hi")
    assert calls == ["first"] * 3 + ["second"] * 3


@cache
def ops_of(layout):
    return set(tiny(layout, kernels="eager", placement="disk").kernels.columns)


@pytest.mark.parametrize("op", KERNEL_OPS)
def test_every_op_can_be_swapped(op):
    calls = []

    @kernels.register(op, "spy")
    def spy(*args, **options):
        calls.append(op)
        return kernels.get(op)(*args, **options)

    family = next(name for name in ("gptj", "llama", *MIXED_LAYOUTS) if op in ops_of(name))
    expected = tiny(family, kernels="eager")(["hi", "there"])
    model = tiny(family, kernels="eager", placement={"2": "disk"})
    model.use_kernels("spy")
    assert torch.equal(model(["hi", "there"]), expected)
    stats = llmlab.trace(model, "hi").stats
    assert calls
    assert set(stats[stats.op == op].backend) == {"spy"}


def test_a_kernel_that_lacks_an_option_is_refused_when_chosen():
    kernels.register("rope", "plain")(lambda x, cos, sin: eager.rope(x, cos, sin))
    kernels.register("attention", "plain")(lambda q, k, v: eager.attention(q, k, v))
    llama = tiny("llama", kernels="plain")
    assert_logits_match(llama("hi"), tiny("llama")("hi"))
    with pytest.raises(UnsupportedError, match="padding"):
        llama(["a", "bc"])
    with pytest.raises(UnsupportedError, match="interleaved"):
        tiny("gptj").use_kernels("plain")
    with pytest.raises(UnsupportedError, match="slopes"):
        tiny("bloom").use_kernels("plain")


def test_an_explicit_choice_blocks_a_cast_that_it_could_not_follow(model):
    kernels.register("add", "single", dtypes="float32")(torch.add)
    kernels.register("add", "gpu", devices="cuda")(torch.add)
    model.use_kernels("single", blocks=2)
    before = model.settings
    with pytest.raises(UnsupportedError, match=r"block 2.*only in float32") as caught:
        model.cast("float16")
    assert (caught.value.op, model.settings) == ("add", before)
    with pytest.raises(UnsupportedError, match="only on cuda"):
        model.use_kernels("gpu")


def test_auto_records_why_it_passed_a_backend_over():
    kernels.registry.built_in("attention", "numba")(lambda q, k, v, scale: q)
    table = tiny("bloom").kernels
    assert table.loc[0, "attention"] == "sdpa"
    assert "numba lacks the option slopes" in table.loc[0, "notes"]


def test_a_replacement_that_no_longer_fits_stops_the_pass_until_it_is_unchosen():
    model = tiny("gptj")
    expected = model("hi")
    kernels.register("rope", "mine")(eager.rope)
    model.use_kernels("mine")
    kernels.register("rope", "mine")(lambda x, cos, sin: x)
    with pytest.raises(UnsupportedError, match="interleaved"):
        model("hi")
    model.use_kernels("auto")
    assert torch.equal(model("hi"), expected)


def test_choosing_a_softmax_under_fused_attention_warns():
    kernels.register("softmax", "mine")(eager.softmax)
    with pytest.warns(UserWarning, match="fused"):
        tiny().use_kernels("mine")


@pytest.mark.parametrize("device", ["cpu", "disk"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x, weight, eps: 1 / 0, "raised ZeroDivisionError"),
        (lambda x, weight, eps: x[..., 1:], r"the shape \[1, 2, 95\]"),
        (lambda x, weight, eps: x.double(), "the dtype torch.float64"),
        (lambda x, weight, eps: x.to("meta"), "the device meta"),
        (lambda x, weight, eps: None, "not a tensor"),
        (lambda x, weight, eps: x.mul_(2), "in place"),
        (lambda x, weight, eps: x * weight.zero_(), "in place"),
        (lambda x, weight, eps: x.numpy().fill(0) or x * 2, "in place"),
        (lambda x, weight, eps: weight.numpy().fill(0) or x * 2, "in place"),
    ],
)
def test_a_broken_kernel_gives_a_kernel_error(fault, words, device):
    model = tiny(placement=device, dtype="float32")
    expected = model("hi")
    kernels.register("rms_norm", "broken")(fault)
    model.use_kernels("broken", blocks=2)
    with pytest.raises(KernelError, match=words) as caught:
        llmlab.trace(model, "hi")
    error = caught.value
    assert (error.site, error.backend, error.shapes) == (
        "blocks.2.ln1",
        "broken",
        ((1, 2, 96), (96,)),
    )
    assert error.trace.stats.site.iloc[-1] == "blocks.2.resid_pre"
    assert error.trace.plot().axes
    model.use_kernels("auto")
    assert torch.equal(model("hi"), expected)


def test_a_broken_softmax_is_not_blamed_on_attention(model):
    kernels.register("softmax", "broken")(lambda x: x[0])
    model.use_kernels("broken")
    with pytest.raises(KernelError) as caught:
        model("hi")
    assert (caught.value.site, caught.value.op) == ("blocks.0.attn.pattern", "softmax")


def test_a_tap_that_stays_silent_is_an_error_only_for_who_asks(model):
    kernels.register("attention", "quiet")(lambda q, k, v, tap: eager.attention(q, k, v))
    model.use_kernels("quiet")
    assert llmlab.trace(model, "hi").onsets == []
    with pytest.raises(KernelError, match="did not report 'pattern'"):
        llmlab.trace(model, "hi", keep="blocks.1.attn.pattern")


@pytest.mark.parametrize(
    ("op", "backend", "fn", "words"),
    [
        ("rmsnorm", "mine", print, "Did you mean 'rms_norm'"),
        ("add", "eager", torch.add, "llmlab's own"),
        ("add", "", torch.add, "non-empty"),
        ("add", "mine", 3, "must be a function"),
        ("rms_norm", "mine", lambda x, weight: x, r"takes \(x, weight, eps\)"),
        ("rope", "mine", lambda x, cos, sin, *, style: x, "interleaved"),
    ],
)
def test_bad_registration(op, backend, fn, words):
    with pytest.raises(LlmlabError, match=words):
        kernels.register(op, backend)(fn)


@pytest.mark.usefixtures("short_cases")
def test_a_wrapper_can_pass_every_option_on_to_a_built_in_kernel():
    @kernels.register("attention", "wrapped")
    def wrapped(q, k, v, **options):
        return kernels.get("attention", "sdpa")(q, k, v, **options)

    prompts = ["hi", "hello"]
    llama = tiny(kernels="eager")
    llama.use_kernels("sdpa")
    expected = llama(prompts)
    llama.use_kernels("wrapped")
    assert torch.equal(llama(prompts), expected)

    gemma = tiny("gemma2")
    gemma.use_kernels("wrapped")
    with pytest.raises(KernelError, match="sdpa attention kernel lacks the option softcap"):
        gemma("hi")
    report = kernels.check("wrapped", dtype="float32", device="cpu")
    assert report.passed, report
    lacking = {
        re.search(r"lacks the option (\w+)", r.detail)[1] for r in report.results if r.detail
    }
    assert lacking == {"softcap", "sinks"}


@pytest.mark.parametrize("backend", registry.OURS[1:])
def test_every_built_in_kernel_takes_an_option_that_it_lacks_only_at_its_default(backend):
    others = {"softcap": 2.0, "tap": PlainTap(), "interleaved": True, "kind": "relu"}
    others["sinks"] = torch.zeros(3)
    for op in registry.ops_of(backend):
        kernel, known = registry.find(op, backend), KERNEL_OPS[op].options
        kernels.register(op, "again")(kernels.get(op, backend))
        assert registry.find(op, "again").options == kernel.options

        direct = replace(kernel, fn=lambda *args, **options: set(options)).direct
        args, _ = make_inputs(KERNEL_OPS[op].cases[1], torch.float32)
        assert direct(*args, **known) == kernel.options
        for name in known.keys() - kernel.options:
            with pytest.raises(UnsupportedError, match=f"lacks the option {name}, so it can"):
                direct(*args, **{name: others[name]})
        with pytest.raises(LlmlabError, match=f"Unknown {op} option 'sofcap'"):
            direct(*args, sofcap=None)
