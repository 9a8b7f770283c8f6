"""Planted faults beside healthy runs. `python -m tests.inspect.campaign` prints the figures."""

import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import cache

import torch

import llmlab
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.kernels import eager, masks
from llmlab.kernels.ops import OPS
from llmlab.models.model import engine_of
from llmlab.models.program.program import ops_of_unit
from tests.inspect import campaign_kernels
from tests.support import ALL_LAYOUTS, DTYPES, fused_backend, random_ids, tiny

THRESHOLDS = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1}
KINDS = ["scale", "noise", "offset", "one channel", "one head", "leak"]
N_ROUND = len(ALL_LAYOUTS) * len(DTYPES)  # consecutive seeds that take every layout and dtype once
N_FAULTS, N_HEALTHY, N_TOKENS = 3 * N_ROUND, 2 * N_ROUND, 11


def register_rewrites():
    """Correct kernels that compute and round differently from eager, as the backend "other".

    The backend "chunked" has a second kernel for each scan.
    """
    for backend, kernels in (
        ("other", campaign_kernels.KERNELS),
        ("chunked", campaign_kernels.scans(chunk=8)),
    ):
        for op, kernel in kernels.items():
            llmlab.kernels.register(op, backend)(kernel)

    def register(op):
        return llmlab.kernels.register(op, "other")

    @register("linear")
    def linear(x, weight, bias):  # split in two, each half rounded before the sum and the bias
        half = x.shape[-1] // 2
        out = eager.linear(x[..., half:], weight[:, half:], None)
        out = out + eager.linear(x[..., :half], weight[:, :half], None)
        return out if bias is None else out + bias

    @register("rms_norm")
    def rms_norm(x, weight, eps, offset, cast_first):
        rms = (x.float().square().flip(-1).cumsum(-1)[..., -1:] / x.shape[-1] + eps).sqrt()
        return x / rms.to(x.dtype) * (weight + offset)

    @register("layer_norm")
    def layer_norm(x, weight, bias, eps):  # the variance in one pass
        wide = x.float()
        mean = wide.mean(-1, keepdim=True)
        scale = (wide.square().mean(-1, keepdim=True) - mean.square() + eps).rsqrt()
        out = ((wide - mean) * scale).to(x.dtype) * weight
        return out if bias is None else out + bias

    @register("rope")
    def rope(x, cos, sin, interleaved=False):
        return eager.rope(x.float(), cos.float(), sin.float(), interleaved=interleaved).to(x.dtype)

    @register("activation")
    def activation(x, gate, kind="silu"):  # spelt out in the tensor's own dtype
        if kind == "silu":
            out = x * torch.sigmoid(x)
        elif kind == "relu":
            out = x * (x > 0)
        elif kind == "gelu":
            out = x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))
        else:
            cube = x.clamp(-20, 20) ** 3
            out = 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * cube)))
        return out if gate is None else out * gate

    @register("softmax")
    def softmax(x):
        weights = (x - x.amax(-1, keepdim=True)).exp()
        return weights / weights.sum(-1, keepdim=True)

    @register("add")
    def add(a, b):
        return (b.double() + a).to(a.dtype)

    @register("attention")
    def attention(q, k, v, scale, padding, window, slopes, softcap, upcast, sinks):
        """Scales q first, counts ALiBi from the start, and divides by the sum last."""
        distance = masks.distances(q.shape[2], k.shape[2], q.device)
        scores = eager.grouped_product((q * scale).float(), k.float().mT)
        if softcap is not None:
            scores = softcap * (2 * torch.sigmoid(2 / softcap * scores) - 1)
        if slopes is not None:
            scores = scores + slopes[:, None, None] * torch.arange(k.shape[2], device=q.device)
        scores = scores.masked_fill(~masks.visible(distance, padding, window), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand_as(scores[..., :1])], -1)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        mixed = eager.grouped_product(weights[..., : v.shape[2]].to(v.dtype).float(), v.float())
        return (mixed / weights.sum(-1, keepdim=True)).to(q.dtype)


