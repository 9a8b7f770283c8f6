"""`watch(module, backward=True)`."""

import contextlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import llmlab
from tests.inspect.pictures import texts
from tests.inspect.watching.modules import Fn, facts, mlp

WHERE = ("phase", "site", "op", "cause")


def trained(net, x, loss=torch.sum):
    with llmlab.watch(net, backward=True) as run:
        loss(net(x)).backward()
    return run


def test_an_overflow_in_a_backward_pass():
    net, x = mlp().half(), torch.ones(1, 2, 4).half()
    net[2].weight.data.fill_(10)
    with llmlab.watch(net) as blind:
        (net(x).float().sum() * 4096).backward()
    assert blind.onset is None
    assert "forward passes only, 1 of them. 1 backward pass ran unwatched" in repr(blind)
    with pytest.raises(llmlab.LlmlabError, match="backward=True"):
        blind.plot("gradients")

    net.zero_grad()
    run = trained(net, x, lambda out: out.float().sum() * 4096)
    assert facts(run.onset, *WHERE) == ("backward", "2", "linear", "overflow")
    assert facts(run.onset, "value", "step", "token") == (3 * 10 * 4096, 0, 0)
    assert "Gradients that are not finite: 2" in repr(run)
    assert "+inf at module 2, linear" in texts(run.plot("gradients"))
    assert set(run.stats.phase) == set(run.headroom.phase) == {"forward", "backward"}


def test_a_loss_scale_that_overflows_before_it_reaches_the_module():
    run = trained(mlp().half(), torch.ones(4).half(), lambda out: out.float().sum() * 65536)
    assert facts(run.onset, "phase", "site", "cause", "value") == (
        "backward",
        "",
        "overflow",
        65536,
    )
    assert "outside the module" in str(run.onset)


@pytest.mark.parametrize(
    ("fn", "op"),
    [
        (lambda x, w: (x * w).sqrt(), "sqrt"),
        (lambda x, w: torch.where(x > 0, (x * w).log(), 0), "log"),
        (lambda x, w: torch.where(x > 0, (x * w - 0.5).sqrt(), 0), "sqrt"),
        (lambda x, w: (x * w + 1).clamp(max=1).acos(), "acos"),
    ],
)
def test_an_undefined_derivative(fn, op):
    run = trained(nn.Sequential(nn.Identity(), Fn(fn, w=torch.ones(2))), torch.tensor([0.0, 1]))
    assert facts(run.onset, *WHERE) == ("backward", "1", op, "undefined")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (x * w * 0).norm(),
        lambda x, w: (x * w).pow(w + 1),
        lambda x, w: (x * w * 0).std(),
        lambda x, w: (x * w).masked_fill(x == 0, -math.inf).logsumexp(0),
        lambda x, w: F.cross_entropy((x * w).masked_fill(x == 0, -math.inf), torch.tensor(1)),
        lambda x, w: torch.xlogy(x, w),
    ],
)
def test_a_derivative_that_guards_its_own_division_is_no_onset(fn):
    net = Fn(fn, w=torch.ones(2))
    run = trained(net, torch.tensor([0.0, 1]))
    assert net.w.grad.isfinite().all()
    assert run.onsets == []


def test_a_loss_that_is_nan_while_the_gradients_are_finite():
    run = trained(mlp(), torch.ones(4), lambda out: (out - 9).log().sum())
    assert facts(run.onset, "op", "cause", "kind") == ("loss", "input", "nan")


def test_a_forward_fault_stays_the_only_one():
    net = mlp()
    net[0].weight.data[0, 0] = math.nan
    optimizer = torch.optim.Adam(net.parameters())
    with llmlab.watch(net, backward=True) as run:
        for _ in range(2):
            F.cross_entropy(net(torch.ones(2, 4)), torch.tensor([0, 1])).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    assert [facts(o, *WHERE) for o in run.onsets] == [("forward", "0", "linear", "weights")]


def test_a_sum_of_gradients_that_overflows():
    net, x = Fn(lambda x, w: x * w, w=torch.ones(1).half()), torch.tensor([40_000]).half()
    with llmlab.watch(net, backward=True) as run:
        net(x).backward()
        net(x).backward()
    assert facts(run.onset, "phase", "step", "value") == ("backward", 1, 80_000)
    assert "w.grad" in str(run.onset)


class _Foreign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy() * math.nan)


def test_a_backward_kernel_outside_pytorch():
    net = nn.Sequential(mlp(), Fn(_Foreign.apply), nn.Tanh())
    with llmlab.watch(net, backward=True) as run:
        torch.autograd.grad(net(torch.ones(4)).sum(), list(net.parameters()))
    assert [facts(o, *WHERE) for o in run.onsets] == [("backward", "1", "_Foreign", "unknown")]
    assert not run.onset.absorbed


@pytest.mark.parametrize("foreach", [False, True])
def test_float16_adamw_loses_its_epsilon(foreach):
    net = mlp().half()
    optimizer = torch.optim.AdamW(net.parameters(), foreach=foreach)
    with llmlab.watch(net, backward=True) as run:
        for _ in range(2):
            (net(torch.ones(4).half()).sum() * 1e-3).backward()
            optimizer.step()
    assert facts(run.onset, *WHERE, "step") == ("optimizer", "0", "addcdiv", "underflow", 0)
    assert "for 0.weight" in str(run.onset)
    assert "1e-08, which is 0 in float16" in str(run.onset)
    assert {onset.phase for onset in run.onsets} == {"optimizer"}
    assert "2 forward passes, 2 backward passes and 2 optimiser steps" in run.scope


