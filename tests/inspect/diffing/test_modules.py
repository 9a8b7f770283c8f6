"""`diff` on modules that are no language models."""

import pickle
import re

import pytest
import torch
from torch import nn

import llmlab
from tests.inspect.diffing.modules import (
    convolutions,
    noise,
    randomised,
    replace_forward,
    stack,
    twin,
)
from tests.inspect.pictures import texts

X, IMAGES = noise(2, 5, 19), noise(3, 3, 11, 13)


def bfloat16_and(*dtypes):
    """The coarsest dtype always, and the others in the full suite."""
    others = [pytest.param(dtype, marks=pytest.mark.full) for dtype in dtypes]
    return pytest.mark.parametrize("dtype", [torch.bfloat16, *others], ids=str)


def found(result):
    assert not result.passed
    return result.first.site, result.first.cause


def encoder():
    layer = nn.TransformerEncoderLayer(20, 4, 33, batch_first=True)
    return randomised(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


@bfloat16_and(torch.float16, torch.float32, torch.float64)
@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (stack, X),
        (convolutions, IMAGES),
        (encoder, noise(2, 7, 20)),
        (lambda: randomised(nn.GRU(19, 13, 2, batch_first=True)), X),
    ],
)
def test_healthy_modules_pass(make, inputs, dtype):
    reference = make()
    result = llmlab.diff(twin(reference, dtype), reference, inputs)
    result.assert_passed()
    assert (result.first, result.kl, result.onset) == (None, None, None)
    assert not result.table.wrong.any()


@bfloat16_and(torch.float16, torch.float32)
def test_a_weight_and_later_code(dtype):
    reference = stack()
    module = twin(reference, dtype)
    module[1].up.bias.data[3] += 1
    module[2].act = nn.GELU()
    result = llmlab.diff(module, reference, X)
    assert found(result) == ("1.up", "weights")
    assert result.first.weights == ("1.up.bias",)
    assert "the parameter 1.up.bias differs in 1 of 31 values" in str(result.first)
    wrong = result.table[result.table.wrong]
    assert list(zip(wrong.site, wrong.cause, strict=True)) == [
        ("1.up", "weights"),
        ("2.act", "code"),
    ]


@pytest.mark.parametrize(
    ("change", "site", "cause", "words"),
    [
        (lambda m: m[1].running_var.mul_(1.2), "1", "weights", "the buffer 1.running_var"),
        (lambda m: m[1].train(), "1", "code", "it is in training mode"),
        (lambda m: setattr(m[5], "eps", 0.1), "5", "code", "eps is 0.1"),
        (lambda m: setattr(m[0], "padding_mode", "reflect"), "0", "code", "'reflect'"),
        (lambda m: setattr(m[0], "padding", (0, 0)), "0", "code", "[3, 7, 9, 11]"),
        (lambda m: setattr(m[4], "bias", None), "4", "weights", "4.bias is only in the reference"),
        (lambda m: m[3].register_forward_hook(lambda _, x, y: y * 2), "3", "code", "forward hook"),
        (lambda m: m[4].half().float(), "4", "weights", "rounded to float16"),
    ],
)
def test_faults_in_a_convolutional_net(change, site, cause, words):
    reference = convolutions()
    change(module := twin(reference))
    result = llmlab.diff(module, reference, IMAGES)
    assert found(result) == (site, cause)
    assert words in str(result.first)


@bfloat16_and(torch.float32)
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.down(m.act(m.up(m.norm(x)))),  # no residual
        lambda m, x: x + m.down(m.act(m.up(x))),  # a child is not called
        lambda m, x: x + m.down(m.up(m.norm(x)).mul_(1.2).relu()),  # a change between children
        lambda m, x: x.add_(1) + m.down(m.act(m.up(m.norm(x)))),  # the input is overwritten
    ],
)
def test_a_parent_owns_what_happens_between_its_children(forward, dtype):
    reference, inputs = stack(), X.clone()
    replace_forward((module := twin(reference, dtype))[1], forward)
    result = llmlab.diff(module, reference, inputs)
    assert found(result) == ("1", "code")
    assert list(result.table.site[result.table.wrong]) == ["1"]
    assert torch.equal(inputs, X)


