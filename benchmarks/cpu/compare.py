"""What `compare` costs beside a trace of the same run: `python benchmarks/cpu/compare.py`."""

from functools import partial

import torch
from placement import MODEL
from timing import medians, peak_growth

import llmlab

PROMPT = "This is a description of what a banana is:"


def measure(model: llmlab.Model, new_tokens: int, rounds: int) -> None:
    options = {"max_new_tokens": new_tokens, "stop_at_eos": False}
    runs = {
        call.__name__: partial(call, model, PROMPT, **options)
        for call in (llmlab.trace, llmlab.compare)
    }
    seconds, peak = medians(runs, rounds), peak_growth(runs["compare"]) / 2**20
    print(
        f"{model.name}, {new_tokens:,} new tokens: {seconds['compare']:.2f} s, "
        f"{seconds['compare'] / seconds['trace']:.1f} times a trace, {peak:.0f} MiB"
    )


def main() -> None:
    print(f"{torch.get_num_threads()} threads")
    measure(llmlab.load(MODEL, placement="cpu"), 32, rounds=3)
    for new_tokens in (500, 1000, 2000):  # the memory must grow no faster than these
        measure(llmlab.tiny("llama", placement="cpu"), new_tokens, rounds=1)


if __name__ == "__main__":
    main()
