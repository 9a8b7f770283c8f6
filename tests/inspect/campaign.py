"""Planted faults beside healthy runs. `python -m tests.inspect.campaign` prints the figures."""

import math
import random
from dataclasses import dataclass
from functools import cache

import torch

import llmlab
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.kernels import eager, masks
from llmlab.models.model import engine_of
from llmlab.models.program.program import ops_of_unit
from tests.support import ALL_LAYOUTS, CAPPED_LAYOUTS, DTYPES, fused_backend, random_ids, tiny

THRESHOLDS = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1}
KINDS = ["scale", "noise", "offset", "one channel", "one head", "leak"]
N_FAULTS, N_TOKENS = 264, 11


def register_rewrites():
    """Correct kernels that compute and round differently from eager, as the backend "other"."""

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
    def attention(q, k, v, scale, padding, window, slopes, softcap, upcast):
        """Scales q first, counts ALiBi from the start, and divides by the sum last."""
        distance = masks.distances(q.shape[2], k.shape[2], q.device)
        scores = eager.grouped_product((q * scale).float(), k.float().mT)
        if softcap is not None:
            scores = softcap * (2 * torch.sigmoid(2 / softcap * scores) - 1)
        if slopes is not None:
            scores = scores + slopes[:, None, None] * torch.arange(k.shape[2], device=q.device)
        scores = scores.masked_fill(~masks.visible(distance, padding, window), -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        mixed = eager.grouped_product(weights.to(v.dtype).float(), v.float())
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
    """A run under correct kernels, by default one of four sets. A third of the runs are padded."""
    trial, model, rng = _start(seed, device)
    register_rewrites()
    trial.kind = kind or rng.choice(["eager", "sdpa", "other", "other under eager attention"])
    if trial.kind == "sdpa" and trial.layout in CAPPED_LAYOUTS:
        trial.kind = fused_backend(trial.layout) if device == "cpu" else "auto"
    model.use_kernels(trial.kind.split()[0])
    if "under" in trial.kind:
        model.use_kernels("eager", op="attention")
    prompt = _prompt(seed) if rng.random() < 2 / 3 else [f"row {seed}", "x" * rng.randint(1, 40)]
    result = llmlab.compare(model, prompt, max_new_tokens=2)
    trial.first = result.first
    trial.change = max(
        float(e.errors.excess.max()) for s in comparison_record(result).steps for e in s.values()
    )
    return trial


def _direction(kind, row, generator):
    """`row` is one token's output, `[heads or 1, width]`."""
    noise = torch.randn(row.shape, generator=generator, dtype=torch.float64)
    if kind in ("one channel", "one head"):
        width = 1 if kind == "one channel" else 16
        start = width * int(torch.randint(row.numel() // width, (), generator=generator))
        cells = torch.arange(row.numel()).view(row.shape)
        return noise * ((start <= cells) & (cells < start + width))
    return {"scale": row, "noise": noise, "offset": torch.ones_like(row)}.get(kind, row.roll(1, -1))


def planted(seed, factor=None):
    """One op of one block is wrong at one token, by `factor` times the dtype's threshold."""
    trial, model, rng = _start(seed)
    trial.block, trial.step = rng.randrange(4), rng.randrange(2)
    trial.op = rng.choice(sorted(ops_of_unit(engine_of(model).spec, trial.block)))
    trial.kind = rng.choice([k for k in KINDS if (k, trial.op) != ("one head", "softmax")])
    token = 0 if trial.step else rng.randrange(N_TOKENS)
    size = THRESHOLDS[trial.dtype] * (factor or rng.choice([1.1, 1.1, 2, 8]))
    generator = torch.Generator().manual_seed(seed)
    fused = fused_backend(trial.layout)
    correct = llmlab.kernels.get(trial.op, fused if trial.op == "attention" else "eager")

    def faulty(*args, **options):
        if fused == "sdpa":
            options.pop("softcap", None)
        out = correct(*args, **options)
        if (out.shape[-2] == 1) == bool(trial.step) and not trial.change:
            row = out[0, ..., token, :].double().reshape(-1, out.shape[-1])
            direction = _direction(trial.kind, row, generator)
            wrong = (row + direction * (size * row.norm() / direction.norm())).to(out.dtype)
            trial.change = float((wrong - row).norm() / row.norm())
            out[0, ..., token, :] = wrong.squeeze(0)
        return out

    llmlab.kernels.register(trial.op, "faulty")(faulty)
    if trial.op == "softmax" or rng.random() < 0.5:
        model.use_kernels("eager", op="attention")
    if trial.op == "copy":
        model.place({trial.block: "disk"})
    model.use_kernels("faulty", op=trial.op, blocks=trial.block)
    ids = _prompt(seed)
    while trial.step and model(ids)[0, -1].argmax() == 256:  # the run would end before the fault
        ids = (ids + 1) % 256
    first = trial.first = llmlab.compare(model, ids, max_new_tokens=2 * trial.step).first
    found = first and (first.block, first.op, first.backend, first.step, first.token)
    trial.located = found == (
        *(trial.block, trial.op, "faulty", trial.step),
        N_TOKENS if trial.step else token,
    )
    return trial


if __name__ == "__main__":
    runs = [healthy(seed) for seed in range(N_FAULTS)]
    alarms = [run for run in runs if run.first]
    print(f"{len(runs)} healthy runs, {len(alarms)} false alarms", *alarms, sep="\n")
    print(f"The closest came to {max(run.change for run in runs):.0%} of its limit")
    runs = [planted(seed) for seed in range(N_FAULTS)]
    missed = [run for run in runs if not run.located]
    print(f"{len(runs)} faults, {len(missed)} missed", *missed, sep="\n")
    for factor in (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 64):
        runs += [planted(seed, factor) for seed in range(N_FAULTS)]
    for dtype in DTYPES:
        ours = [run for run in runs if run.dtype == dtype and run.change]
        found, lost = ([r.change for r in ours if r.located == wanted] for wanted in (True, False))
        print(f"{dtype}: smallest located {min(found):.2g}, largest missed {max(lost):.2g}")
        print("   ", max((r for r in ours if not r.located), key=lambda r: r.change))
