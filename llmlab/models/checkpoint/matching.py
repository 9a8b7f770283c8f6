"""Matches a checkpoint's tensors strictly to a model's parameters."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from llmlab.errors import CheckpointError
from llmlab.models.checkpoint.mapped_file import Span
from llmlab.models.checkpoint.tensor_file import TensorFile
from llmlab.models.layout import Layout, Param, Params, parameters
from llmlab.models.spec import Spec


def match(files: Mapping[str, TensorFile], spec: Spec, layout: Layout, name: str) -> Params:
    """The model's parameters under this checkpoint's names. Any mismatch is an error."""
    layout = layout.as_stored(files)
    params = parameters(spec, layout)
    ignored = {
        layout.prefix + layout.block.format(block) + junk
        for block in range(spec.n_blocks)
        for junk in layout.junk
    }
    ignored |= {tensor for tensor in files if tensor.endswith(".rotary_emb.inv_freq")}
    ignored.update(filter(layout.is_sibling, files))

    embed = params["embed"]["embed.weight"]
    head = replace(embed, name=f"{layout.head}.weight")
    differs = False
    if spec.tied and head.name in files:
        if embed.name not in files:  # the head supplies both
            params["embed"]["embed.weight"] = params["head"]["logits.weight"] = head
        elif _same(files, embed, head):
            ignored.add(head.name)
        else:  # as in transformers, a stored head that differs wins over the flag
            params["head"]["logits.weight"] = head
            differs = True

    expected = {p.name: p.stored_shape for unit in params.values() for p in unit.values()}
    entries = {tensor: files[tensor].entries[tensor] for tensor in expected if tensor in files}
    problems = {
        "Missing": [tensor for tensor in expected if tensor not in files],
        "Unexpected": sorted(files.keys() - expected.keys() - ignored),
        "Wrong shape": [
            f"{tensor} is {list(entry.shape)}, not {list(expected[tensor])}"
            for tensor, entry in entries.items()
            if entry.shape != expected[tensor]
        ],
        "Quantised or integer": [
            f"{tensor} is {entry.stored_as}" for tensor, entry in entries.items() if not entry.dtype
        ],
    }
    if any(problems.values()):
        found = " ".join(f"{kind}: {some(items)}." for kind, items in problems.items() if items)
        raise CheckpointError(
            f"The tensors of {name} do not match its config. {found} Check that config.json "
            "belongs to these weights."
        )
    if differs:
        warnings.warn(
            f"The config of {name} ties the head to the embedding, but {head.name} differs from "
            f"{embed.name}. Each is used as it is stored.",
            stacklevel=3,
        )
    return params


def _same(files: Mapping[str, TensorFile], embed: Param, head: Param) -> bool:
    a, b = embed.name, head.name
    first, second = files[a].entries[a], files[b].entries[b]
    if not first.dtype or first.dtype != second.dtype:
        return False
    if not first.shape == second.shape == embed.stored_shape:
        return False
    if files[a] is files[b] and isinstance(first, Span) and first == second:
        return True  # torch.save writes a shared tensor once
    return torch.equal(*(files[n].read(n).view(-1).view(torch.uint8) for n in (a, b)))


def some(items: Iterable[str], most: int = 6) -> str:
    listed = list(items)
    return "; ".join(listed[:most]) + (f" and {len(listed) - most} more" if listed[most:] else "")
