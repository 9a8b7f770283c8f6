"""Seeded faults whose cause is not simply a kernel's wrong output, alone and two at a time.

`python -m tests.inspect.campaign_causes COUNT FIRST_SEED` prints how many get the right verdict.
"""

import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

import llmlab
from llmlab.models.model import engine_of
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.inspect.faults import reusing, scribbling, spoiling
from tests.support import ALL_LAYOUTS, DTYPES, load, plant, random_ids

N_TOKENS = 9


class Planted(NamedTuple):
    block: int
    cause: str
    site: str | None = None  # its local name, if the fault has one place
    step: int = 0  # at which an output is first wrong


def _use(model, op, kernel, block):
    llmlab.kernels.register(op, name := f"faulty {block}")(kernel)
    model.use_kernels(name, op=op, blocks=block)


def _clamps(model):
    """Then each projection is read, into a new tensor, before the next is made."""
    return any(site.op == "clamp" for site in engine_of(model).program.sites.values())


def reused_buffer(model, block, rng, stack):
    _use(model, "linear", reusing("linear"), block)
    return None if _clamps(model) else Planted(block, "kernel")


def written_weight(model, block, rng, stack):
    _use(model, "linear", scribbling(when := rng.choice(["before", "after"])), block)
    return Planted(block, "kernel", "attn.q", step=int(when == "after"))


def hook_between_ops(model, block, rng, stack):
    kept, later = rng.choice(
        [("resid_pre", "attn_out"), ("resid_pre", "attn.k"), ("attn.q", "attn.v")]
    )
    factor = rng.choice([1.01, 0.5, -1.0])
    sites = (f"blocks.{block}.{each}" for each in (kept, later))
    stack.enter_context(spoiling(model, *sites, lambda x: x.mul_(factor)))
    return None if kept == "attn.q" and _clamps(model) else Planted(block, "hook", later)


def hook_at_its_site(model, block, rng, stack):
    site = rng.choice(["attn.v", "attn.z", "mlp.post", "mlp_out", "resid_post"])
    stack.enter_context(model.hook(f"blocks.{block}.{site}", lambda x, _: x * 1.3))
    return Planted(block, "hook", site)


def wrong_kernel(model, block, rng, stack):
    right = llmlab.kernels.get(op := rng.choice(["add", "activation"]))

    def kernel(a, b, **options):
        return right(a, b, **options) * 1.3

    _use(model, op, kernel, block)
    return Planted(block, "kernel")


def underflow(model, block, rng, stack):
    """The values' weights are too small for float16. The ops on either side make up for that."""
    engine = engine_of(model)
    params, sites = engine.store.params[block], engine.program.sites

    def scale(role, factor=None, largest=None):
        if param := params.get(role):
            part = param.view(weight := model.weights[param.name])
            part.mul_(largest / part.abs().max() if factor is None else factor)
            model.weights[param.name] = weight

    model.cast("float16", block)
    linears = [site for site in sites.values() if (site.unit, site.op) == (block, "linear")]
    before = sites[linears[0].reads[0]]
    if before.unit == block and before.op in ("rms_norm", "layer_norm"):
        scale(f"{before.local}.weight", 50)
        scale(f"{before.local}.bias", 50)
        for site in (site for site in linears if before.name in site.reads):
            scale(f"{site.local}.weight", 1 / 50)
    scale("attn.v.weight", largest=1.6e-7)
    scale("attn.v.bias", 0)
    scale("attn_out.weight", largest=6e4)
    return Planted(block, "underflow", "attn.v")


KINDS = [reused_buffer, written_weight, hook_between_ops, hook_at_its_site, wrong_kernel, underflow]


def _model(seed, folder, **changes):
    turn, dtype = divmod(seed, len(DTYPES))
    folder.mkdir()
    write_checkpoint(folder, CONFIGS[ALL_LAYOUTS[turn % len(ALL_LAYOUTS)]] | changes, seed)
    return load(folder, dtype=DTYPES[dtype], kernels=random.Random(seed).choice(["auto", "eager"]))


def _is(found, planted):
    local = found and found.site.removeprefix(f"blocks.{planted.block}.")
    return bool(found) and (found.block, found.cause, planted.site and local, found.step) == planted


