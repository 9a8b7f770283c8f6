"""Turns whatever a user gives as a dump into a `Dump` that fits the reference."""

import os
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name
from llmlab.errors import LlmlabError, unknown, whole_number
from llmlab.inspect import archive
from llmlab.inspect.engines import arrays, layouts
from llmlab.inspect.engines.dump import Dump, load_dump
from llmlab.inspect.engines.names import check_known, translate
from llmlab.kernels.ops.top_k import well_formed
from llmlab.models.architecture.outline import outline_of
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Spec

_INPUTS = ("token_ids", "attention_mask", "prompt_length")
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def read_dump(
    source: object, names: Mapping[str, str | None] | None, spec: Spec, sites: Mapping[str, Site]
) -> Dump:
    """A copy of `source` under our names, in our layouts and in execution order.

    `sites` are the reference's. Each array keeps its dtype.
    """
    if isinstance(source, str | os.PathLike):
        path = archive.as_path(source)
        if not archive.is_ours(path):
            with arrays.on_disk(path) as found:
                return _read(found, names, spec, sites, path.name or "the dump", ours=False)
        source = load_dump(path)
    if not isinstance(source, Mapping):
        raise LlmlabError(f"{source!r:.80} is not a dump. Give {arrays.FORMS}.")
    if not isinstance(source, Dump):
        return _read(arrays.in_memory(source), names, spec, sites, "the dump", ours=False)
    length = {} if source.prompt_length is None else {"prompt_length": source.prompt_length}
    found = arrays.in_memory({**source, **length})
    dump = _read(found, names, spec, sites, source.engine, ours=True)
    for name in (*source.arithmetic.weights, *source.arithmetic.inputs):
        if name not in sites:
            raise unknown("site", name, sites, "The dump's arithmetic is that of another model.")
    return replace(dump, arithmetic=source.arithmetic, parameters=source.parameters)


def _read(
    found: arrays.Arrays,
    names: Mapping[str, str | None] | None,
    spec: Spec,
    sites: Mapping[str, Site],
    engine: str,
    *,
    ours: bool,
) -> Dump:
    theirs = translate(found, names)
    if "token_ids" not in theirs:
        raise LlmlabError(
            'The dump has no "token_ids". Add the ids that the engine ran. If they have another '
            'name, translate it, as in names={"input_ids": "token_ids"}.'
        )
    public = [name for name, site in sites.items() if site.part_of is None]
    check_known(theirs, [*_INPUTS, *public], spec.n_blocks)
    given = {name: found[theirs[name]]() for name in _INPUTS if name in theirs}
    ids = _ids(given["token_ids"], spec)
    mask = _mask(given["attention_mask"], ids) if "attention_mask" in given else None
    length = _prompt_length(given["prompt_length"], ids) if "prompt_length" in given else None
    recorded = {}
    for name in filter(theirs.__contains__, public):
        label = name if theirs[name] == name else f"{theirs[name]!r} ({name})"
        site, array, (batch, tokens) = sites[name], found[theirs[name]](), ids.shape
        is_integer = not (array.is_floating_point() or array.is_complex())
        array = array.float() if site.holds == "choice" and is_integer else _floats(array, label)
        if name == "logits":
            array = layouts.last_logits(array, label, ids, length, ours=ours)
            if array.shape[-2] < tokens and mask is not None and not (ours or mask[:, -1].all()):
                raise LlmlabError(
                    f"{label} holds only the last positions, and a row ends in padding. Give the "
                    "logits of all positions, or pad on the left."
                )
            tokens = array.shape[-2]
        carried = outline_of(spec, site.unit).carried.get(site.local, ())
        recorded[name] = layouts.arranged(array, label, site, batch, tokens, carried, ours=ours)
        if site.holds == "choice":
            recorded[name] = _choice(recorded[name], label, sites[site.reads[0]].width, mask)
        elif site.routed or site.holds == "router weights":
            _check_has_choice(label, site, sites, recorded)
    if not recorded:
        raise LlmlabError(
            'The dump has token_ids, but no site to judge. Add "logits", or block outputs such as '
            '"blocks.0.resid_post".'
        )
    return Dump(
        engine=engine, token_ids=ids, sites=recorded, attention_mask=mask, prompt_length=length
    )


def _ids(ids: Tensor, spec: Spec) -> Tensor:
    if ids.ndim not in (1, 2) or not ids.numel():
        raise LlmlabError(
            f"token_ids has the shape {list(ids.shape)}. Give [tokens] or [batch, tokens], with "
            "at least one token."
        )
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise LlmlabError(f"token_ids is {dtype_name(ids.dtype)}. Save the ids as integers.")
    ids = torch.atleast_2d(ids.long())
    outside = ids[(ids < 0) | (ids >= spec.vocab_size)]
    if len(outside):
        raise LlmlabError(
            f"token_ids has the id {int(outside[0])}, and this model's are 0 to "
            f"{spec.vocab_size - 1}. Check that the dump is of this model."
        )
    if spec.context is not None and ids.shape[1] > spec.context:
        reason = spec.context_reason and f"{spec.context_reason} "
        raise LlmlabError(
            f"token_ids has {ids.shape[1]:,} tokens, and this model's context is "
            f"{spec.context:,}. {reason}Dump a shorter run."
        )
    return ids


def _mask(mask: Tensor, ids: Tensor) -> Tensor:
    if torch.atleast_2d(mask).shape != ids.shape:
        raise LlmlabError(
            f"attention_mask has the shape {list(mask.shape)}, and token_ids {list(ids.shape)}. "
            "Give one value for each token."
        )
    real = mask.bool().reshape(ids.shape)
    if not ((mask == 0) | (mask == 1)).all() or not real.any(1).all():
        raise LlmlabError(
            "attention_mask must be 1 at real tokens and 0 at padding, with a real token in each "
            "row. Give the tokenizer's mask, not the one that is added to the scores."
        )
    return real


def _prompt_length(length: Tensor, ids: Tensor) -> int:
    value = length.item() if length.numel() == 1 else length.tolist()
    return whole_number("prompt_length", value, 1, ids.shape[1])


def _choice(chosen: Tensor, label: str, n_experts: int, mask: Tensor | None) -> Tensor:
    chosen = chosen.float() if mask is None else chosen.float().masked_fill(~mask[..., None], 0)
    if len(wrong := chosen[~well_formed(chosen, n_experts)]):
        raise LlmlabError(
            f"{label} has the value {wrong[0]:g}, and this model's experts are 0 to "
            f"{n_experts - 1}. Give the numbers of each token's experts."
        )
    return chosen


def _check_has_choice(
    label: str, site: Site, sites: Mapping[str, Site], recorded: Mapping[str, Tensor]
) -> None:
    choice = next(
        each for each in sites.values() if (each.unit, each.holds) == (site.unit, "choice")
    )
    if choice.name not in recorded:
        raise LlmlabError(
            f"{label} has a value for each of a token's experts, and the dump does not say which "
            f"those are. Add {choice.name}, their numbers in the same order."
        )


def _floats(array: Tensor, label: str) -> Tensor:
    if array.dtype not in _FLOATS:
        raise LlmlabError(
            f"{label} is {dtype_name(array.dtype)}. Save activations as float64, float32, float16 "
            "or bfloat16: their values, not their bits or quantised codes."
        )
    return array
