import copy
import functools
import io
import math
import threading
from dataclasses import make_dataclass

import pytest
import torch
from torch import nn

import llmlab
from tests.inspect.pictures import marks, texts
from tests.inspect.watching.modules import Fn, facts, mlp, watched

LOWEST = torch.finfo(torch.float16).min


def test_an_overflow_has_its_module_op_step_and_true_value():
    net, x = mlp().half(), torch.ones(2, 5, 4).half()
    net[0].weight.data[3] = 1000
    with llmlab.watch(net) as run:
        net(x)
        x[1, 2] = 20
        net(x)
    (onset,) = run.onsets
    assert (onset.site, onset.op, onset.step, onset.device) == ("0", "linear", 1, "cpu")
    assert (onset.row, onset.token, onset.channel, onset.kind) == (1, 2, 3, "+inf")
    assert (onset.cause, onset.value) == ("overflow", pytest.approx(80_000, abs=1))
    assert run.onset == onset
    assert run.steps == 2
    first = run.stats.iloc[0]
    out = net[0](torch.ones(1, 4).half()).float()
    assert (first.absmax, first.rms) == (
        out.max(),
        pytest.approx(out.square().mean().sqrt().item()),
    )
    assert marks(figure := run.plot(), "o") == [(5 + 2, 0)]
    assert "+inf at module 0, linear" in texts(figure)
    assert "cpu" in texts(run.plot("memory"))


def _write(x, value):
    x = x.clone()
    x[1] = value
    return x


@pytest.mark.parametrize(
    ("fn", "op", "kind", "cause"),
    [
        (lambda x: x * -2, "mul", "-inf", "overflow"),
        (lambda x: (-x).add_(-x), "add", "-inf", "overflow"),
        (lambda x: (x.float() * 2).half(), "half", "+inf", "overflow"),
        (lambda x: _write(x, x[1].float() * 2), "setitem", "+inf", "overflow"),
        (lambda x: torch.empty_like(x).copy_(x.float() * 2), "copy", "+inf", "overflow"),
        (lambda x: x.float().exp(), "exp", "+inf", "overflow"),
        (lambda x: x.log(), "log", "-inf", "undefined"),
        (lambda x: x / x, "div", "nan", "undefined"),
        (lambda x: _write(x, math.nan), "setitem", "nan", "undefined"),
        (lambda x: x.masked_fill(x >= 0, -math.inf).softmax(0), "softmax", "nan", "undefined"),
        (lambda x: torch.from_numpy(x.numpy() + math.nan), "forward", "nan", "unknown"),
    ],
)
def test_causes(fn, op, kind, cause):
    net = nn.Sequential(Fn(fn), Fn(lambda x: torch.cat([x, x]).view(2, -1) + 1))
    (onset,) = watched(net, torch.tensor([0, 60_000, 1]).half()).onsets
    assert (onset.site, onset.op, onset.kind, onset.cause) == ("0", op, kind, cause)
    assert not onset.absorbed


def test_a_bad_weight_and_a_bad_input():
    net = mlp()
    onset = watched(net, torch.tensor([[0, math.nan, 0, 0]])).onset
    assert (onset.op, onset.cause, onset.channel) == ("input", "input", 1)
    net[2].weight.data[1, 4] = math.nan
    onset = watched(net, torch.ones(1, 4)).onset
    assert (onset.site, onset.cause) == ("2", "weights")
    assert "2.weight[1, 4] is NaN" in str(onset)


def test_an_input_that_autocast_overflows():
    net = nn.Linear(1, 1, bias=False)
    net.weight.data.fill_(1e-3)
    with torch.autocast("cpu", torch.float16):
        onset = watched(net, torch.tensor([1e5])).onset
    assert (onset.cause, onset.value, onset.dtype) == ("overflow", 1e5, "float16")


def test_an_absorbed_onset_is_not_the_verdict():
    run = watched(Fn(lambda x: (x * x).reciprocal()), torch.tensor([300.0]).half())
    assert run.onset is None
    assert [(o.op, o.absorbed) for o in run.onsets] == [("mul", True)]
    assert "absorbed" in repr(run)


@pytest.mark.parametrize("wrap", [torch.argmax, make_dataclass("Out", ["x"]), lambda x: {"x": [x]}])
def test_an_onset_is_not_called_absorbed_because_of_how_it_is_returned(wrap):
    assert watched(Fn(lambda x: wrap(x / 0)), torch.ones(2)).onset.op == "div"


