"""Seeded runs of the NumPy port, healthy or with one bug, and the marks that `verify` gets.

`python -m tests.inspect.verifying.campaign [BUGS] [FIRST_SEED]` prints a campaign's score.
"""

import math
import random
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np
import torch

import llmlab
from llmlab.models.tiny import write_checkpoint
from tests.inspect.verifying.campaign_bugs import FAMILIES, KINDS, ROPE, UNEXPLAINED, possible_bugs
from tests.inspect.verifying.port import SCORE_SITES, Bug, Port

DTYPES = ("float32", "float16", "bfloat16")
SUBSETS = ("all", "sublayers", "blocks", "random", "logits")
# A bug counts if, at the first dumped site that it changes, its effect is both so many times the
# healthy port's own distance from float64 there, and so large a share. llmlab has no say in this.
TIMES_ROUNDING, LEAST_EFFECT = 10, 1e-4
VALUE_TOLERANCE = 0.05  # of a fitted number; a window or an offset must be exact


def write_checkpoints(root):
    """A folder for each family."""
    for seed, (family, config) in enumerate(FAMILIES.items()):
        (root / family).mkdir()
        write_checkpoint(root / family, config, seed)
    return root


def chosen(sites, subset, rng):
    if subset == "random":
        share = rng.choice([0.1, 0.3, 0.6])
        return [name for name in sites if rng.random() < share] or ["logits"]
    ends = {
        "all": "",
        "sublayers": ("attn_out", "mlp_out", "logits"),
        "blocks": ("resid_post", "logits"),
        "logits": "logits",
    }
    return [name for name in sites if name.endswith(ends[subset])]


def dumped(sites, ids, dtype, prompt_length=None, *, widened=False, layout=0):
    """The arrays as a porter would hand them over. `layout` is one of the three for heads."""
    dump = {"token_ids": ids} | ({"prompt_length": prompt_length} if prompt_length else {})
    for name, x in sites.items():
        if x.ndim == 3 and not name.endswith(SCORE_SITES) and layout:
            x = x.swapaxes(0, 1) if layout == 1 else x.swapaxes(0, 1).reshape(len(ids), -1)
        dump[name] = x if widened else torch.tensor(x).to(getattr(torch, dtype))
    return dump


def distance(x, right):
    """The largest, over the tokens, of a difference as a share of the token's values."""
    masked, should_be = x < -6e4, right < -6e4
    if (masked != should_be).any():
        return math.inf
    x, right = (np.where(masked, 0, y).astype(np.float64).swapaxes(0, -2) for y in (x, right))
    errors, sizes = (np.linalg.norm(y.reshape(len(y), -1), axis=1) for y in (x - right, right))
    return float((errors / np.maximum(sizes, 1e-30)).max())


@dataclass
class Case:
    words: str
    folder: Path
    dump: dict
    dtype: str | None  # to tell verify, where the arrays do not show it
    bug: Bug | None
    planted: set[str]  # the sites that the bug acts on first

    def verify(self):
        return llmlab.verify(self.dump, self.folder, dtype=self.dtype)


def draw(root, seed, kind=None, subsets=SUBSETS):
    """A run with a bug of this kind, or a healthy one, and how many draws were too faint."""
    faint = 0
    for attempt in count():
        rng = random.Random(f"{seed} {kind} {attempt}")
        family, dtype, subset = map(rng.choice, (list(FAMILIES), DTYPES, subsets))
        style = {"coarse": rng.random() < 0.5, "fused": rng.random() < 0.3}
        port = Port(root / family, dtype, **style)
        bugs = sorted((bug for bug in possible_bugs(port) if bug.kind == kind), key=repr)
        if kind and not bugs:
            continue
        bug = (
            replace(rng.choice(bugs), block=rng.choice([None] * 4 + [0, 1, 2, 3])) if kind else None
        )
        ids = [rng.randrange(256) for _ in range(rng.randint(13, 30))]
        decodes = kind == "stale_cache" or (bug and bug.how == "in decoding") or rng.random() < 0.3
        prompt_length = len(ids) - rng.randint(2, 5) if decodes else None
        sites = healthy = port.run(ids, prompt_length)
        names, planted = chosen(sites, subset, rng), set()
        if bug:
            sites = port.run(ids, prompt_length, [bug])
            changed = [name for name in sites if not np.array_equal(sites[name], healthy[name])]
            if not changed:  # such as a bug of the head, in block 2 alone
                continue
            exact = Port(root / family, "float64", **style).run(ids, prompt_length)
            first = next((name for name in changed if name in names), None)
            if first is None or distance(sites[first], healthy[first]) < max(
                TIMES_ROUNDING * distance(healthy[first], exact[first]), LEAST_EFFECT
            ):
                faint += 1
                continue
            planted = _planted(bug, changed[0])
        widened, layout = rng.random() < 0.3, rng.randrange(3)
        sites = {name: sites[name] for name in names}
        dump = dumped(sites, ids, dtype, prompt_length, widened=widened, layout=layout)
        words = f"draw(root, {seed}, {kind!r}): {family} {dtype} {subset} {style} {bug}"
        return Case(words, root / family, dump, dtype if widened else None, bug, planted), faint
    raise AssertionError


