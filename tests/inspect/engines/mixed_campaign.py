"""Healthy and faulty runs of the mixtures and hybrids in transformers, with few sites or many.

python -m tests.inspect.engines.mixed_campaign TRIALS SEED
"""

import random
import sys
from collections import Counter

import pytest

import llmlab
from tests.inspect.engines.live_models import ours, theirs
from tests.inspect.engines.mixed_faults import FAULTS
from tests.support import ALL_LAYOUTS, DENSE_LAYOUTS, DTYPES, random_ids

RECORDED = {
    "every site": None,
    "sublayers": (".attn_out", ".mlp_out", ".resid_post", "logits"),
    "blocks": (".resid_post", "logits"),
    "logits": ("logits",),
}


def only(dump, endings):
    """As a user's arrays, with the sites whose names end so. `None` keeps the dump as it is."""
    if endings is None:
        return dump
    kept = ("token_ids", "attention_mask", *endings)
    arrays = {k: x for k, x in dump.items() if k.endswith(kept) and not k.endswith("moe.logits")}
    return arrays | {"prompt_length": dump.prompt_length}


def planted(name, ids, dtype="float32"):
    layout, plant, *_ = FAULTS[name]
    with pytest.MonkeyPatch.context() as patch:
        plant(module := theirs(layout, "eager", dtype=dtype), patch)
        return llmlab.capture(module, ids, max_new_tokens=4)


def outcome(name, result):
    *_, site, kind = FAULTS[name]
    if (fault := result.first) is None:
        return "passed" if result.passed else "no fault, and not passed"
    if site not in (fault.site, *fault.between):
        return "misplaced"
    if fault.explanation is None:
        return "located, unexplained" if kind else "located, rightly unexplained"
    return "located and explained" if fault.explanation.kind == kind else "wrongly explained"


def main(trials, seed):
    counts = Counter()
    for trial in range(seed, seed + trials):
        rng = random.Random(trial)
        dtype, ids = (
            rng.choice(DTYPES),
            random_ids(rng.randint(1, 2), rng.randint(8, 40), seed=trial),
        )
        layout = rng.choice(ALL_LAYOUTS[len(DENSE_LAYOUTS) :])
        healthy = llmlab.capture(theirs(layout, "eager", dtype=dtype), ids, max_new_tokens=4)
        for what, endings in RECORDED.items():
            result = llmlab.verify(only(healthy, endings), ours(layout), dtype=dtype)
            found = "false alarm" if result.first or result.onset else f"passed: {result.passed}"
            counts["healthy", what, found] += 1
            if found == "false alarm":
                print(trial, layout, what, result, flush=True)
        name, what = rng.choice(list(FAULTS)), rng.choice(list(RECORDED)[:3])
        dump = only(planted(name, ids, dtype), RECORDED[what])
        result = llmlab.verify(dump, ours(FAULTS[name][0]), dtype=dtype)
        counts["faulty", "", found := outcome(name, result)] += 1
        if found not in ("located and explained", "located, rightly unexplained"):
            print(trial, name, what, found, result, flush=True)
    for key, count in sorted(counts.items()):
        print(*key, count, sep="\t")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
