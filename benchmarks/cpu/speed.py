"""llmlab on the CPU beside its peers, as medians of interleaved runs: `make bench`."""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from unittest import mock

import peers
import torch
import transformers
from timing import medians, peak_growth

import llmlab
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from llmlab.models.weights.store import WeightStore

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHERS = ("openai-community/gpt2", "EleutherAI/pythia-160m")
DTYPES = ("float16", "bfloat16", "float32")
PROMPT, NEW = "This is a description of what a banana is:", 32
ROUNDS = 7
HEADING = "| | llmlab | against | | ratio | target |\n|---|---|---|---|---|---|"


def row(
    what: str, ours: float, peer: str, theirs: float, most: float | None, unit: str = "ms"
) -> None:
    scale = {"ms": 1e3, "MiB": 2**-20}[unit]
    ratio = ours / theirs
    target = "" if most is None else f"≤ {most:g}, {'met' if ratio <= most else '**missed**'}"
    a, b = (f"{value * scale:,.1f} {unit}" for value in (ours, theirs))
    print(f"| {what} | {a} | {peer} | {b} | {ratio:.2f} | {target} |", flush=True)


def installed(module: str) -> bool:
    if importlib.util.find_spec(module) is None:
        print(f'| not run: {module} is not installed (pip install ".[bench]") | | | | | |')
        return False
    return True


def load(name: str, dtype: str) -> tuple[llmlab.Model, torch.Tensor]:
    model = llmlab.load(name, dtype=dtype, placement="cpu")
    return model, torch.tensor([model.tokenizer.encode(PROMPT)])


def long_prompt(tokens: int, vocab: int = 40_000) -> torch.Tensor:
    return torch.randint(vocab, (1, tokens), generator=torch.Generator().manual_seed(0))


def with_llmlab(model: llmlab.Model, ids: torch.Tensor) -> peers.Generate:
    return lambda n: model.generate(ids, max_new_tokens=n, stop_at_eos=False)


def per_token(tools: Mapping[str, peers.Generate], rounds: int) -> dict[str, float]:
    """The time for 33 new tokens less that for one, over 32."""
    runs = {f"{tool} {n}": partial(run, n) for tool, run in tools.items() for n in (1, NEW + 1)}
    seconds = medians(runs, rounds)
    return {tool: (seconds[f"{tool} {NEW + 1}"] - seconds[f"{tool} 1"]) / NEW for tool in tools}


def decode() -> None:
    for name in (SMOLLM, *OTHERS):
        for dtype in DTYPES:
            model, ids = load(name, dtype)
            tools = {
                "llmlab": with_llmlab(model, ids),
                "transformers": peers.with_transformers(peers.load(name, dtype), ids),
            }
            targets = {"transformers": 0.45 if name == SMOLLM and dtype != "float32" else 1}
            if (name, dtype) == (SMOLLM, "float16") and installed("llama_cpp"):
                tools["llama.cpp"], targets["llama.cpp"] = (
                    peers.with_llama_cpp(model.path, ids),
                    1.33,
                )
                if tools["llama.cpp"](8) != tools["llmlab"](8).token_ids:
                    print("| llama.cpp generates other tokens | | | | | |")
            each = per_token(tools, ROUNDS if name == SMOLLM else 3)
            for peer, most in targets.items():
                row(
                    f"decode, {name.split('/')[1]}, {dtype}", each["llmlab"], peer, each[peer], most
                )


def prompt() -> None:
    ids = long_prompt(128)
    runs = {dtype: partial(load(SMOLLM, dtype)[0], ids) for dtype in DTYPES[:2]}
    seconds = medians({**runs, "peer": partial(peers.load(SMOLLM, "float32"), ids)}, ROUNDS)
    for dtype in runs:
        row(
            f"128-token prompt, {dtype}",
            seconds[dtype],
            "transformers, float32",
            seconds["peer"],
            1.2,
        )


