"""Matches a checkpoint's tensors strictly to a model's parameters."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from fnmatch import filter as matching
from functools import partial

import torch

from llmlab.errors import CheckpointError
from llmlab.kernels.formats.packed import Format
from llmlab.models.architecture.layout import Layout, parameters
from llmlab.models.architecture.param import Param, Params, stored_shapes, with_stored_formats
from llmlab.models.architecture.spec import Spec
from llmlab.models.checkpoint.formats.mapped_file import Span
from llmlab.models.checkpoint.formats.tensor_file import Malformed, TensorFile

_ROTARY_TABLES = tuple(f".rotary_emb.{name}" for name in ("inv_freq", "cos_cached", "sin_cached"))
_WRAPPERS = re.compile(r"(?:(?:module|_orig_mod)\.)*")
_CHUNK = 2**22  # elements that are compared at a time


def match(
    files: Mapping[str, TensorFile], spec: Spec, layout: Layout, name: str, advice: str
) -> Params:
    """The model's parameters under this checkpoint's names. Any mismatch is an error."""
    wrapper = _wrapper(files)
    layout = _as_saved(layout, {tensor.removeprefix(wrapper) for tensor in files}, wrapper)
    params = max((parameters(spec, each) for each in layout.spellings()), key=partial(_fit, files))
    ignored = {
        layout.prefix + layout.block.format(block) + junk
        for block in range(spec.n_blocks)
        for junk in layout.junk
    }
    ignored |= {tensor for tensor in files if tensor.endswith(_ROTARY_TABLES)}
    ignored |= {tensor for tensor in files if layout.is_sibling(tensor.removeprefix(wrapper))}
    ignored |= {tensor for glob in layout.skipped for tensor in matching(files, wrapper + glob)}

    embed = params["embed"]["embed.weight"]
    head = replace(embed, name=f"{layout.head}.weight")
    differs = False
    if spec.tied and head.name in files:
        if embed.name not in files:  # only the head is stored, and serves as the embedding too
            params["embed"]["embed.weight"] = params["head"]["logits.weight"] = head
        elif _same(files, embed, head):
            ignored.add(head.name)
        else:  # as in transformers, a stored head that differs is used despite the config
            params["head"]["logits.weight"] = head
            differs = True

    for tensor in {p.name for own in params.values() for p in own.values() if p.transposed}:
        if tensor in files:
            files[tensor].turn(tensor)
    params = with_formats(params, lambda n: files[n].format_of(n) if n in files else None)
    expected = stored_shapes(params)
    entries = {tensor: files[tensor].entries[tensor] for tensor in expected if tensor in files}
    if broken := [entry.problem for entry in entries.values() if isinstance(entry, Malformed)]:
        raise CheckpointError(f"{name} has malformed quantised weights: {some(broken)}. {advice}")
    unexpected = files.keys() - expected.keys() - ignored
    problems = {
        "Missing": [tensor for tensor in expected if tensor not in files],
        "Unexpected": sorted(tensor for tensor in unexpected if not _is_padding(files, tensor)),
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
        raise CheckpointError(f"The tensors of {name} do not match its config. {found} {advice}")
    if differs:
        warnings.warn(
            f"The config of {name} ties the head to the embedding, but {head.name} differs from "
            f"{embed.name}. Each is used as it is stored.",
            stacklevel=3,
        )
    return params


def with_formats(params: Params, format_of: Callable[[str], Format | None]) -> Params:
    """The parameters of a checkpoint whose tensors, by name, have these formats."""

    def stored(param: Param) -> Param:
        if param.stored_format is None:
            return param
        if param.transposed:  # a quantised matrix is [out, in]; see `TensorFile.turn`
            *stack, columns, rows = param.stored_shape
            param = replace(param, stored_shape=(*stack, rows, columns), transposed=False)
        kept = None if param.wide else param.stored_format
        return replace(param, stored_format=kept, widened=True)

    marked = with_stored_formats(params, format_of)
    return {unit: {role: stored(p) for role, p in own.items()} for unit, own in marked.items()}


def _is_padding(files: Mapping[str, TensorFile], name: str) -> bool:
    """AutoGPTQ saves a bias of zeros for a module that has none."""
    weight = name.removesuffix("bias") + "weight"
    if not name.endswith(".bias") or weight not in files or not files[weight].format_of(weight):
        return False
    return files[name].entries[name].dtype is not None and not files[name].peek(name).any()


def _fit(files: Mapping[str, TensorFile], params: Params) -> float:
    """How well the checkpoint has the experts' tensors: by their names, and then their shapes."""
    experts = [param for unit in params.values() for param in unit.values() if param.routed]
    firsts = {param.names[0]: param.stored_shape for param in experts}
    return sum(
        1 + (files[name].entries[name].shape == shape)
        for name, shape in firsts.items()
        if name in files
    ) / max(1, len(firsts))


def _wrapper(names: Iterable[str]) -> str:
    """The prefix that `DataParallel` or `torch.compile` added to every name, or `""`."""
    wrappers = {found[0] for found in map(_WRAPPERS.match, names) if found}
    return wrappers.pop() if len(wrappers) == 1 else ""


def _as_saved(layout: Layout, names: Collection[str], wrapper: str) -> Layout:
    """The layout, with the prefixes and the head's name that this checkpoint uses."""
    layout = layout.as_stored(names)
    # transformers can save a text model with a multimodal model's prefix, and the other way round.
    for prefix in (layout.prefix, "model.language_model.", "model."):
        if f"{prefix}{layout.outer['ln_final']}.weight" in names:
            layout = replace(layout, prefix=prefix)
            break
    if layout.siblings and any(name.startswith(f"{layout.prefix}blocks.0.") for name in names):
        layout = replace(layout, block="blocks.{}.")  # as transformers 5.27 saves Kimi K2.5
    if f"{layout.head}.weight" not in names and "lm_head.weight" in names:
        layout = replace(layout, head="lm_head")  # its name in every family's state_dict()
    return replace(layout, prefix=wrapper + layout.prefix, head=wrapper + layout.head)


def _same(files: Mapping[str, TensorFile], embed: Param, head: Param) -> bool:
    """Whether the stored embedding and head are equal, bit for bit."""
    a, b = embed.name, head.name
    first, second = files[a].entries[a], files[b].entries[b]
    if not first.dtype or first.dtype != second.dtype:
        return False
    if not first.shape == second.shape == embed.stored_shape:
        return False
    if files[a] is files[b] and isinstance(first, Span) and first == second:
        return True  # torch.save writes a shared tensor once
    try:  # in pieces, since a model on disk may have no room for two embeddings
        pieces = (files[n].pieces(n, max(1, _CHUNK // first.shape[1])) for n in (a, b))
        return all(
            torch.equal(*(piece.contiguous().view(-1).view(torch.uint8) for piece in pair))
            for pair in zip(*pieces, strict=True)
        )
    finally:
        files[a].unmap()
        files[b].unmap()


def some(items: Iterable[str], most: int = 6) -> str:
    """The first few items for a message, and a count of the rest."""
    listed = list(items)
    return "; ".join(listed[:most]) + (f" and {len(listed) - most} more" if listed[most:] else "")