def _planted(bug, first_changed):
    """A bug in both q and k, or in both gate and up, is planted at two sites side by side."""
    prefix = ".".join(first_changed.split(".")[:2]) + "." if "." in first_changed else ""
    if bug.kind in ("eps", "norm_offset"):  # it may be in every norm, one after the other
        return {first_changed}
    twin = ("mlp.pre_linear",) if bug.sites == ("mlp.pre",) and "gate" in bug.kind else ()
    return {prefix + site for site in (*bug.sites, *twin)}


def mark(case, result):
    """What the verdict amounts to. Only those in `GOOD` and "unexplained" are no failure."""
    fault, bug = result.first, case.bug
    if bug is None:
        return "clear" if result.passed and fault is None and not result.onset else "false alarm"
    if fault is None or result.passed:
        return "missed"
    if not case.planted & {fault.site, *fault.between}:
        return "misplaced"
    if fault.explanation is None:
        return "rightly unexplained" if bug.kind in UNEXPLAINED else "unexplained"
    readings = [bug]
    if bug.kind == "position_offset" and bug.sites in (ROPE[:1], ROPE[1:]):
        # Only the distance reaches the scores, so keys 3 ahead are queries 3 behind.
        readings += [] if case.planted & set(case.dump) else [replace(bug, value=-bug.value)]
    right = any(explains(fault.explanation, reading) for reading in readings)
    return "explained" if right else "wrongly explained"


GOOD = ("clear", "explained", "rightly unexplained")


def explains(explanation, bug):
    if explanation.kind != bug.kind or bug.value is None:
        return explanation.kind == bug.kind
    tolerance = 0 if bug.kind in ("window", "position_offset", "norm_offset") else VALUE_TOLERANCE
    value = explanation.value
    return value is not None and math.isclose(value, bug.value, rel_tol=tolerance)


def kind_of(seed):
    """The kinds take turns, and one bug in seven has no known explanation."""
    return UNEXPLAINED[seed // 7 % len(UNEXPLAINED)] if seed % 7 == 6 else KINDS[seed % len(KINDS)]


@dataclass
class Score:
    marks: Counter
    redrawn: int
    imperfect: list[str]  # a line for each case whose mark is not in `GOOD`


def campaign(root, seeds, log=lambda line: None):
    """For each seed, a run with a bug and a healthy one."""
    score = Score(Counter(), 0, [])
    for seed in seeds:
        for kind in (kind_of(seed), None):
            case, faint = draw(root, seed, kind)
            result = case.verify()
            found = mark(case, result)
            score.marks[found] += 1
            score.redrawn += faint
            if found not in GOOD:
                score.imperfect.append(f"{found}: {case.words}\n    {result.first or result}")
                log(score.imperfect[-1])
    return score


if __name__ == "__main__":
    bugs, start = (int(word) for word in [*sys.argv[1:], *("280", "0")[len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as folder:
        total = campaign(write_checkpoints(Path(folder)), range(start, start + bugs), print)
    print(dict(total.marks), f"{total.redrawn} redrawn as too faint", sep="\n")
