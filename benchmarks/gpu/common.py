"""What the parts of the GPU report share. Each part is a program that prints Markdown."""

import argparse
import warnings
from typing import Any

import torch

from llmlab.kernels import registry
from llmlab.models.tiny_configs import CONFIGS

# The shape of Llama 3.2 1B.
ONE_BILLION: dict[str, Any] = {
    **CONFIGS["llama"],
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 16,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


class Table:
    """Prints each row at once, so that a crash loses none."""

    def __init__(self, *columns: str) -> None:
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells: object) -> None:
        texts = (" ".join(str(cell).split()).replace("|", "\\|") for cell in cells)
        print(f"| {' | '.join(texts)} |", flush=True)


def arguments(about: str | None, *positional: str) -> argparse.Namespace:
    """A warning from llmlab, such as that a kernel failed its check, is an error in a report."""
    warnings.filterwarnings("error", module="llmlab")
    parser = argparse.ArgumentParser(description=about)
    for name in positional:
        parser.add_argument(name)
    parser.add_argument("--device", default="cuda:0", help='"cpu" rehearses, with small sizes')
    return parser.parse_args()


def refusal(backend: str, device: str) -> str | None:
    """Why none of a backend's kernels can run there, if none can."""
    if backend == registry.AUTO:
        return None
    kernels = [registry.find(op, backend) for op in registry.ops_of(backend)]
    refusals = [kernel.refusal(torch.device(device), torch.float32, ()) for kernel in kernels]
    return refusals[0] if all(refusals) else None
