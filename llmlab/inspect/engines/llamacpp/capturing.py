"""A run of llama.cpp as a `Dump`."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.engines.llamacpp.engine import LlamaCpp
from llmlab.inspect.engines.llamacpp.graph import Graph
from llmlab.inspect.engines.llamacpp.mapping import Mapper
from llmlab.inspect.engines.llamacpp.parameters import FileParameters
from llmlab.inspect.engines.llamacpp.rounding import arithmetic
from llmlab.inspect.engines.llamacpp.running import run_child
from llmlab.models.generation.prompts import Prompt, read_prompt


def capture_llamacpp(engine: LlamaCpp, prompt: Prompt, max_new_tokens: int) -> Dump:
    """Runs each row on its own, greedily. The last new token is chosen, and never fed back."""
    n_decoded = max(max_new_tokens - 1, 0)
    length = prompt.length + n_decoded
    file = FileParameters(engine, length)
    # llama.cpp would read past the end of a table that is too short.
    spec = file.spec if file.spec.learned_positions else replace(file.spec, context=None)
    read_prompt(prompt.padded(), spec, None, max_new_tokens)
    try:
        with tempfile.TemporaryDirectory(prefix="llmlab-llamacpp-") as folder:
            run_child(engine, prompt.rows, n_decoded, Path(folder))
            return _collect(engine, file, prompt, length, Path(folder))
    except OSError as error:
        raise LlmlabError(
            f"Cannot record llama.cpp's run in a temporary folder: {error}. Set TMPDIR to one "
            "with room."
        ) from None


def _collect(
    engine: LlamaCpp, file: FileParameters, prompt: Prompt, length: int, folder: Path
) -> Dump:
    """Joins the passes: the prompt's parts, then a token at a time, for one row after another."""
    batch, pads = len(prompt.rows), prompt.pads
    token_ids = torch.zeros(batch, length, dtype=torch.int64, device="cpu")
    sites: dict[str, Tensor] | None = None
    with (folder / "values.bin").open("rb") as values, (folder / "passes.jsonl").open() as lines:
        for one in map(json.loads, lines):
            graph = Graph(one["nodes"], file.tensors)
            mapper = Mapper(graph, file.spec, file.params, tiled=file.tiled)
            parts = _parts(values, mapper, one)
            if sites is None:
                on_gpu = bool(engine.options.get("n_gpu_layers"))
                roundings = arithmetic(graph, mapper.products, file, on_gpu=on_gpu)
                sites = {
                    name: part.new_zeros(batch, *part.shape[:-2], length, part.shape[-1])
                    for name, part in parts.items()
                }
            row, first = one["row"], pads[one["row"]] + one["position"]
            tokens = slice(first, first + len(one["tokens"]))
            token_ids[row, tokens] = token_ids.new_tensor(one["tokens"])
            sites = {name: whole for name, whole in sites.items() if name in parts}
            for name, whole in sites.items():
                whole[row, ..., tokens, :] = parts[name]
    assert sites is not None
    real = torch.arange(length, device="cpu") >= token_ids.new_tensor(pads)[:, None]
    return Dump(
        engine="llama.cpp",
        token_ids=token_ids,
        sites=sites,
        attention_mask=real if any(pads) else None,
        prompt_length=prompt.length,
        arithmetic=roundings,
        parameters=file,
    )


def _parts(values: BinaryIO, mapper: Mapper, one: dict[str, Any]) -> dict[str, Tensor]:
    """One pass's values by site, as `[tokens, width]` or `[heads, tokens, width]`."""
    n_tokens = len(one["tokens"])

    def read(start: int | None, size: int) -> Tensor:
        assert start is not None
        array = torch.empty(size, dtype=torch.float32, device="cpu")
        values.seek(start)
        values.readinto(array.numpy().data)  # type: ignore[attr-defined]
        return array

    parts = {
        name: part
        for name, found in mapper.sites.items()
        if (part := found.ours(read(found.node.start, found.node.size), n_tokens)) is not None
    }
    return parts | {"logits": read(one["logits"], n_tokens * one["n_vocab"]).view(n_tokens, -1)}
