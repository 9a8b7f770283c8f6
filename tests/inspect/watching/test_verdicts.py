"""Inputs that could lead `watch` to a wrong verdict about a forward pass."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import llmlab
from tests.inspect.watching.modules import Fn, facts, mlp, watched

NAN, INF = math.nan, math.inf
KEEP = torch.ones(3, 3).tril()


def half(*values):
    return torch.tensor(values).half()


@pytest.mark.parametrize("low", [-1e6, -1e9, -7e4])
@pytest.mark.parametrize(
    "saturate",
    [
        lambda x: x.clamp(-65504, 65504).half(),
        lambda x: torch.where(x < -65504, -65504, x).half(),
        lambda x: x.masked_fill(x < -65504, -65504).half().clone()[None].contiguous(),
    ],
)
def test_a_value_that_looks_like_a_mask_is_none(saturate, low):
    run = watched(Fn(lambda x: (h := saturate(x)) + h), torch.tensor([low, 0, 0]))
    assert facts(run.onset, "op", "cause", "value", "count") == ("add", "overflow", -131_008, 1)


def test_a_value_as_low_as_the_mask_beside_it_is_none():
    def fn(x):
        return x.clamp(min=-65504).half().masked_fill(KEEP == 0, -65504) * 2

    x = torch.zeros(3, 3)
    x[2, 0] = -2e5
    assert facts(watched(Fn(fn), x).onset, "op", "count") == ("mul", 1)


@pytest.mark.parametrize(
    "mask",
    [
        lambda s: s.masked_fill(KEEP == 0, -50_000) * 2,
        lambda s: s + ((KEEP - 1) * 1e9).half(),
        lambda s: s + ((KEEP == 0) * torch.tensor(-1e9)).half(),
        lambda s: F.pad(s, (0, 1), value=-INF),
        lambda s: torch.cat([s + (1 - KEEP).half() * -65504, s], -1)[:, [2, 0, 1]],
        lambda s: torch.full_like(s, -INF).scatter(1, torch.zeros(3, 1).long(), s[:, :1]),
        lambda s: s.masked_fill(KEEP == 0, -INF).sort().values,
        lambda s: s.masked_fill(KEEP == 0, -INF).clamp(min=-INF, max=50).float().log_softmax(-1),
    ],
)
def test_more_ways_to_make_a_mask(mask):
    assert (
        watched(Fn(lambda s: mask(s).softmax(-1)), torch.full((3, 3), -100.0).half()).onsets == []
    )


@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: x @ w.T.contiguous(),
        lambda x, w: F.linear(x, torch.cat([w[:1], w[1:]])),
        lambda x, w: F.linear(x, torch.cat([torch.ones(2, 4), w.flip(0)])),
        lambda x, w: torch.cat([w[None].expand(2, -1, -1), x[None].expand(2, -1, -1)], 1) + 1,
        lambda x, w: F.linear(x.half(), w.data.half()),
        lambda x, w: torch.einsum("ij,kj->ik", x, w.detach().clone()),
        lambda x, w: F.conv1d(x[..., None], w.reshape(-1)[:12].view(3, 4, 1).clone()),
        lambda x, w: torch.empty(3, 4).copy_(w) * x,
        lambda x, w: w[[1]],
    ],
)
def test_a_weight_is_followed_through_views_and_copies(use):
    w = torch.ones(3, 4)
    w[1, 2] = NAN
    (onset,) = watched(nn.Sequential(Fn(use, w=w)), torch.ones(3, 4)).onsets
    assert (onset.cause, onset.absorbed) == ("weights", False)
    assert str(onset).endswith("the weight 0.w[1, 2] is NaN")


@pytest.mark.parametrize(
    "look_up",
    [
        F.embedding,
        lambda ids, w: w[ids],
        lambda ids, w: (w * 2)[ids],
        lambda ids, w: w.half()[ids] * 2,
        lambda ids, w: w.index_select(0, ids[0]).sum(0),
        lambda ids, w: F.embedding_bag(ids, w),
    ],
)
def test_the_cell_that_was_read_is_named(look_up):
    w = torch.ones(9, 12)
    w[0, 0], w[7, 10] = NAN, INF
    assert "w[7, 10] is +inf" in str(watched(Fn(look_up, w=w), torch.tensor([[7, 8]])).onset)
    assert watched(Fn(look_up, w=w), torch.tensor([[1, 8]])).onsets == []


@pytest.mark.parametrize("blocks", [False, True])
def test_a_harmless_onset_does_not_take_the_blame(blocks):
    def mask(s):
        return s + KEEP.half().log()

    def attend(s):
        return (s * 100).softmax(-1)

    net = nn.Sequential(Fn(mask), Fn(attend)) if blocks else Fn(lambda s: attend(mask(s)))
    scores = torch.ones(3, 3).half()
    assert watched(net, scores).onset is None
    scores[1, 0] = 1000
    run = watched(net, scores)
    assert facts(run.onset, "op", "cause", "value") == ("mul", "overflow", 100_000)
    assert [(o.op, o.absorbed) for o in run.onsets] == [("log", True), ("mul", False)]


@pytest.mark.parametrize("mix", [torch.tanh, lambda x: F.layer_norm(x, (4,)), nn.Linear(4, 4)])
def test_two_faults_in_different_rows_are_both_found(mix):
    def spoil(row):
        return Fn(lambda x: x * torch.eye(2)[row, :, None, None].mul(-2).add(1).sqrt())

    net = nn.Sequential(spoil(0), Fn(mix), spoil(1), Fn(mix))
    onsets = watched(net, torch.ones(2, 3, 4)).onsets
    assert [(o.site, o.row, o.absorbed) for o in onsets] == [("0", 0, False), ("2", 1, False)]


def test_a_second_fault_in_the_same_op_is_found():
    x = torch.ones(1, 2, 4).half()
    x[0, 0, 0], x[0, 1] = NAN, 30_000
    for op in (lambda x: x.sum(-1, keepdim=True), lambda x: x @ torch.ones(4, 2).half()):
        onsets = watched(Fn(op), x.clone()).onsets
        assert [facts(o, "cause", "token") for o in onsets] == [("input", 0), ("overflow", 1)]


def test_two_faults_that_meet_have_both_got_out():
    run = watched(Fn(lambda x: (x / 0 * 0 + (-x).sqrt()).sum()), torch.ones(2))
    assert [(o.op, o.absorbed) for o in run.onsets] == [("div", False), ("sqrt", False)]


@torch.library.custom_op("llmlab_tests::relu", mutates_args=())
def _foreign_relu(x: torch.Tensor) -> torch.Tensor:
    return x.relu().index_fill(0, torch.tensor([2]), NAN)


def test_kernel_is_the_cause_only_on_proof():
    x = half(-60_000, 1, 1)
    foreign = watched(Fn(lambda x: _foreign_relu(x * 2)), x)
    assert [(o.op, o.cause, o.absorbed) for o in foreign.onsets] == [
        ("mul", "overflow", True),
        ("relu", "unknown", False),
    ]
    assert "not one of PyTorch's own ops" in str(foreign.onset)

    class Faulty(torch.utils._python_dispatch.TorchDispatchMode):
        _should_skip_dynamo = classmethod(lambda cls: False)

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            return out.index_fill(0, torch.tensor([2]), NAN) if "relu" in str(func) else out

    with Faulty():
        onset = watched(Fn(lambda x: (x * 2).relu()), x).onset
    assert facts(onset, "op", "cause", "channel") == ("relu", "kernel", 2)


def test_dropout_is_no_kernel_fault():
    for seed in range(8):
        torch.manual_seed(seed)
        onset = watched(nn.Dropout(0.5), torch.full((16,), 40_000.0).half()).onset
        assert facts(onset, "cause", "value") == ("overflow", 80_000)


def test_other_number_types():
    x = torch.tensor([1.0, 1e5])
    onset = watched(Fn(lambda x: x.to(torch.float8_e5m2).float() * 0), x).onset
    assert facts(onset, "op", "cause", "dtype", "value") == ("to", "overflow", "float8_e5m2", 1e5)

    def rotate(x):
        z = torch.view_as_complex(x)
        return torch.view_as_real(z * z).flatten() * 0

    (onset,) = watched(Fn(rotate), torch.tensor([[1, 1], [3e19, 1e19]])).onsets
    assert facts(onset, "op", "cause", "dtype", "absorbed") == (
        "mul",
        "overflow",
        "complex64",
        False,
    )
    assert onset.value == pytest.approx(8e38)
    assert watched(Fn(rotate), torch.ones(2, 2)).onsets == []


def test_a_cast_that_saturates():
    net = Fn(lambda x: x.to(torch.float8_e4m3fn).float())
    assert watched(net, torch.tensor([1, 450.0])).onsets == []
    onset = watched(net, torch.tensor([1, 1e3])).onset
    assert facts(onset, "op", "cause", "value", "channel") == ("to", "overflow", 1e3, 1)


def test_a_sum_that_is_written_in_place():
    net = Fn(lambda x: x.new_zeros(2).index_put_((torch.zeros(2).long(),), x, accumulate=True) * 1)
    assert facts(watched(net, half(4e4, 4e4)).onset, "op", "value") == ("index_put", 80_000)


def _assigned(table):
    out = torch.zeros(384, dtype=torch.bfloat16)
    out[:] = table
    return out


@pytest.mark.parametrize(
    ("fn", "op"),
    [
        (lambda table: table.to(torch.bfloat16).long(), "to"),
        (lambda table: table.int().bfloat16().clone().to(torch.int64), "bfloat16"),
        (lambda table: table * torch.ones(1).bfloat16(), "mul"),
        (lambda table: torch.arange(384, dtype=torch.bfloat16), "arange"),
        (_assigned, "setitem"),
    ],
)
def test_an_integer_that_loses_its_value(fn, op):
    (onset,) = watched(Fn(fn), torch.arange(384)).onsets
    assert facts(onset, "op", "kind", "count", "absorbed") == (op, "changed", 64, False)
    assert "64 entries change, first 257 to 256" in str(onset)


def test_integers_that_are_exact_or_only_counted_are_no_onset():
    table = torch.arange(384)
    assert watched(Fn(lambda t: t.half().long()), table).onsets == []
    assert watched(Fn(lambda t: torch.ones(1).bfloat16() / t.sum().bfloat16()), table).onsets == []
    lengths = torch.tensor([300, 301, 17])
    assert watched(Fn(lambda n: (torch.ones(3).bfloat16() / n).sum()), lengths).onsets == []
    assert watched(Fn(lambda n: n.bfloat16().long()), lengths).onset.count == 1


def test_a_write_to_a_part_is_located_in_the_whole():
    def assign(module, args, out):
        out[1, 2, 0] = NAN

    def scale(module, args, out):
        out[0, 1] /= 0

    net = mlp()
    net[0].register_forward_hook(assign)
    net[2].register_forward_hook(scale)
    onsets = watched(net, torch.ones(2, 3, 4)).onsets
    assert [facts(o, "site", "op", "row", "token", "absorbed") for o in onsets] == [
        ("0", "setitem", 1, 2, False),
        ("2", "div", 0, 1, False),
    ]


@pytest.mark.parametrize(
    "softmax", [lambda s: s.softmax(-1), lambda s: (s - s.amax(-1, keepdim=True)).exp()]
)
def test_a_row_with_no_visible_key(softmax):
    def attend(scores, keep):
        return softmax(scores + ((1 - keep) * -1e9).to(scores.dtype))

    keep = KEEP.clone()
    keep[:, 0] = 0
    (onset,) = watched(Fn(attend), torch.ones(1, 3, 3).half(), keep).onsets
    assert facts(onset, "cause", "token", "absorbed") == ("undefined", 0, False)
    assert "every key is masked" in str(onset)
    assert "the cast to in Fn made of a mask of -1e+09, which overflowed float16" in str(onset)
    assert watched(Fn(attend), torch.ones(1, 3, 3), keep).onsets == []


@pytest.mark.parametrize(
    "softmax", [lambda s: s.softmax(-1), lambda s: (s - s.amax(-1, keepdim=True)).exp()]
)
def test_a_row_whose_only_visible_score_overflows_is_not_called_masked(softmax):
    scores = torch.ones(3, 3).half()
    scores[0, 0] = -40_000
    (onset,) = watched(Fn(lambda s: softmax((s * 2).masked_fill(KEEP == 0, -INF))), scores).onsets
    assert facts(onset, "op", "cause", "absorbed") == ("mul", "overflow", False)


def test_a_row_of_padding_in_pytorchs_own_attention():
    net, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.ones(2, 3, 8)
    padding = torch.tensor([[False] * 3, [True] * 3])
    assert "every key is masked" in str(watched(net, x, x, x, padding).onset)


@pytest.mark.parametrize(
    ("fn", "x", "op", "before"),
    [
        (lambda x: x / (x.square().mean() + 1e-12).sqrt(), half(0, 0), "div", "add"),
        (lambda x: x * x.square().mean().rsqrt(), half(1e-5, 2e-5), "rsqrt", "square"),
        (lambda x: x.softmax(0).log().sum(), half(0, 30), "log", "softmax"),
    ],
)
def test_a_zero_that_is_an_underflow(fn, x, op, before):
    onset = watched(Fn(fn), x).onset
    assert facts(onset, "op", "cause") == (op, "underflow")
    assert f"the {before} before it" in str(onset)


def test_a_zero_that_is_truly_one():
    assert watched(Fn(lambda x: x / (x - x)), half(1, 2)).onset.cause == "undefined"


def test_a_fault_is_followed_through_a_cache():
    cache = torch.zeros(4).half()

    def step(x, at):
        cache[at] = x * 2
        return cache[:1] + 0 if at < 2 else cache.sum()

    net = Fn(step)
    with llmlab.watch(net) as run:
        net(half(1), 0)
        net(half(40_000), 1)
        assert run.onset is None
        net(half(1), 2)
    assert [facts(o, "op", "step", "absorbed") for o in run.onsets] == [("mul", 1, False)]


class _Holder(nn.Module):
    """`compile` skips a module of PyTorch's own unless the user's code calls it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def _faulty_backend(graph, example_inputs):
    return lambda *args: [out * NAN for out in graph(*args)]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["wrapped", "in place", "its forward"])