FUTURE = torch.ones(3, 3, dtype=torch.bool).triu(1)
MASKS = {
    "fill": lambda s: s.masked_fill(FUTURE, -math.inf),
    "fill in place": lambda s: s.clone().masked_fill_(FUTURE, LOWEST) - 100,
    "where": lambda s: torch.where(FUTURE, torch.tensor(LOWEST).half(), s) * 2,
    "minimum": lambda s: s + FUTURE.half() * LOWEST,
    "two minima": lambda s: s + (FUTURE.half() * LOWEST + FUTURE.half() * LOWEST),
    "triu": lambda s: s + torch.full((3, 3), -math.inf).triu(1).half()[None].contiguous(),
    "-1e9": lambda s: s + (FUTURE.float() * -1e9).half(),
    "from outside": lambda s, mask=FUTURE.half() * LOWEST: s + mask,  # noqa: B008
    "baddbmm": lambda s: torch.baddbmm(FUTURE.half() * LOWEST, s[None], torch.eye(3).half()[None]),
    "assigned": lambda s: _assign(s),
}


def _assign(scores):
    scores = scores.clone()
    scores[FUTURE] = -math.inf
    return scores


@pytest.mark.parametrize("mask", MASKS.values(), ids=list(MASKS))
def test_masks_are_no_onset_and_no_statistic(mask):
    scores = torch.full((3, 3), -100.0).half()
    assert mask(scores).isneginf().any()
    run = watched(Fn(lambda s: mask(s).log_softmax(-1).exp()), scores)
    assert run.onsets == []
    assert run.stats.inf.sum() == 0
    assert run.stats.absmax.max() <= 200


def test_a_mask_in_the_result_is_mentioned():
    run = watched(Fn(MASKS["fill"]), torch.ones(3, 3))
    assert run.onsets == []
    assert "returned -inf, but only where a mask put it" in repr(run)


def test_a_real_negative_overflow_beside_a_mask():
    bias = FUTURE.half() * LOWEST
    bias[2, 0] = -40_000
    (onset,) = watched(Fn(lambda s: s + bias), torch.full((3, 3), -40_000.0).half()).onsets
    assert (onset.op, onset.kind, onset.count, onset.value) == ("add", "-inf", 1, -80_000)


def test_uninitialised_memory_is_not_read():
    cache = torch.full((8,), math.nan)

    def step(x):
        cache[:2] = x
        return cache[:2] * 2

    assert watched(Fn(step), torch.ones(2)).onsets == []


def test_results_gradients_and_random_numbers_do_not_change():
    net = nn.Sequential(
        mlp(), Fn(lambda x: (x.log() * torch.rand_like(x)).nan_to_num()), nn.Dropout()
    )

    def train():
        torch.manual_seed(1)
        net.zero_grad()
        (out := net(torch.randn(5, 4))).sum().backward()
        return out, net[0][0].weight.grad, torch.rand(3)

    before = train()
    with llmlab.watch(net) as run:
        during = train()
    torch.testing.assert_close(during, before, rtol=0, atol=0, equal_nan=True)
    assert [onset.op for onset in run.onsets] == ["log"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_pytorchs_own_transformer_keeps_its_fused_path(mode):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    net, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 7, 32)
    with mode():
        before = net(x)
        with llmlab.watch(net) as run:
            assert torch.equal(net(x), before)
        assert run.onsets == []
        assert len(run.stats)
    net.layers[1].linear1.weight.data[0, 0] = math.nan
    with mode():
        (onset,) = watched(net, x).onsets
    assert (onset.site, onset.cause, onset.absorbed) == ("layers.1.linear1", "weights", False)


def test_nothing_stays_attached_even_after_an_interrupt():
    def interrupt(x):
        raise KeyboardInterrupt

    net = nn.Sequential(mlp(), Fn(interrupt))
    before = [dict(vars(module)) for module in net.modules()]
    with pytest.raises(KeyboardInterrupt), llmlab.watch(net) as run:
        net(torch.ones(4))
    assert [vars(module) for module in net.modules()] == before
    assert torch._C._len_torch_function_stack() == 0
    assert nn.Module.__call__ is nn.Module._wrapped_call_impl
    assert not hasattr(nn.Sequential.forward, "__wrapped__")
    net[0](torch.ones(4))
    assert run.steps == 1


