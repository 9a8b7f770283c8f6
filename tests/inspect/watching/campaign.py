"""`watch` on hand-written modules, healthy and with planted faults.

`python -m tests.inspect.watching.campaign FIRST COUNT` prints the figures for those seeds.
"""

import contextlib
import math
import random
import sys
from collections import Counter
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import llmlab

BATCH, TOKENS, WIDTH, HEADS, VOCABULARY = 3, 7, 12, 2, 29

MASKS = {
    "fill": lambda s, keep: s.masked_fill(~keep, -math.inf),
    "minimum": lambda s, keep: s + (~keep).to(s.dtype) * torch.finfo(s.dtype).min,
    "-1e9": lambda s, keep: s + ((1 - keep.float()) * -1e9).to(s.dtype),
    "where": lambda s, keep: torch.where(keep, s, -3e4),
    "log": lambda s, keep: s + keep.to(s.dtype).log(),
}


class Attention(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.q, self.k, self.v = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 4) for _ in "qkv")
        self.mask, self.style = rng.choice(list(MASKS)), rng.choice(["matmul", "einsum", "fused"])

    def forward(self, x):
        qkv = x @ torch.cat([self.q, self.k, self.v]).T.contiguous()
        q, k, v = qkv.view(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        keep = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
        if self.style == "fused":
            bias = MASKS[self.mask](x.new_zeros(TOKENS, TOKENS), keep)
            out = F.scaled_dot_product_attention(q, k, v, bias)
        elif self.style == "einsum":
            scores = MASKS[self.mask](torch.einsum("bhqd,bhkd->bhqk", q, k) / 3, keep)
            weights = (scores - scores.amax(-1, keepdim=True)).exp()
            out = torch.einsum("bhqk,bhkd->bhqd", weights / weights.sum(-1, keepdim=True), v)
        else:
            out = MASKS[self.mask](q @ k.mT / 3, keep).float().softmax(-1).to(x.dtype) @ v
        return out.transpose(1, 2).flatten(2)


class Convolution(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, groups=rng.choice([1, WIDTH]))

    def forward(self, x):
        return self.conv(F.pad(x.mT, (2, 0))).mT


class Recurrence(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        out, state = torch.empty_like(x), 0
        for token in range(TOKENS):
            out[:, token] = state = state * self.decay + x[:, token]
        return out


class Gated(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 20), nn.Linear(10, WIDTH)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Experts(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3, bias=False)
        self.experts = nn.Parameter(torch.randn(3, WIDTH, WIDTH) / 4)

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).topk(2)
        out = torch.zeros_like(rows)
        for expert in range(3):
            at, rank = torch.where(chosen == expert)
            out.index_add_(0, at, F.gelu(rows[at] @ self.experts[expert]) * weights[at, rank, None])
        return out.view_as(x)


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(
            x.dtype
        ) * self.weight


class Tap(nn.Module):
    """Where faults are planted. `cell` is true at one cell."""

    fault = cell = None

    def forward(self, x):
        return x if self.fault is None else self.fault(x, self.cell)


class Block(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.norm = rng.choice([nn.LayerNorm, RmsNorm])(WIDTH)
        self.mixer = rng.choice([Attention, Attention, Convolution, Recurrence])(rng)
        self.mlp = rng.choice([Gated, Experts])(rng)
        self.before, self.after = Tap(), Tap()
        self.dropout = nn.Dropout(rng.choice([0, 0.1]))

    def forward(self, x):
        x = x + self.dropout(self.mixer(self.before(self.norm(x))))
        return x + self.after(self.mlp(self.norm(x)))


class Net(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block(rng) for _ in range(3))
        self.reentrant = rng.choice([None, None, False, True])

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            is_plain = self.reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def _largest(x, cell):
    return cell.to(x.dtype) * torch.finfo(x.dtype).max


class _Foreign(torch.autograd.Function):
    """A kernel that PyTorch does not see, and that writes NaN to one cell."""

    @staticmethod
    def forward(ctx, x, cell):
        out = x.to(torch.float32, copy=True)
        out.detach().numpy()[cell.numpy()] = math.nan
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def _steep(x, cell):
    """The identity, with a gradient that is multiplied by the largest value twice."""
    return x + (x - x.detach()) * _largest(x, cell) * _largest(x, cell)


# The fault, then the phase, op and cause of its onset. `None` is any op.
FAULTS = {
    "overflow": (lambda x, c: x + _largest(x, c) * 1.5, "forward", "mul", "overflow"),
    "clamped sum": (
        lambda x, c: (
            x
            + (
                (
                    h := (-_largest(x, c).double() * 2)
                    .clamp(min=torch.finfo(x.dtype).min)
                    .to(x.dtype)
                )
                + h
            )
        ),
        *("forward", "add", "overflow"),
    ),
    "cast": (
        lambda x, c: (x.double() + c.double() * 1e60).to(x.dtype),
        "forward",
        "to",
        "overflow",
    ),
    "root": (lambda x, c: x * (1 - 2 * c.to(x.dtype)).sqrt(), "forward", "sqrt", "undefined"),
    "pole": (lambda x, c: (x.abs() + 1) / (~c).to(x.dtype), "forward", "div", "undefined"),
    "underflow": (
        lambda x, c: (x.abs() + 1) / ((~c).to(x.dtype) + torch.finfo(x.dtype).tiny).pow(2),
        *("forward", "div", "underflow"),
    ),
    "foreign": (lambda x, c: _Foreign.apply(x, c).to(x.dtype), "forward", None, "unknown"),
    "derivative": (lambda x, c: x + (x - x.detach() + ~c).sqrt(), "backward", "sqrt", "undefined"),
    "gradient": (_steep, "backward", "mul", "overflow"),
}
KINDS = [*FAULTS, "weight"]
FORWARD = [kind for kind, fault in FAULTS.items() if fault[1] == "forward"]


def _harmless(x, cell):
    """An overflow to -inf that a ReLU absorbs."""
    return x + (_largest(x, cell) * -2).relu()


@dataclass
class Trial:
    seed: int
    dtype: torch.dtype
    kinds: list = field(default_factory=list)
    wanted: list = field(default_factory=list)  # of each fault: fields of its onset
    onsets: list = field(default_factory=list)  # those that were not absorbed
    right: bool = False


def _start(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    trial = Trial(seed, (torch.float32, torch.float16, torch.bfloat16)[seed % 3])
    net = Net(rng).to(trial.dtype)
    taps = [(path, tap) for path, tap in net.named_modules() if isinstance(tap, Tap)]
    rng.shuffle(taps)
    if rng.random() < 0.5:
        _plant(taps.pop()[1], _harmless, rng, rng.randrange(BATCH))
    return trial, rng, net, taps, torch.randint(VOCABULARY, (BATCH, TOKENS))


def _plant(tap, fault, rng, row):
    tap.fault, tap.cell = fault, torch.zeros(BATCH, TOKENS, WIDTH, dtype=torch.bool)
    token, channel = rng.randrange(TOKENS), rng.randrange(WIDTH)
    tap.cell[row, token, channel] = True
    return {"row": row, "token": token, "channel": channel}


def _train(net, ids, optimizer):
    optimizer.zero_grad()
    logits = net(ids)
    F.cross_entropy(logits.float().flatten(0, 1), ids.roll(-1, 1).flatten()).backward()
    optimizer.step()
    return logits


def healthy(seed):
    """Two training steps. They must raise no alarm, and give the bits of an unwatched run."""
    results = []
    for watching in (False, True):
        trial, _, net, _, ids = _start(seed)
        make = torch.optim.SGD if trial.dtype == torch.float16 else torch.optim.AdamW
        optimizer = make(net.parameters())
        with llmlab.watch(net, backward=True) if watching else contextlib.nullcontext() as run:
            logits = [_train(net, ids, optimizer) for _ in range(2)]
        results.append([*logits, *net.parameters(), *(w.grad for w in net.parameters())])
    trial.onsets = [onset for onset in run.onsets if not onset.absorbed]
    trial.right = (
        "not be read" not in repr(run) and not trial.onsets and all(map(torch.equal, *results))
    )
    return trial


def planted(seed, two=False):
    """After a healthy step or none: one fault of any kind, or two in different rows."""
    trial, rng, net, taps, ids = _start(seed)
    trial.kinds = rng.choices(FORWARD, k=2) if two else [rng.choice(KINDS)]
    optimizer, step, cell = torch.optim.SGD(net.parameters()), rng.randrange(2), ""
    with llmlab.watch(net, backward=True) as run:
        for _ in range(step):
            _train(net, ids, optimizer)
        for kind, row in zip(trial.kinds, rng.sample(range(BATCH), 2), strict=False):
            if kind == "weight":
                name, weight = rng.choice(list(net.named_parameters()))
                index = [rng.randrange(n) for n in weight.shape]
                if name == "embed.weight":
                    index[0] = int(ids[row, 3])
                    weight.data[next(n for n in range(VOCABULARY) if n not in ids)] = math.inf
                weight.data[tuple(index)], cell = math.nan, f"{name}{index} is NaN"
                trial.wanted.append({"step": step, "phase": "forward", "cause": "weights"})
                continue
            (site, tap), (fault, phase, op, cause) = taps.pop(), FAULTS[kind]
            wanted = {"step": step, "site": site, "phase": phase, "cause": cause}
            trial.wanted.append(wanted | _plant(tap, fault, rng, row) | ({"op": op} if op else {}))
        _train(net, ids, optimizer)
    trial.onsets = [onset for onset in run.onsets if not onset.absorbed]

    def matches(onset, wanted):
        return cell in str(onset) and all(getattr(onset, k) == v for k, v in wanted.items())

    # Each fault is found, and nothing else is blamed.
    table = [[matches(onset, wanted) for wanted in trial.wanted] for onset in trial.onsets]
    trial.right = bool(table) and all(map(any, table)) and all(map(any, zip(*table, strict=True)))
    trial.right &= "not be read" not in repr(run)
    return trial


RUNS = {"healthy": healthy, "one fault": planted, "two faults": lambda seed: planted(seed, True)}


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for title, run_one in RUNS.items():
        trials = [run_one(seed) for seed in range(first, first + count)]
        wrong = [trial for trial in trials if not trial.right]
        print(f"{title}: {count - len(wrong)} of {count} right", *wrong, sep="\n")
        print("   ", dict(Counter(kind for trial in trials for kind in trial.kinds)))