def test_a_hidden_downcast_is_no_rounding():
    reference = stack()
    replace_forward((module := twin(reference))[0].act, lambda _, x: x.bfloat16().relu().float())
    assert found(llmlab.diff(module, reference, X)) == ("0.act", "code")


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x + m.drop(m.down(m.act(m.up(m.norm(x)) * 4) / 4)),
        lambda m, x: torch.cat([y + m.down(m.up(m.norm(y)).relu()) for y in x.split(2, 1)], 1),
    ],
)
def test_other_code_with_the_same_result_passes(forward):
    reference = stack()
    replace_forward((module := twin(reference))[1], forward)
    result = llmlab.diff(module, reference, X)
    result.assert_passed()
    assert re.search(r"cancel.*: 1$|call them differently: 1\.norm", " ".join(result.notes))


def test_a_caller_may_rely_on_a_change_in_place():
    def forward(block, x):
        block.act(hidden := block.up(x))
        return block.down(hidden)

    replace_forward((reference := stack())[1], forward)
    result = llmlab.diff(twin(reference, torch.bfloat16), reference, X)
    assert (result.passed, "cancel" in repr(result)) == (True, False)


def test_a_module_that_is_called_twice():
    def reuses_its_buffer(linear, x):
        linear.calls = getattr(linear, "calls", 0) + 1
        return nn.functional.linear(x, linear.weight, linear.bias if linear.calls == 1 else None)

    shared = nn.Linear(19, 19)
    reference = randomised(nn.Sequential(shared, nn.Tanh(), shared))
    llmlab.diff(twin(reference, torch.float16), reference, X).assert_passed()
    replace_forward((module := twin(reference))[0], reuses_its_buffer)
    first = llmlab.diff(module, reference, X).first
    assert (first.site, first.call, first.cause) == ("0", 1, "code")
    assert not hasattr(module[0], "calls")


def test_a_weight_that_the_inputs_do_not_reach_withholds_the_all_clear():
    reference = randomised(nn.Sequential(nn.Embedding(9, 5), nn.Linear(5, 3)))
    (module := twin(reference))[0].weight.data[7] = 0
    result = llmlab.diff(module, reference, torch.tensor([[1, 2]]))
    assert (result.first, result.passed) == (None, False)
    assert "0.weight differs in 5 of 45" in repr(result)
    module[0].register_forward_hook(lambda _, x, y: -y)  # the weight is not to blame for this
    assert found(llmlab.diff(module, reference, torch.tensor([[1, 2]]))) == ("0", "code")


def test_a_far_output_is_no_all_clear():
    class Chaotic(nn.Module):
        def forward(self, x):
            return 4 * x * (1 - x)

    reference = nn.Sequential(nn.Linear(19, 19), nn.Sigmoid(), *(Chaotic() for _ in range(14)))
    result = llmlab.diff(twin(randomised(reference), torch.bfloat16), reference, X)
    assert (result.first, result.passed) == (None, False)
    with pytest.raises(AssertionError, match=r"^The output is far"):
        result.assert_passed()


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.net = inner

    def forward(self, *args, **kwargs):
        return self.net(*args, **kwargs)


def each_layer_wrapped(module):
    return nn.Sequential(*map(Wrapper, module))


@pytest.mark.parametrize(
    ("wrap", "wrap_reference"),
    [
        (nn.DataParallel, lambda m: m),
        (lambda m: m, lambda m: Wrapper(Wrapper(m))),
        (Wrapper, nn.DataParallel),
        (each_layer_wrapped, Wrapper),
        (lambda m: torch.compile(m, backend="eager"), lambda m: m),
    ],
)
def test_wrappers(wrap, wrap_reference):
    reference = stack()
    module = twin(reference)
    llmlab.diff(wrap(module), wrap_reference(reference), X).assert_passed()
    module[2].norm.weight.data *= 1.01
    assert found(llmlab.diff(wrap(module), wrap_reference(reference), X)) == ("2.norm", "weights")


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_fault_that_only_the_compiler_makes(factor):
    def backend(graph, inputs):
        return lambda *args: [x * factor for x in graph(*args)]

    torch.compiler.reset()
    reference = stack()
    module = twin(reference)
    module[1] = torch.compile(module[1], backend=backend)
    result = llmlab.diff(module, reference, X)
    assert found(result) == ("1", "code")
    assert "only when compiled" in str(result.first)
    onset = result.onset and (result.onset.site, result.onset.cause)
    assert onset == (None if factor > 1 else ("1", "kernel"))