@cache
def model_of(layout):
    return tiny(layout)


@dataclass
class Trial:
    seed: int
    layout: str
    dtype: str
    op: str = ""
    block: int = 0
    kind: str = ""
    step: int = 0
    change: float = 0.0  # of the token's output, as measured in the kernel
    expert: int | None = None  # the only one that was changed
    flips: int = 0
    located: bool = False
    first: object = None


def _start(seed, device="cpu"):
    turn, dtype = divmod(seed, len(DTYPES))
    trial = Trial(seed, ALL_LAYOUTS[turn % len(ALL_LAYOUTS)], DTYPES[dtype])
    model = model_of(trial.layout)
    model.apply(model.settings.with_placement(device).with_kernels("auto").with_dtype(trial.dtype))
    return trial, model, random.Random(seed)


def _prompt(seed):
    return random_ids(1, N_TOKENS, seed=seed)


def healthy(seed, device="cpu", kind=None):
    """A run under correct kernels, by default one of five sets. A third of the runs are padded."""
    trial, model, rng = _start(seed, device)
    register_rewrites()
    trial.kind = kind or rng.choice(["eager", "sdpa", "auto", "other", "other, rearranged"])
    if trial.kind == "sdpa" and fused_backend(trial.layout) != "sdpa":
        trial.kind = fused_backend(trial.layout) if device == "cpu" else "auto"
    model.use_kernels(trial.kind.split(",")[0])
    if "rearranged" in trial.kind:
        model.use_kernels("eager", op="attention")
        model.apply(model.settings.with_kernels("chunked"))
    prompt = _prompt(seed) if rng.random() < 2 / 3 else [f"row {seed}", "x" * rng.randint(1, 40)]
    result = llmlab.compare(model, prompt, max_new_tokens=2)
    trial.first, trial.flips = result.first, result.flips
    trial.change = max(
        float(e.errors.excess.max()) for s in comparison_record(result).steps for e in s.values()
    )
    return trial