def trace() -> None:
    for dtype in ("float16", "float32"):
        model, ids = load(SMOLLM, dtype)
        options = {"max_new_tokens": NEW, "stop_at_eos": False}
        runs = {
            "traced": partial(llmlab.trace, model, ids, **options),
            "untraced": partial(model.generate, ids, **options),
            "transformers": partial(peers.with_transformers(peers.load(SMOLLM, dtype), ids), NEW),
        }
        if dtype == "float32" and installed("transformer_lens"):
            runs["TransformerLens"] = partial(peers.with_transformer_lens(SMOLLM, ids), NEW)
        if dtype == "float32" and installed("nnsight"):
            runs["nnsight"] = partial(peers.with_nnsight(SMOLLM, ids), NEW)
        seconds = medians(runs, ROUNDS)
        for peer in list(runs)[1:]:
            most = {"untraced": 1.2, "transformers": 1}.get(peer)
            row(f"trace of 32 tokens, {dtype}", seconds["traced"], peer, seconds[peer], most)


def keep() -> None:
    model, ids = load(SMOLLM, "float16")
    for what, given, new in (
        ("a 128-token prompt", long_prompt(128), 0),
        ("128 new tokens", ids, 128),
    ):
        options = {"max_new_tokens": new, "stop_at_eos": False}
        untraced = partial(model.generate, given, **options) if new else partial(model, given)
        kept = partial(llmlab.trace, model, given, keep="*", **options)
        seconds = medians({"kept": kept, "untraced": untraced}, ROUNDS)
        row(f"keep everything, {what}", seconds["kept"], "untraced", seconds["untraced"], 1.3)
        run = kept()
        n_bytes = sum(run[site].nbytes for site in model.sites)
        del run
        extra = peak_growth(kept) - peak_growth(untraced)
        row("its peak memory, over untraced", extra, "the kept tensors", n_bytes, 1.1, "MiB")


def swap() -> None:
    model, _ = load(SMOLLM, "float16")
    with mock.patch.object(WeightStore, "load", side_effect=AssertionError("a weight was read")):
        seconds = medians({name: partial(model.use_kernels, name) for name in ("eager", "auto")})
    print(f"| kernel swap | {seconds['auto'] * 1e3:.1f} ms | | | | reads no weights, met |")


def importing() -> None:
    code = {"llmlab": "from llmlab import load", "torch": "import torch"}
    commands = {name: [sys.executable, "-c", line] for name, line in code.items()}
    seconds = medians(
        {name: partial(subprocess.run, c, check=True) for name, c in commands.items()}
    )
    row(
        "import", seconds["llmlab"], "torch", seconds["torch"], round(1 + 0.5 / seconds["torch"], 2)
    )


def scaling() -> None:
    """Ten times the tokens or the blocks, against the growth of the multiply-adds."""
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "max_position_embeddings": 4096}
    per_token = 384 * (384 * 2 + 128 * 2 + 1024 * 3)
    with tempfile.TemporaryDirectory() as work:
        runs, arithmetic = {}, {}
        for blocks, tokens in ((4, 400), (4, 4000), (40, 400)):
            folder, key = Path(work, f"{blocks}-{tokens}"), f"{blocks} blocks × {tokens:,} tokens"
            folder.mkdir()
            write_checkpoint(folder, CONFIGS["llama"] | sizes | {"num_hidden_layers": blocks}, 0)
            model = llmlab.load(folder, dtype="float16", placement="cpu")
            runs[key] = partial(model, long_prompt(tokens, 256))
            arithmetic[key] = blocks * tokens * (per_token + 384 * tokens)
        seconds, peaks = medians(runs), {key: peak_growth(run) for key, run in runs.items()}
    base, *larger = runs
    for key in larger:
        row(key, seconds[key], base, seconds[base], round(arithmetic[key] / arithmetic[base], 1))
        row("its peak memory", peaks[key], base, peaks[base], 10, "MiB")


def start() -> None:
    warnings.simplefilter("ignore")  # the peers' own notices
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(HEADING)


def run_parts(parts: dict[str, Callable[[int], None]], description: str | None) -> None:
    """The command line of a benchmark whose parts take their number of rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="runs for each median")
    arguments = parser.parse_args()
    start()
    for name in arguments.only:
        parts[name](arguments.rounds)


PARTS = {part.__name__: part for part in (decode, prompt, trace, keep, swap, importing, scaling)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    chosen = parser.parse_args().only
    start()
    for name in chosen:
        PARTS[name]()