def test_an_optimisers_state_that_overflows_while_the_weights_stay_finite():
    net = Fn(lambda x, w: x * w, w=torch.ones(1).half())
    optimizer = torch.optim.Adam(net.parameters())
    with llmlab.watch(net, backward=True) as run:
        net(torch.tensor([20_000]).half()).backward()
        optimizer.step()
    assert net.w.isfinite().all()
    assert facts(run.onset, *WHERE) == ("optimizer", "", "addcmul", "overflow")


def test_the_overflows_that_a_gradscaler_skips_are_absorbed():
    net, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**18)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with llmlab.watch(net, backward=True) as run:
        for _ in range(7):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = net(torch.ones(4)).float().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert run.onsets
    assert run.onset is None
    assert f"GradScaler skipped {18 - int(math.log2(scaler.get_scale()))} steps" in run.scope


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Tanh()) for _ in range(3)
        )
        self.reentrant = reentrant

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_is_no_step(reentrant, backward):
    net = Checkpointed(reentrant)
    with llmlab.watch(net, backward=backward) as run:
        for step in range(3):
            if step == 2:
                net.layers[1][0].bias.data[0] = math.nan
            net(torch.ones(1, 2, 4, requires_grad=True)).sum().backward()
    assert [facts(o, "step", *WHERE) for o in run.onsets] == [
        (2, "forward", "layers.1.0", "linear", "weights")
    ]
    assert run.steps == 3
    assert len(run.stats.query("phase == 'forward' and op == 'linear'")) == 9


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_backward_fault_inside_a_checkpoint(reentrant):
    net = Checkpointed(reentrant)
    net.layers[1][2] = Fn(lambda x: (x * 0).sqrt())
    run = trained(net, torch.ones(1, 2, 4, requires_grad=True))
    assert facts(run.onset, *WHERE) == ("backward", "layers.1.2", "sqrt", "undefined")


def _many_ops(x, w):
    h = F.dropout(F.layer_norm(x @ w, (8,)), 0.2)
    parts = [
        *(h.prod(-1), h.cumprod(-1), h.logcumsumexp(-1), h.cummax(-1).values, h.norm(dim=-1)),
        *(h[h > 0], h.gather(1, h.argsort(1)), h.median(1).values, h.std(1), F.mish(h), F.silu(h)),
        *(torch.linalg.det(w), torch.linalg.svdvals(w), torch.linalg.solve(w, h.T), w.trace()),
        *(
            F.scaled_dot_product_attention(*[h[None, None]] * 3, is_causal=True),
            torch.fft.rfft(h).abs(),
        ),
    ]
    return sum(part.sin().sum() for part in parts)


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.AdamW, foreach=True),
        partial(torch.optim.AdamW, fused=True),
        partial(torch.optim.SGD, momentum=0.9),
        partial(torch.optim.LBFGS, max_iter=2),
        torch.optim.Adafactor,
    ],
)
def test_training_gives_the_same_bits(make):
    def train(watching):
        torch.manual_seed(0)
        net = nn.Sequential(
            Checkpointed(False), nn.Linear(4, 8), Fn(_many_ops, w=torch.randn(8, 8))
        )
        optimizer = make(net.parameters(), lr=1e-4)

        def closure():
            optimizer.zero_grad()
            (loss := net(torch.randn(5, 4))).backward()
            return loss

        with llmlab.watch(net, backward=True) if watching else contextlib.nullcontext() as run:
            for _ in range(2):
                optimizer.step(closure)
        return run, [(w, w.grad) for w in net.parameters()], torch.rand(2)

    run, *during = train(True)
    torch.testing.assert_close(during, list(train(False)[1:]), rtol=0, atol=0)
    assert (run.onsets, run._verdict()) == ([], "All finite")


@pytest.mark.slow
def test_a_compiled_part_is_one_op_of_the_backward_pass():
    torch.compiler.reset()
    part = torch.compile(Fn(lambda x: (x * 0).sqrt()), backend="aot_eager")
    run = trained(nn.Sequential(nn.Linear(4, 4), part), torch.ones(4))
    assert [facts(o, *WHERE) for o in run.onsets] == [("backward", "1", "compiled", "unknown")]
    assert "1 forward pass, 1 backward pass" in run.scope
    assert "not be read" not in repr(run)


def test_other_modules_training_is_left_alone():
    net, other = mlp(), mlp().half()
    optimizer = torch.optim.Adam(other.parameters())
    with llmlab.watch(net, backward=True) as run:
        net(torch.ones(4))
        (other(torch.ones(4).half()).sum() * math.nan).backward()
        optimizer.step()
    assert run.onsets == []
    assert "0 backward passes and 0 optimiser steps" in run.scope


def test_nothing_stays_attached_after_an_interrupted_step():
    def interrupt():
        raise KeyboardInterrupt

    net, before = mlp(), (torch.autograd._engine_run_backward, torch.amp.GradScaler.step)
    optimizer = torch.optim.SGD(net.parameters())
    with pytest.raises(KeyboardInterrupt), llmlab.watch(net, backward=True):
        optimizer.step(interrupt)
    assert (torch.autograd._engine_run_backward, torch.amp.GradScaler.step) == before
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
    optimizer.step()
    assert torch._C._len_torch_function_stack() == 0