def compared(seed, folder):
    """One fault or two, in different blocks. The first must be the verdict, and both must show.

    An underflow counts only where its harm is proven, so behind another fault it need not show.
    """
    model, rng = _model(seed, folder / "model"), random.Random(seed)
    blocks = sorted(rng.sample(range(4), rng.choice([1, 2])))
    kinds = [rng.choice(KINDS) for _ in blocks]
    with ExitStack() as stack:
        planted = [
            kind(model, block, rng, stack) for kind, block in zip(kinds, blocks, strict=True)
        ]
        ids = random_ids(rng.choice([1, 2]), N_TOKENS, seed=seed)
        result = llmlab.compare(model, ids, max_new_tokens=3, stop_at_eos=False)
    planted = [each for each in planted if each]  # the others do no harm, and must pass
    shown = set(result.table[result.table.wrong].block.dropna())
    needed = planted[:1] + [each for each in planted[1:] if each.cause != "underflow"]
    right = {each.block for each in needed} <= shown <= {each.block for each in planted} and (
        _is(result.first, min(planted, key=lambda each: each.step)) if planted else not result.first
    )
    return " and ".join(kind.__name__ for kind in kinds), right, result.first


def configured(seed, folder):
    """The reference's config differs in one number, whose key the verdict must name."""
    model, rng = _model(seed, folder / "model"), random.Random(seed)
    spec = engine_of(model).spec
    eps = {"llama": "rms_norm_eps", "gpt_neox": "layer_norm_eps"}
    is_rms = spec.norm.op == "rms_norm"
    options = {eps["llama"] if is_rms else eps.get(spec.family, "layer_norm_epsilon"): 0.5}
    if spec.rotaries and spec.family != "gptj":
        options["rope_theta"] = 30.0
    if spec.logit_softcap:
        options["final_logit_softcapping"] = 1.0
    key = rng.choice(sorted(options))
    other = _model(seed, folder / "other", **{key: options[key]})
    first = llmlab.compare(model, random_ids(1, N_TOKENS, seed=seed), reference=other.path).first
    return "config", bool(first) and first.cause == "config" and key in str(first), first


def traced(seed, folder):
    """Two non-finite values in different rows, after a harmless one. Both are found, in order."""
    model, rng = _model(seed, folder / "model"), random.Random(seed)
    model.use_kernels("eager", op="attention", blocks=0)
    sites = [s for s in model.sites if s.startswith("blocks.") and not s.startswith("blocks.0")]
    sites = [s for s in sites if not s.endswith(("qk", "scores", "pattern"))]
    chosen = sorted(rng.sample(sites, 2), key=sites.index)
    tokens = [rng.randrange(N_TOKENS) for _ in chosen]
    with ExitStack() as stack:
        stack.enter_context(model.hook("blocks.0.attn.scores", plant((0, 0, 3, 1), -torch.inf)))
        for row, (site, token) in enumerate(zip(chosen, tokens, strict=True)):
            stack.enter_context(model.hook(site, plant((row, ..., token, 1), torch.nan)))
        run = llmlab.trace(model, random_ids(2, N_TOKENS, seed=seed))
    found = [(o.site, o.row, o.token, o.cause, o.absorbed) for o in run.onsets]
    expected = [(site, row, tokens[row], "hook", False) for row, site in enumerate(chosen)]
    return "two onsets", found == [("blocks.0.attn.scores", 0, 3, "hook", True), *expected], found


def run(seeds):
    """For each seed and kind of trial: its name, whether it was judged rightly, and how."""
    for seed in seeds:
        for trial in (compared, configured, traced):
            with tempfile.TemporaryDirectory() as folder:
                yield (seed, *trial(seed, Path(folder)))


if __name__ == "__main__":
    count, first = map(int, sys.argv[1:3])
    results = list(run(range(first, first + count)))
    tally = Counter(
        ("two faults" if " and " in name else name, right) for _, name, right, _ in results
    )
    for name in sorted({name for name, _ in tally}):
        print(f"{name}: {tally[name, True]} of {tally[name, True] + tally[name, False]}")
    print(*(each for each in results if not each[2]), sep="\n")