def _direction(kind, row, generator):
    """`row` is one token's output, `[heads or 1, width]`."""
    noise = torch.randn(row.shape, generator=generator, dtype=torch.float64)
    if kind in ("one channel", "one head"):
        width = 1 if kind == "one channel" else row.shape[-1] if len(row) > 1 else 16
        width = min(width, row.numel())
        start = width * int(torch.randint(row.numel() // width, (), generator=generator))
        cells = torch.arange(row.numel()).view(row.shape)
        return noise * ((start <= cells) & (cells < start + width))
    return {"scale": row, "noise": noise, "offset": torch.ones_like(row)}.get(kind, row.roll(1, -1))


@cache
def _places(layout):
    """Each block with each of its ops."""
    spec = engine_of(model_of(layout)).spec
    return [(b, op) for b in range(spec.n_blocks) for op in sorted(ops_of_unit(spec, b))]


@cache
def _rarity():
    """By op. A trial favours those that few layouts have, so that every op gets its turn."""
    counts = Counter(op for layout in ALL_LAYOUTS for _, op in _places(layout))
    return {op: 1 / count for op, count in counts.items()}


def _kinds(op):
    if op == "top_k":
        return ["worst expert", "one expert twice"]
    return [kind for kind in KINDS if (kind, op) != ("one head", "softmax")] + [
        "state" for _ in OPS[op].places("next")
    ]


def _choose_wrongly(trial, args, chosen, token):
    logits, bias, _ = args
    if trial.kind == "one expert twice":
        chosen[0, token, -1] = chosen[0, token, 0]
    else:
        ranked = logits[0, token].float().sigmoid() + (0 if bias is None else bias)
        ranked[chosen[0, token].long()] = torch.inf
        chosen[0, token, 0] = ranked.argmin()
    trial.change = 1.0
    trial.expert = int(chosen[0, token, 0])


def _spoil(trial, out, token, size, generator):
    """Gives the heads that it has changed."""
    row = out[0, ..., token, :].double().reshape(-1, out.shape[-1])
    direction = _direction(trial.kind, row, generator)
    wrong = (row + direction * (size * row.norm() / direction.norm())).to(out.dtype)
    trial.change = float((wrong - row).norm() / row.norm())
    out[0, ..., token, :] = wrong.squeeze(0)
    return direction.any(-1).nonzero().flatten().tolist()


def planted(seed, factor=None, device="cpu", apart="disk"):
    """One op of one block is wrong at one token, by `factor` times the dtype's threshold.

    For a faulty copy, that block is placed `apart`.
    """
    trial, model, rng = _start(seed, device)
    places, trial.step = _places(trial.layout), rng.randrange(2)
    ((trial.block, trial.op),) = rng.choices(places, [_rarity()[op] for _, op in places])
    trial.kind = rng.choice(_kinds(trial.op))
    token = 0 if trial.step else N_TOKENS - 1 if trial.kind == "state" else rng.randrange(N_TOKENS)
    size = THRESHOLDS[trial.dtype] * (factor or rng.choice([1.1, 1.1, 2, 8]))
    generator = torch.Generator().manual_seed(seed)
    fused = fused_backend(trial.layout)
    correct = llmlab.kernels.get(trial.op, fused if trial.op == "attention" else "eager")

    def faulty(*args, **options):
        if fused == "sdpa":
            options.pop("softcap", None)
        out = correct(*args, **options)
        if (out.shape[-2] == 1) != bool(trial.step) or trial.change:
            return out
        if trial.op == "top_k":
            _choose_wrongly(trial, args, out, token)
        elif trial.kind == "state":
            _spoil(trial, args[-1].flatten(2)[:, :, None], 0, size, generator)
        else:
            changed = _spoil(trial, out, token, size, generator)
            if trial.op == "expert_linear" and len(changed) == 1:
                trial.expert = int(args[1][0, token, changed[0]])
        return out

    def with_sinks(*args, sinks, **options):
        return faulty(*args, **options, **({} if sinks is None else {"sinks": sinks}))

    llmlab.kernels.register(trial.op, "faulty")(with_sinks if trial.op == "attention" else faulty)
    if trial.op == "softmax" or rng.random() < 0.5:
        model.use_kernels("eager", op="attention")
    if trial.op == "copy":
        model.place({trial.block: apart})
    model.use_kernels("faulty", op=trial.op, blocks=trial.block)
    options = {"max_new_tokens": 2 * trial.step, "stop_at_eos": False}
    first = trial.first = llmlab.compare(model, _prompt(seed), **options).first
    found = first and (first.block, first.op, first.backend, first.step, first.token)
    trial.located = found == (
        *(trial.block, trial.op, "faulty", trial.step),
        N_TOKENS if trial.step else token,
    ) and trial.expert in (None, first.expert)
    return trial


if __name__ == "__main__":
    runs = [healthy(seed) for seed in range(N_HEALTHY)]
    alarms = [run for run in runs if run.first]
    print(f"{len(runs)} healthy runs, {len(alarms)} false alarms", *alarms, sep="\n")
    print(f"The closest came to {max(run.change for run in runs):.0%} of its limit")
    flips = [run.flips for run in runs if run.flips]
    print(f"{len(flips)} of them had flips, {sum(flips)} in all")
    runs = [planted(seed) for seed in range(N_FAULTS)]
    missed = [run for run in runs if not run.located]
    print(f"{len(runs)} faults, {len(missed)} missed", *missed, sep="\n")
    print(f"{len(ALL_LAYOUTS)} layouts, and by op: {dict(Counter(run.op for run in runs))}")
    smaller = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 64)
    runs += [planted(seed, smaller[seed % 5]) for seed in range(N_FAULTS)]
    for dtype in DTYPES:
        ours = [run for run in runs if run.dtype == dtype and run.change]
        found, lost = ([r.change for r in ours if r.located == wanted] for wanted in (True, False))
        print(f"{dtype}: smallest located {min(found):.2g}, largest missed {max(lost):.2g}")
        print("   ", max((r for r in ours if not r.located), key=lambda r: r.change))