def test_parts_threads_hooks_and_direct_calls_are_seen():
    net, x = mlp(), torch.ones(4)
    net[2].register_forward_hook(lambda module, args, out: out / 0)
    with llmlab.watch(net) as run:
        assert "not been called" in repr(run)
        net[0](x)
        net.forward(x)
        thread = threading.Thread(target=net, args=[x])
        thread.start()
        thread.join()
    assert [(o.step, o.site, o.op) for o in run.onsets] == [(1, "2", "div"), (2, "2", "div")]


def test_what_cannot_be_watched_says_so(model):
    with pytest.raises(llmlab.LlmlabError, match=r"llmlab\.trace"), llmlab.watch(model):
        pass
    with (
        pytest.raises(llmlab.LlmlabError, match="True or False"),
        llmlab.watch(mlp(), backward="no"),
    ):
        pass
    assert "could not be read" in repr(watched(mlp().to("meta"), torch.ones(4, device="meta")))


def _through(module, x):
    return nn.Sequential.forward(module, x)


@pytest.mark.parametrize("own_forward", [False, True])
def test_copies_made_inside_the_block_are_as_outside(own_forward):
    net, x, file = mlp(), torch.ones(4), io.BytesIO()
    if own_forward:  # as accelerate's hooks leave it
        net.forward = functools.partial(_through, net)
    held = dict(vars(net))
    with llmlab.watch(net) as run:
        twin = copy.deepcopy(net)
        torch.save(net, file)
        twin(x)
        net.forward(x)
    assert run.steps == 1
    assert vars(net) == held
    for other in (twin, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert {k: type(v) for k, v in vars(other).items()} == {k: type(v) for k, v in held.items()}
        other[2].bias.data += 1
        torch.testing.assert_close(other(x), net(x) + 1)


def test_watches_may_overlap_and_close_in_any_order():
    net = nn.Sequential(mlp(), Fn(lambda x: x / 0))
    outer, inner = llmlab.watch(net), llmlab.watch(net[1])
    whole, part = outer.__enter__(), inner.__enter__()
    net(torch.ones(4))
    outer.__exit__(None, None, None)
    net(torch.ones(4))
    inner.__exit__(None, None, None)
    assert [facts(o) for o in whole.onsets] == [("1", "div", "undefined")]
    assert [facts(o) for o in part.onsets] == [("", "div", "undefined")] * 2
    assert nn.Module.__call__ is nn.Module._wrapped_call_impl


def test_an_onset_is_the_verdict_when_the_module_raises():
    def check(x):
        raise ValueError("the probabilities are not finite")

    net = Fn(lambda x: check(x / 0))
    with pytest.raises(ValueError, match="probabilities"), llmlab.watch(net) as run:
        net(torch.ones(2))
    assert run.onset.op == "div"


def test_an_all_clear_states_its_scope():
    run = watched(mlp(), torch.ones(4))
    for words in (repr(run), run._repr_html_(), texts(run.plot())):
        assert "All finite" in words
        assert "forward passes only" in words


def test_the_headroom_table_has_true_values():
    net = nn.Sequential(
        Fn(lambda x: x * 2 + 1000), Fn(lambda x: x * 4), Fn(lambda x: x.float() * 0)
    )
    table = watched(net, torch.tensor([10_000.0, 1]).half()).headroom
    assert table.site.tolist() == ["0", "1", "2"]
    assert table.op.tolist() == ["add", "mul", "mul"]
    assert table.absmax.tolist() == [20_992, 83_968, 0]
    assert table.used.tolist() == table.of_float16.tolist() == [20_992 / 65_504, 83_968 / 65_504, 0]


def test_the_report_is_one_file_that_escapes_what_it_shows(tmp_path):
    net = nn.ModuleDict({"<script>": Fn(lambda x, w: (x * w).sqrt(), w=torch.ones(2))})
    with llmlab.watch(net, backward=True) as run:
        empty = run.report(tmp_path / "empty.html").path.read_text()
        net["<script>"](torch.tensor([0.0, 1])).sum().backward()
    page = run.report(tmp_path / "watch.html").path.read_text()
    assert "has not been called" in empty
    assert "the backward pass of sqrt" in page
    assert "&lt;script&gt;" in page
    assert page.count('<img src="data:image/png') == 2
    assert "<script" not in page
    assert "http" not in page.replace("http-equiv", "").split("base64")[0]
    with pytest.raises(llmlab.LlmlabError):
        run.report(tmp_path)
