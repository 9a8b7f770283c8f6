"""Seeded faults whose cause is not simply a kernel's wrong output, alone and two at a time.

`python -m tests.inspect.campaign_causes COUNT FIRST_SEED` prints how many get the right verdict.
"""

import random
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import torch

import llmlab
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.model import engine_of
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.inspect.faults import keeping_state, reusing, scribbling, spoiling
from tests.support import ALL_LAYOUTS, DTYPES, load, plant, random_ids

N_TOKENS = 9
RECURRENT_OPS = ("conv", "delta_rule", "ssm_scan")
CONFIG_CHANGES = [
    *((key, 0.5) for key in ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps")),
    ("rope_theta", 30.0),
    ("num_experts_per_tok", 2),
    ("norm_topk_prob", True),
    ("norm_topk_prob", False),
    ("routed_scaling_factor", 1.7),
    ("topk_group", 1),
]


class Planted(NamedTuple):
    block: int
    cause: str
    site: str | None = None  # its local name, if the fault has one place
    step: int = 0  # at which an output is first wrong


def _use(model, op, kernel, block):
    llmlab.kernels.register(op, name := f"faulty {block}")(kernel)
    model.use_kernels(name, op=op, blocks=block)


def _unit(model, block):
    return engine_of(model).program.units[block]


def _sites(model, block, *ops):
    return [site for site in _unit(model, block).sites.values() if site.op in ops]


def _plain(model, block):
    """The sites that a hook may scale."""
    sites = _unit(model, block).sites.values()
    return [s for s in sites if s.exposed and s.axes != "scores" and s.holds != "choice"]


def reused_buffer(model, block, rng, stack):
    """It does harm only if a result has yet to be read when another of its size is made."""
    _use(model, "linear", reusing("linear"), block)
    unit, linears = _unit(model, block), _sites(model, block, "linear")
    harms = any(
        a.name in unit.still_needed(b) and a.heads * a.width == b.heads * b.width
        for a, b in combinations(linears, 2)
    )
    return Planted(block, "kernel") if harms else None


def written_weight(model, block, rng, stack):
    _use(model, "linear", scribbling(when := rng.choice(["before", "after"])), block)
    first = _sites(model, block, "linear")[0]
    return Planted(block, "kernel", first.local, step=int(when == "after"))


def hook_between_ops(model, block, rng, stack):
    unit, pairs = _unit(model, block), combinations(_plain(model, block), 2)
    kept, later = rng.choice([(a, b) for a, b in pairs if a.name in unit.still_needed(b)])
    factor = rng.choice([1.01, 0.5, -1.0])
    stack.enter_context(spoiling(model, kept.name, later.name, lambda x: x.mul_(factor)))
    return Planted(block, "hook", later.local)


def hook_at_its_site(model, block, rng, stack):
    site = rng.choice(_plain(model, block))
    stack.enter_context(model.hook(site.name, lambda x, _: x * 1.3))
    return Planted(block, "hook", site.local)


def wrong_kernel(model, block, rng, stack):
    ops = {site.op for site in _sites(model, block, "add", "activation", "router", "expert_sum")}
    right = llmlab.kernels.get(op := rng.choice(sorted(ops)))

    def kernel(*args, **options):
        return right(*args, **options) * 1.3

    _use(model, op, kernel, block)
    return Planted(block, "kernel")


def other_experts(model, block, rng, stack):
    n_experts = engine_of(model).spec.blocks[block].experts.router.n_experts
    stack.enter_context(model.hook(f"blocks.{block}.moe.chosen", lambda x, _: (x + 1) % n_experts))
    return Planted(block, "hook", "moe.chosen")


def lost_state(model, block, rng, stack):
    """Between two passes, something writes to the state that the block's last recurrent op left."""
    *_, site, _ = _sites(model, block, *RECURRENT_OPS)
    kernel, left = keeping_state(site.op)
    _use(model, site.op, kernel, block)
    factor = rng.choice([0.0, 1.01, -1.0])

    def spoil(logits, _):
        left[-1].mul_(factor)

    stack.enter_context(model.hook("logits", spoil))
    return Planted(block, "cache", site.local, step=1)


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


def _kinds(model, block):
    """Those that can be planted there."""
    kinds = [reused_buffer, written_weight, hook_between_ops, hook_at_its_site, wrong_kernel]
    features = engine_of(model).spec.blocks[block]
    if features.attention and not features.attention.v_norm and not features.experts:
        kinds.append(underflow)
    if features.experts:
        kinds.append(other_experts)
    return kinds + [lost_state] * 2 * bool(_sites(model, block, *RECURRENT_OPS))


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
    kinds = [rng.choice(_kinds(model, block)) for block in blocks]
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


def _is_read(spec, key, value):
    """Whether the family takes that value, and makes another model of it."""
    try:
        return families.describe(Config({**spec.config, key: value}, ""))[0] != spec
    except llmlab.LlmlabError:
        return False


def configured(seed, folder):
    """The reference's config differs in one number, whose key the verdict must name."""
    model, rng = _model(seed, folder / "model"), random.Random(seed)
    spec = engine_of(model).spec
    changes = [(key, value) for key, value in CONFIG_CHANGES if _is_read(spec, key, value)]
    if spec.logit_softcap:  # a model without a cap would have other sites
        changes.append(("final_logit_softcapping", 1.0))
    key, value = rng.choice(changes)
    other = _model(seed, folder / "other", **{key: value})
    first = llmlab.compare(model, random_ids(1, N_TOKENS, seed=seed), reference=other.path).first
    return "config", bool(first) and first.cause == "config" and key in str(first), first


def traced(seed, folder):
    """Two non-finite values in different rows, after a harmless one. Both are found, in order."""
    model, rng = _model(seed, folder / "model"), random.Random(seed)
    units = engine_of(model).program.units
    early = next(block for block in range(4) if units[block].attended)
    model.use_kernels("eager", op="attention", blocks=early)
    harmless = f"blocks.{early}.attn.scores"
    later = (site for block in range(early + 1, 4) for site in _plain(model, block))
    sites = [site.name for site in later if site.axes != "state"]
    chosen = sorted(rng.sample(sites, 2), key=sites.index)
    tokens = [rng.randrange(N_TOKENS) for _ in chosen]
    with ExitStack() as stack:
        stack.enter_context(model.hook(harmless, plant((0, 0, 3, 1), -torch.inf)))
        for row, (site, token) in enumerate(zip(chosen, tokens, strict=True)):
            stack.enter_context(model.hook(site, plant((row, ..., token, 0), torch.nan)))
        run = llmlab.trace(model, random_ids(2, N_TOKENS, seed=seed))
    found = [(o.site, o.row, o.token, o.cause, o.absorbed) for o in run.onsets]
    expected = [(site, row, tokens[row], "hook", False) for row, site in enumerate(chosen)]
    return "two onsets", found == [(harmless, 0, 3, "hook", True), *expected], found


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
