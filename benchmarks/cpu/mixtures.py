"""A mixture of experts and a hybrid on the CPU, beside their peers in the same run."""

import tempfile
from functools import partial
from pathlib import Path

import peers
from speed import NEW, installed, load, long_prompt, per_token, row, run_parts, with_llmlab
from timing import medians

import llmlab
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def decode(rounds: int) -> None:
    model, ids = load(GRANITE, "float16")
    tools = {
        "llmlab": with_llmlab(model, ids),
        "transformers": peers.with_transformers(peers.load(GRANITE, "float16"), ids),
    }
    if installed("llama_cpp"):
        tools["llama.cpp"] = peers.with_llama_cpp(model.path, ids)
        if tools["llama.cpp"](8) != tools["llmlab"](8).token_ids:
            print("| llama.cpp generates other tokens | | | | | |")
    each = per_token(tools, rounds)
    for peer in list(tools)[1:]:
        most = 1.15 if peer == "llama.cpp" else 1
        row("decode, Granite, float16", each["llmlab"], peer, each[peer], most)


def trace(rounds: int) -> None:
    model, ids = load(GRANITE, "float16")
    options = {"max_new_tokens": NEW, "stop_at_eos": False}
    runs = {
        "traced": partial(llmlab.trace, model, ids, **options),
        "untraced": partial(model.generate, ids, **options),
    }
    seconds = medians(runs, rounds)
    row("trace of 32 tokens, Granite", seconds["traced"], "untraced", seconds["untraced"], 1.2)


def hybrid(rounds: int) -> None:
    """`llmlab.tiny("qwen3_5")`, which has three delta-rule blocks and one of attention."""
    for dtype in ("float32", "float16", "bfloat16"):
        model = llmlab.tiny("qwen3_5", dtype=dtype, placement="cpu")
        theirs = peers.load(str(model.path), dtype)
        for tokens in (128, 2_000):
            ids = long_prompt(tokens, 256)
            seconds = medians({"ours": partial(model, ids), "theirs": partial(theirs, ids)}, rounds)
            what = f"{tokens:,}-token prompt, tiny Qwen3.5, {dtype}"
            row(what, seconds["ours"], "transformers", seconds["theirs"], 1)
        ids = long_prompt(16, 256)
        tools = {"ours": with_llmlab(model, ids), "theirs": peers.with_transformers(theirs, ids)}
        each = per_token(tools, rounds)
        row(f"decode, tiny Qwen3.5, {dtype}", each["ours"], "transformers", each["theirs"], 1)


def scaling(rounds: int) -> None:
    """The same model with no attention. Ten times the tokens may take a quarter more for each."""
    config = CONFIGS["qwen3_5"] | {"max_position_embeddings": 8_192}
    config["layer_types"] = ["linear_attention"] * len(config["layer_types"])
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), config, 0)
        model = llmlab.load(folder, dtype="float16", placement="cpu")
        runs = {f"{n:,} tokens": partial(model, long_prompt(n, 256)) for n in (800, 8_000)}
        seconds = medians(runs, rounds)
    short, long = runs
    row(f"{long}, delta-rule blocks only", seconds[long], short, seconds[short], 12.5)


PARTS = {part.__name__: part for part in (decode, trace, hybrid, scaling)}

if __name__ == "__main__":
    run_parts(PARTS, __doc__)