def test_an_overflow_after_wrong_compiled_code_is_not_called_a_kernels():
    def backend(graph, inputs):
        return lambda *args: [x * 1e4 for x in graph(*args)]

    class Exp(nn.Module):
        def forward(self, x):
            return x.exp()

    torch.compiler.reset()
    reference = nn.Sequential(stack()[0], Exp())
    module = twin(reference)
    module[0] = torch.compile(module[0], backend=backend)
    onset = llmlab.diff(module, reference, X).onset
    assert (onset.site, onset.cause) == ("1", "overflow")


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_cause_of_a_nan_in_torchscript_is_unknown():
    reference = nn.Sequential(nn.Linear(X.shape[-1], 4))
    module = twin(reference)
    module[0].weight.data[1, 2] = torch.nan
    onset = llmlab.diff(torch.jit.script(module), reference, X).onset
    assert onset.cause == "unknown"
    assert "TorchScript hides its ops" in str(onset)


def test_training_mode_and_nothing_changes():
    reference = nn.Sequential(convolutions()[:5], nn.Dropout(0.5)).train()
    module, inputs = twin(reference, torch.bfloat16), IMAGES.clone()
    before, state = (
        [pickle.dumps(m.state_dict()) for m in (module, reference)],
        torch.get_rng_state(),
    )
    attributes = [dict(vars(part)) for m in (module, reference) for part in m.modules()]
    result = llmlab.diff(module, reference, inputs)
    assert (result.passed, "eval mode" in result.notes[0]) == (True, True)
    llmlab.diff(module[0], reference[0], inputs).assert_passed()  # this updates its statistics
    assert attributes == [vars(part) for m in (module, reference) for part in m.modules()]
    assert torch.equal(state, torch.get_rng_state())
    for saved, m in zip(before, (module, reference), strict=True):
        torch.testing.assert_close(m.state_dict(), pickle.loads(saved), rtol=0, atol=0)
    assert found(llmlab.diff(module, reference.eval(), inputs)) == ("0.1", "code")


def test_an_interrupt_leaves_nothing_attached():
    def interrupted(block, x):
        if block.norm._compiled_call_impl:
            raise KeyboardInterrupt
        return x

    replace_forward((module := stack())[1], interrupted)
    with pytest.raises(KeyboardInterrupt):
        llmlab.diff(module, stack(), X)
    assert not any(part._compiled_call_impl for part in module.modules())
    assert torch.backends.mha.get_fastpath_enabled()


def test_onsets():
    reference = stack()
    reference[1].up.weight.data *= 3e4
    result = llmlab.diff(twin(reference, torch.float16), reference, X)
    assert (result.first.site, result.onset.site, result.onset.cause) == (
        "1.up",
        "1.up",
        "overflow",
    )
    assert list(result.table.site[result.table.wrong]) == ["1.up"]
    assert "exceeds float16" in repr(result)

    (module := stack())[0].down.weight.data[2, 3] = torch.nan
    result = llmlab.diff(module, stack(), X)
    assert (*found(result), result.onset.cause) == ("0.down", "weights", "weights")
    for theirs in (module, stack()):  # a broken reference clears nothing
        result = llmlab.diff(theirs, twin(module), X)
        assert (result.passed, "reference is not finite" in repr(result)) == (False, True)


