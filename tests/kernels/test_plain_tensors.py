"""Only plain tensors reach native code, be they from a hook, a kernel or a direct call."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import llmlab
from llmlab import KernelError, LlmlabError, kernels
from llmlab.kernels import eager
from llmlab.kernels.conformance.inputs import make_inputs
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.kernels.registry import ops_of
from tests.support import tiny, use

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)")


def freed(x):
    copy = torch.cat([x, x])[len(x) :]
    copy.untyped_storage().resize_(0)
    return copy


def escaped_from_vmap(x):
    kept = []
    torch.vmap(lambda each: kept.append(each) or each)(x[None])
    return kept[0]


class Tagged(torch.Tensor):
    pass


def negated(x):
    view = torch.complex(x, -x).conj().imag
    assert view.is_neg()
    return view


REFUSED = {
    "masked": lambda x: torch.masked.masked_tensor(x, torch.ones_like(x, dtype=torch.bool)),
    "wrapper": lambda x: TwoTensor(x, x),
    "sparse": lambda x: x.to_sparse(),
    "csr": lambda x: torch.ones_like(x).to_sparse_csr(),
    "mkldnn": lambda x: x.to_mkldnn(),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "jagged": lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    "meta": lambda x: x.to("meta"),
    "lazy zeros": lambda x: torch._efficientzerotensor(x.shape),
    "freed": freed,
    "vmap": escaped_from_vmap,
}
RESOLVED = {
    "negated": negated,
    "negated and dense": lambda x: torch._neg_view(-x),
    "subclass": lambda x: x.as_subclass(Tagged),
    "parameter": lambda x: torch.nn.Parameter(x.clone()),
}


def tapping(change, stage):
    """An attention kernel that passes `change` of a result to `tap`, or to `tap.softmax`."""

    def kernel(q, k, v, *, tap, **options):
        def changing(name, x):
            return tap(name, change(x) if name == stage else x)

        changing.softmax = lambda x: tap.softmax(change(x) if stage == "softmax" else x)
        return eager.attention(q, k, v, tap=changing, **options)

    return kernel


@pytest.mark.parametrize("kind", REFUSED)
def test_a_tensor_that_native_code_cannot_read_is_refused(kind):
    model, odd = tiny(), REFUSED[kind]
    expected = model("hi")
    with (
        model.hook("blocks.1.ln1", lambda x, site: odd(x)),
        pytest.raises(LlmlabError, match=r"hook at blocks\.1\.ln1 returned .* plain tensor"),
    ):
        model("hi")
    for op, fn, words in (
        ("add", lambda a, b: odd(a + b), "returned .* not a plain tensor"),
        ("attention", tapping(odd, "qk"), "tap got .* not a plain tensor"),
        ("attention", tapping(odd, "softmax"), "by the attention kernel"),
    ):
        use(model, op, fn, "1")
        with pytest.raises(KernelError, match=words):
            llmlab.trace(model, "hi")
        model.use_kernels("auto")
    assert torch.equal(model("hi"), expected)

    x = torch.ones(2, 3, 8)
    for args in ((odd(x), x), (x, odd(x))):
        with pytest.raises(LlmlabError, match="needs plain, dense tensors"):
            kernels.get("add", "numba")(*args)


def test_the_check_fails_a_kernel_that_returns_one():
    kernels.register("add", "sparse")(lambda a, b: (a + b).to_sparse())
    report = kernels.check("sparse", dtype="float32", device="cpu")
    assert all("not a plain tensor" in result.detail for result in report.results)


@pytest.mark.parametrize("kind", RESOLVED)
def test_a_view_or_subclass_of_real_memory_gives_the_right_values(kind):
    model, same = tiny(), RESOLVED[kind]
    expected = model("hi")
    with model.hook("blocks.1.*", lambda x, site: same(x)):
        torch.testing.assert_close(model("hi"), expected)
    for op, fn in (
        ("add", lambda a, b: same(a + b)),
        ("attention", tapping(same, "qk")),
        ("attention", tapping(same, "softmax")),
    ):
        use(model, op, fn, "1")
        logits = llmlab.trace(model, "hi", keep="*")["logits"]
        assert type(logits) is torch.Tensor
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
        model.use_kernels("auto")


@pytest.mark.parametrize("op", ops_of("numba"))
def test_a_direct_call_resolves_each_negated_argument(op):
    case = [case for case in KERNEL_OPS[op].cases if case.quick][-1]
    args, options = make_inputs(case, torch.float32)
    kernel = kernels.get(op, "numba")

    def lazily(x):
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return torch._neg_view(-x) if is_float else x

    expected = kernel(*args, **options)
    for index, arg in enumerate(args):
        if index in KERNEL_OPS[op].filled:
            with pytest.raises(LlmlabError, match="cannot fill a negated view"):
                kernel(*args[:index], lazily(arg), *args[index + 1 :], **options)
            continue
        assert torch.equal(
            kernel(*args[:index], lazily(arg), *args[index + 1 :], **options), expected
        )
    assert torch.equal(kernel(*args, **{k: lazily(v) for k, v in options.items()}), expected)


@pytest.mark.parametrize("backend", ["cupy", "triton", "liger"])
def test_the_gpu_backends_refuse_one_before_they_launch(backend):
    for op in ops_of(backend):
        args, _ = make_inputs(KERNEL_OPS[op].cases[1], torch.float32)
        with pytest.raises(LlmlabError, match="TwoTensor"):
            kernels.get(op, backend)(TwoTensor(args[0], args[0]), *args[1:])


def test_a_negated_view_cannot_be_filled():
    with pytest.raises(LlmlabError, match="cannot fill a negated view"):
        kernels.get("copy", "cupy")(torch.ones(3), negated(torch.ones(3)))


@pytest.mark.parametrize("spoil", [lambda x: x.untyped_storage().resize_(0), torch.Tensor.squeeze_])
def test_a_hook_may_change_only_the_values_in_place(spoil):
    def hook(x, site):
        x.data = x.clone()  # storage that can be resized
        spoil(x)

    model = tiny()
    with model.hook("blocks.1.ln1", hook), pytest.raises(LlmlabError, match="turned its tensor"):
        model("hi")


@pytest.mark.parametrize("stage", ["qk", "scores", "softmax"])
def test_a_negated_view_is_resolved_before_hooks_and_observers_see_it(stage):
    model, seen = tiny(), []
    use(model, "attention", tapping(negated, stage), "1")
    with model.hook("blocks.1.attn.*", lambda x, site: seen.append(x.is_neg())):
        assert llmlab.compare(model, "hi").passed
    assert set(seen) == {False}
