"""Packed weights and float16 beside llama.cpp, and what hooks and a trace's table cost."""

from functools import partial
from pathlib import Path

import peers
import torch
from mixtures import GRANITE
from speed import (
    NEW,
    PROMPT,
    SMOLLM,
    installed,
    load,
    long_prompt,
    per_token,
    row,
    run_parts,
    with_llmlab,
)
from timing import medians

import llmlab
from llmlab.models.model import engine_of

MODELS = {"SmolLM2": SMOLLM, "Granite": GRANITE}
KINDS = ("Q4_0", "Q4_K_M")


def folder_of(name: str) -> Path:
    return llmlab.load(name, placement="disk").path


def memory(rounds: int) -> None:
    """After a few tokens, so that a copy which the first pass makes would count."""
    for label, name in MODELS.items() if installed("llama_cpp") else ():
        for kind in KINDS:
            path = peers.gguf(folder_of(name), kind)
            model = llmlab.load(path, placement="cpu")
            model.generate(PROMPT, max_new_tokens=2, stop_at_eos=False)
            held, size = engine_of(model).held().total(), path.stat().st_size
            row(f"resident weights, {label}, {kind}", held, "the file", size, 1.1, "MiB")


def smollm(rounds: int) -> None:
    packed("SmolLM2", rounds)


def granite(rounds: int) -> None:
    packed("Granite", rounds)


def packed(label: str, rounds: int) -> None:
    folder = folder_of(MODELS[label])
    for kind in KINDS if installed("llama_cpp") else ():
        floats, integers = (llmlab.load(peers.gguf(folder, kind), placement="cpu") for _ in "ab")
        integers.use_kernels("int8")
        ids = torch.tensor([floats.tokenizer.encode(PROMPT)])
        tools = {
            "numba": with_llmlab(floats, ids),
            "int8": with_llmlab(integers, ids),
            "llama.cpp": peers.with_llama_cpp(folder, ids, kind),
        }
        each = per_token(tools, rounds)
        for backend, most in (("numba", 1.35), ("int8", 1.05)):
            what = f"decode, {label}, {kind}, {backend}"
            row(what, each[backend], "llama.cpp", each["llama.cpp"], most)


def float16(rounds: int) -> None:
    if installed("llama_cpp"):
        model, ids = load(SMOLLM, "float16")
        tools = {"ours": with_llmlab(model, ids), "theirs": peers.with_llama_cpp(model.path, ids)}
        each = per_token(tools, rounds)
        row("decode, SmolLM2, float16", each["ours"], "llama.cpp", each["theirs"], 1)


def prompt(rounds: int) -> None:
    """The time to the first new token, so both compute the last token's logits only."""
    if installed("llama_cpp"):
        model, ids = load(SMOLLM, "float16")[0], long_prompt(128)
        tools = {"ours": with_llmlab(model, ids), "theirs": peers.with_llama_cpp(model.path, ids)}
        seconds = medians({name: partial(tool, 1) for name, tool in tools.items()}, rounds)
        what = "128-token prompt, SmolLM2, float16"
        row(what, seconds["ours"], "llama.cpp", seconds["theirs"], 1.1)


def hooks(rounds: int) -> None:
    model, ids = load(SMOLLM, "float16")
    generate = with_llmlab(model, ids)

    def hooked(n: int) -> object:
        with model.hook("*.resid_post", lambda x, site: None):
            return generate(n)

    each = per_token({"hooked": hooked, "none": generate}, rounds)
    row("decode with a hook on every block", each["hooked"], "no hook", each["none"], 1.3)


def stats(rounds: int) -> None:
    model, ids = load(SMOLLM, "float16")
    options = {"max_new_tokens": NEW, "stop_at_eos": False}
    runs = {
        "table": lambda: llmlab.trace(model, ids, **options).stats,
        "untraced": partial(model.generate, ids, **options),
    }
    seconds = medians(runs, rounds)
    row("trace(...).stats for 32 tokens", seconds["table"], "untraced", seconds["untraced"], 1.25)


PARTS = {part.__name__: part for part in (memory, smollm, granite, float16, prompt, hooks, stats)}

if __name__ == "__main__":
    run_parts(PARTS, __doc__)
