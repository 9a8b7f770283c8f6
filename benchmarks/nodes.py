"""What two Ray nodes cost, beside one process: `make bench-nodes`.

The nodes are on this machine, in a network namespace, and every stage has one thread.
"""

import statistics
import time
from functools import partial

import psutil
import torch

import llmlab
from benchmarks.cpu.timing import medians, peak_growth
from llmlab.nodes.cluster import Tenancy
from llmlab.sizes import format_size
from tests.remote.cluster import Cluster

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW_TOKENS = "This is a description of what a banana is:", 64
A, B = "ray:a/cpu", "ray:b/cpu"
SPLITS = {
    "one process": "cpu",
    "half of the blocks on a node": {"15-": B},
    "blocks on two nodes": {"0-14": A, "15-": B},
    "all units on two nodes": {"embed,0-14": A, "15-,head": B},
}
LENGTH = {"max_new_tokens": NEW_TOKENS, "stop_at_eos": False}


def seconds_a_token(model: llmlab.Model) -> float:
    """Of decoding alone: the prompt's pass is left out."""
    stream = model.stream(PROMPT, max_new_tokens=NEW_TOKENS, stop_at_eos=False)
    next(stream)
    start = time.perf_counter()
    count = len(list(stream))
    return (time.perf_counter() - start) / count


def decoding(dtype: str) -> None:
    models = {name: llmlab.load(MODEL, dtype=dtype, placement=to) for name, to in SPLITS.items()}
    rounds = [{name: seconds_a_token(model) for name, model in models.items()} for _ in range(12)]
    seconds = {name: statistics.median(each[name] for each in rounds[1:]) for name in models}
    base = seconds["one process"]
    cells = [f"{1e3 * each:.1f} ms ({each / base:.2f})" for each in seconds.values()]
    print(f"| {dtype} | {' | '.join(cells)} |")


def hop() -> None:
    """From models that differ only in how often they change node: 14 times, or never."""
    model = llmlab.load(MODEL, placement={"0-": A})
    many = llmlab.load(MODEL, placement={block: (A, B)[block // 2 % 2] for block in range(30)})
    rounds = [(seconds_a_token(many) - seconds_a_token(model)) / 14 for _ in range(6)]
    print(f"One more hop between nodes: {1e3 * statistics.median(rounds[1:]):.2f} ms")


def traffic(kernels: str) -> None:
    """All that loopback carries, Ray's own messages included."""
    model = llmlab.load(MODEL, placement=SPLITS["blocks on two nodes"], kernels=kernels)

    def sent(call: partial[object]) -> float:
        call()
        before = psutil.net_io_counters().bytes_sent
        call()
        return float(psutil.net_io_counters().bytes_sent - before) / NEW_TOKENS

    generate = partial(model.generate, PROMPT, **LENGTH)
    trace = partial(llmlab.trace, model, PROMPT, **LENGTH)
    activations = 3 * 576 * 2  # three hops, in bfloat16
    beyond = [(sent(call) - activations) / 1e3 for call in (generate, trace)]
    seconds = medians({"generate": generate, "trace": trace}, 3)
    ratio = seconds["trace"] / seconds["generate"]
    print(f"| {kernels} | {beyond[0]:.0f} kB | {beyond[1]:.0f} kB | {ratio:.2f} |")


def memory() -> None:
    def run(placement: object, dtype: str) -> None:
        llmlab.load(MODEL, dtype=dtype, placement=placement).generate(PROMPT, max_new_tokens=4)

    for name in ("all units on two nodes", "one process"):
        run(SPLITS[name], "bfloat16")
        growth = (peak_growth(partial(run, SPLITS[name], each)) for each in ("bfloat16", "float32"))
        print(f"| {name} | {' | '.join(map(format_size, growth))} |")


def main() -> None:
    torch.set_num_threads(1)
    with Cluster("a", "b"):
        (actors := Tenancy()).include("ab")
        print("| The notebook's peak memory grows by | bfloat16 | float32 |\n|---|---|---|")
        memory()
        print(f"\n| A token | {' | '.join(SPLITS)} |\n|{'---|' * (1 + len(SPLITS))}")
        for dtype in ("float32", "bfloat16"):
            decoding(dtype)
        print("\n| Kernels | generate | trace | trace's time / generate's |\n|---|---|---|---|")
        for kernels in ("auto", "eager"):
            traffic(kernels)
        print()
        hop()
        actors.end()


if __name__ == "__main__":
    main()
