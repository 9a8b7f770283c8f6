"""`llmlab.shrink` beside llama.cpp's Q4_K_M, at the same size, on text that it did not see.

    python benchmarks/shrink.py [--seen 4096] [--unseen 4096]

The search sees some of Python's help topics. Both results are judged by `llmlab.scan` against the
original, on other topics and on llmlab's manual. It needs llama-cpp-python.
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import torch
from cpu import peers

import llmlab

PIECE = 256  # tokens
MANUAL = Path(__file__).parents[1] / "docs"


def pieces(model: llmlab.Model, texts: list[str], tokens: int) -> list[list[int]]:
    """The start of each text that is long enough, spread evenly over them."""
    assert model.tokenizer is not None
    starts = dict.fromkeys(tuple(model.tokenizer.encode(text[:4000])[:PIECE]) for text in texts)
    whole, count = [list(ids) for ids in starts if len(ids) == PIECE], max(1, tokens // PIECE)
    return whole[:: max(1, len(whole) // count)][:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seen", type=int, default=4096, help="tokens for the search")
    parser.add_argument("--unseen", type=int, default=4096, help="tokens of each kind to judge on")
    args = parser.parse_args()

    model = llmlab.load(args.model, dtype="float32", placement="cpu")
    names = sorted(topics)  # some topics quote others, so the halves are split by what they hold
    seen = pieces(model, [topics[name] for name in names[::2]], args.seen)
    quoted = "".join(topics[name][:2000] for name in names[::2])
    others = [topics[name] for name in names[1::2] if topics[name][100:200] not in quoted]
    manual = [page.read_text("utf-8") for page in sorted(MANUAL.glob("*.md"))]
    unseen = {
        "other topics": pieces(model, others, args.unseen),
        "the manual": pieces(model, manual, args.unseen),
    }

    def judge(name: str, size: int, judged: llmlab.Model) -> None:
        for text, prompts in unseen.items():
            found = llmlab.scan(judged, prompts, reference=model.path)
            words = f"{PIECE * len(prompts):,} tokens of {text}"
            print(f"{name}: {size:,} bytes, KL {found.kl:.4f}, top 1 {found.top1:.1%} on {words}")

    path = peers.gguf(model.path, "Q4_K_M")
    size = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
    start = time.perf_counter()
    result = llmlab.shrink(model, seen, size=size)
    seconds, threads = time.perf_counter() - start, torch.get_num_threads()
    print(result)
    print(f"Estimated KL {result.table.estimated_kl.sum():.4f}, and measured {result.kl:.4f}")
    print(f"Found in {seconds:.0f} s on {threads} threads, from {PIECE * len(seen):,} tokens")
    model.apply(result.settings)
    judge("shrink", result.bytes, model)
    judge("Q4_K_M", size, llmlab.load(path, dtype="float32", placement="cpu"))


if __name__ == "__main__":
    main()