def test_displays(tmp_path):
    reference = stack()
    healthy = llmlab.diff(twin(reference), reference, (X,))
    assert re.search(r"All 19 modules .* forward pass on 10 tokens", repr(healthy))
    assert "wrong" not in texts(healthy.plot())
    module = twin(reference)
    module[1].__class__ = type("<b>", (type(module[1]),), {})
    module[1].register_forward_hook(lambda _, x, y: y * 2)
    result = llmlab.diff(module, reference, {"input": X})
    assert "1, code" in texts(result.plot())
    with pytest.warns(UserWarning, match="passed"):
        assert result
    with pytest.raises(AssertionError, match="Wrong at 1 "):
        result.assert_passed()
    page = result.report(tmp_path / "diff.html").path.read_text()
    assert ("(&lt;b&gt;)" in page, "(<b>)" in page, "<script" in page) == (True, False, False)
    assert "Wrong at 1 " in result._repr_html_()
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("gpt2", stack(), X), "module must be a torch.nn.Module"),
        ((stack(), None, X), "reference must be"),
        ((stack(), stack(), "hello"), "tokenizer"),
        ((stack(), stack(), [X]), r"\(inputs,\)"),
        ((stack(), stack(), noise(3, 4)), "The module failed on these inputs"),
        ((stack(), convolutions(), X), "The reference failed on these inputs"),
        ((nn.LazyLinear(3), stack(), X), "lazy"),
        ((nn.Identity(), nn.Identity(), (5,)), "no tensor"),
        ((stack(), stack(), {"input": X, "attention_mask": torch.zeros(2, 5)}), "no token"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(llmlab.LlmlabError, match=words):
        llmlab.diff(*arguments)


class Masked(nn.Module):
    """Hands its child an additive mask."""

    def __init__(self, fill, diagonal=1):
        super().__init__()
        self.mask, self.attention = torch.full((5, 5), fill).triu(diagonal), encoder().layers[0]

    def forward(self, x):
        return self.attention(x, self.mask)


def test_masks_are_compared_by_what_they_hide():
    reference, inputs = Masked(-torch.inf), noise(2, 5, 20)
    llmlab.diff(Masked(-1e9), reference, inputs).assert_passed()
    result = llmlab.diff(Masked(-torch.inf, diagonal=2), reference, inputs)
    assert found(result) == ("", "code")
    assert "the argument src_mask that it gives attention" in str(result.first)


def test_a_skipped_layer_and_a_second_output():
    module, reference = stack(), stack()
    replace_forward(module, lambda m, x: m[2](m[0](x)))
    assert "calls of 1: 0, and 1 in the reference" in str(llmlab.diff(module, reference, X).first)
    replace_forward(module, lambda m, x: {"y": m[0](x), "mean": x.mean(0)})
    replace_forward(reference, lambda m, x: {"y": m[0](x), "mean": x.mean(1)})
    assert "its output mean is float32 [5, 19]" in str(llmlab.diff(module, reference, X).first)


def test_a_missing_output_is_no_all_clear():
    module, reference = stack(), stack()
    replace_forward(module, lambda m, x: (m[0](x),))
    replace_forward(reference, lambda m, x: (m[0](x), 2 * x))
    with pytest.raises(AssertionError, match="does not give the reference's output"):
        llmlab.diff(module, reference, X).assert_passed()


def test_random_numbers_prove_no_cause():
    module, reference = stack(), stack()
    for each in (module, reference):
        replace_forward(each[1].act, lambda _, x: x + torch.randn_like(x))
    llmlab.diff(module, reference, X).assert_passed()
    replace_forward(module[1].act, lambda _, x: x + torch.randn_like(x).flip(0))
    assert found(llmlab.diff(module, reference, X)) == ("1.act", "unknown")


class Mixture(nn.Module):
    """Each expert is a submodule, and is given only its tokens."""

    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.empty(2, 19))
        self.experts = nn.ModuleList(nn.Linear(19, 19) for _ in range(2))

    def forward(self, x):
        chosen, out = (x @ self.router.T).argmax(-1), torch.empty_like(x)
        for number, expert in enumerate(self.experts):
            out[chosen == number] = expert(x[chosen == number])
        return out


@pytest.mark.full
def test_rounding_may_make_two_experts_trade_tokens():
    reference, inputs = randomised(Mixture()), noise(900, 19).bfloat16()
    reference.router.data[1] = reference.router[0] + 0.05 * reference.router[1]
    module = twin(reference, torch.bfloat16)
    theirs, ours = (
        (inputs.to(m.router.dtype) @ m.router.T).argmax(-1) for m in (module, reference)
    )
    traded = [inputs[(theirs == n) & (ours != n)][:1] for n in (0, 1)]
    assert all(map(len, traded))
    inputs = torch.cat([traded[0], inputs[theirs == ours][:40], traded[1]])
    assert llmlab.diff(module, reference, inputs).first is None
    module.experts[1].bias.data *= -1
    assert found(llmlab.diff(module, reference, inputs)) == ("experts.1", "weights")