def test_a_compiled_part_is_one_op(how):
    def compiled(backend):
        torch.compiler.reset()
        net = nn.Sequential(nn.Linear(4, 4), _Holder(mlp()), nn.Tanh()).half()
        if how == "wrapped":
            net[1] = torch.compile(net[1], backend=backend)
        elif how == "in place":
            net[1].compile(backend=backend)
        else:
            net[1].forward = torch.compile(net[1].forward, backend=backend)
        return net

    x, graphs = torch.ones(1, 2, 4).half(), []
    assert [facts(o) for o in watched(compiled(_faulty_backend), x).onsets] == [
        ("1", "compiled", "kernel")
    ]

    net = compiled(lambda graph, example_inputs: graphs.append(graph) or graph)
    plain = net(x)
    with llmlab.watch(net) as run:
        assert torch.equal(net(x), plain)
    assert (run.onsets, len(graphs)) == ([], 1)
    assert run.stats.op.tolist() == ["linear", "compiled", "tanh"]
    assert "only the outputs of module 1" in repr(run)

    name, weight = list(net.named_parameters())[-2]
    weight.data[0, 0] = NAN
    onset = watched(net, x).onset
    assert facts(onset) == ("1", "compiled", "weights")
    assert f"{name}[0, 0] is NaN" in str(onset)


@pytest.mark.slow
def test_a_compiled_function_stays_one_graph():
    torch.compiler.reset()
    fn = torch.compile(lambda x: (x * 2).sin(), backend=_faulty_backend, fullgraph=True)
    onset = watched(nn.Sequential(Fn(lambda x: x + 1), Fn(fn)), torch.ones(2)).onset
    assert onset.site == "1"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_part_is_one_op():
    net = nn.Sequential(torch.jit.script(mlp()), nn.Tanh())
    assert watched(net, torch.ones(4)).onsets == []
    next(net.parameters()).data[0, 0] = NAN
    onset = watched(net, torch.ones(4)).onset
    assert facts(onset) == ("0", "compiled", "unknown")
    assert "0.weight is not finite" in str(onset)
