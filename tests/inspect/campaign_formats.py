"""Healthy runs and planted faults in quantised models.

`python -m tests.inspect.campaign_formats [count [first seed]]` prints the figures.
"""

import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import llmlab
from llmlab.kernels.formats import PACKABLE
from llmlab.models.model import engine_of
from tests.inspect.campaign import THRESHOLDS
from tests.inspect.quantised_models import ROUNDED, as_gguf, as_safetensors, live, original
from tests.support import DTYPES, editing_tensors, load, random_ids

LAYOUTS = [
    "llama",
    "qwen3_moe",
    "gemma2",
    "phi3",
    "gpt2",
    "gpt_oss",
    "gpt_neox",
    "lfm2",
    "falcon_rw",
]
CACHES = [None, None, "float16", "fp8", "q8_0", "q4_0"]
FILES = ["Q8_0", "Q5_1", "Q4_0", "MXFP4", *(name for name in ROUNDED if name != "nf4")]
DAMAGE = {
    "rows reversed": lambda w: w.copy_(w.flip(0)),
    "a row lost": lambda w: w[len(w) // 2].zero_(),
    "halves swapped": lambda w: w.copy_(w.roll(16, 1)),
    "a fifth larger": lambda w: w.mul_(1.2),
}


def setting(seed, folder):
    """Live formats: a healthy run, and then a kernel that is wrong by twice the threshold."""
    rng, format, dtype = (
        random.Random(seed),
        [*PACKABLE][seed % len(PACKABLE)],
        DTYPES[seed // 9 % 3],
    )
    options = {"dtype": dtype, "placement": rng.choice(["cpu", "disk"])}
    model = live(folder, format, layout := LAYOUTS[seed % len(LAYOUTS)], **options)
    model.cast_cache(cache := rng.choice(CACHES))
    model.use_kernels(backend := rng.choice(["auto", "eager", "int8"]))
    ids, what = random_ids(1, 7, seed=seed), f"{layout} {format} {dtype} {cache} {backend}"
    result = llmlab.compare(model, ids, max_new_tokens=2, stop_at_eos=False)
    yield "healthy", what, result.first is None and result.onset is None

    block, token = rng.randrange(2), rng.randrange(7)
    ops = {"linear", "expert_linear", "rms_norm", "layer_norm", "add"}
    op = rng.choice(sorted(ops & engine_of(model).program.units[block].bindings.keys()))

    @llmlab.kernels.register(op, "bad")
    def kernel(*args, **options):
        out = llmlab.kernels.get(op)(*args, **options).clone()
        out[..., token, :] *= 1 + 2 * THRESHOLDS[dtype]
        return out

    model.use_kernels("bad", op=op, blocks=block)
    fault = llmlab.compare(model, ids).first
    found = fault and (fault.block, fault.op, fault.token, fault.cause)
    yield "kernel", f"{what} {op}", found == (block, op, token, "kernel")


def checkpoint(seed, folder):
    """A file against its original: sound, and then made from one tensor that is damaged."""
    rng, format, ids = random.Random(seed), FILES[seed % len(FILES)], random_ids(1, 3, seed=seed)
    write = as_safetensors if format in ROUNDED else as_gguf
    right, wrong = original(folder / "right"), original(folder / "wrong")

    def compared(source):
        return llmlab.compare(load(write(source, format), dtype="float32"), ids, reference=right)

    result = compared(right)
    yield "sound file", format, result.first is None and "Smaller damage" in str(result)

    sites = {"self_attn.k": "attn.k", "self_attn.o": "attn_out", "mlp.down": "mlp_out"}
    block, module, damage = rng.randrange(2), rng.choice([*sites]), rng.choice([*DAMAGE])
    with editing_tensors(wrong) as tensors:
        DAMAGE[damage](tensors[f"model.layers.{block}.{module}_proj.weight"])
    fault, due = compared(wrong).first, (f"blocks.{block}.{sites[module]}", "weights")
    yield (
        "damaged file",
        f"{format} {module} {damage}",
        (fault and (fault.site, fault.cause)) == due,
    )


def run(seeds):
    """The kind of each case, what it was, and whether the verdict was right."""
    for seed in seeds:
        for cases in (setting, checkpoint):
            with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*also asks for quantised activations")
                yield from list(cases(seed, Path(folder)))


if __name__ == "__main__":
    count, first = [*map(int, sys.argv[1:]), *(72, 0)[len(sys.argv) - 1 :]]
    right, total = Counter(), Counter()
    for kind, what, is_right in run(range(first, first + count)):
        right[kind] += is_right
        total[kind] += 1
        if not is_right:
            print("wrong verdict:", kind, what)
    for kind, n in total.items():
        print(f"{kind}: {right[kind]} of {n}")
