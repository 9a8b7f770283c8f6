"""What `disk` and a move cost, beside accelerate: `python benchmarks/cpu/placement.py`."""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from timing import medians

import llmlab
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from llmlab.sizes import format_size

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW_TOKENS = "This is a description of what a banana is:", 32


def generation(dtype: str, offload_folder: str) -> None:
    runs: dict[str, Callable[[], object]] = {}
    for where, placement in (("cpu", "cpu"), ("disk", {"15-": "disk"})):
        ours = llmlab.load(MODEL, dtype=dtype, placement=placement)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=dtype, device_map=llmlab.to_device_map(ours), offload_folder=offload_folder
        )
        ids = torch.tensor([ours.tokenizer.encode(PROMPT)])
        options = {"max_new_tokens": NEW_TOKENS}
        runs[f"llmlab {where}"] = partial(ours.generate, ids, stop_at_eos=False, **options)
        runs[f"accelerate {where}"] = partial(
            theirs.generate, ids, min_new_tokens=NEW_TOKENS, do_sample=False, **options
        )
    seconds = medians(runs)
    for tool in ("llmlab", "accelerate"):
        cpu, disk = seconds[f"{tool} cpu"], seconds[f"{tool} disk"]
        print(f"| {dtype} | {tool} | {cpu:.2f} s | {disk:.2f} s | {disk / cpu:.2f} |")


def moving_one_block(n_blocks: int) -> None:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": n_blocks}
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), CONFIGS["llama"] | sizes, seed=0)
        model = llmlab.load(folder, placement="cpu")
        moves = []
        for _ in range(21):
            model.place({1: "disk"})
            moves.append(model.place({1: "cpu"}))
    milliseconds = 1e3 * statistics.median(move.seconds for move in moves)
    print(f"| {n_blocks} | {format_size(moves[0].bytes)} | {milliseconds:.1f} ms |")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| dtype | | all on the CPU | half on disk | ratio |\n|---|---|---|---|---|")
    for name in ("bfloat16", "float32"):
        with tempfile.TemporaryDirectory() as offload:
            generation(name, offload)
    print("\n| blocks in the model | moved from disk to CPU | time |\n|---|---|---|")
    for size in (4, 30, 120):
        moving_one_block(size)
