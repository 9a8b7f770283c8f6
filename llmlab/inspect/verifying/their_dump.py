"""Turns what `verify` is given into a dump that fits the reference."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from llmlab.errors import LlmlabError
from llmlab.inspect.engines.capture import checked, is_engine, run_engine
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.engines.reading import read_dump
from llmlab.inspect.engines.transformers.structure import describe_module
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Spec
from llmlab.models.model import Model, engine_of


def run_if_engine(
    theirs: object, model: Model, prompt: object, max_new_tokens: int, names: object
) -> object:
    if isinstance(theirs, Model):
        raise LlmlabError(
            "verify judges other engines. For a llmlab model, call "
            "llmlab.compare(model, prompt, reference=...)."
        )
    if not is_engine(theirs):
        if isinstance(theirs, str | os.PathLike) and os.fspath(theirs).lower().endswith(".gguf"):
            raise LlmlabError(f"To run {theirs} in llama.cpp, give llmlab.LlamaCpp(path).")
        if prompt is not None or max_new_tokens:
            raise LlmlabError(
                "A dump has its own token_ids, so leave out prompt and max_new_tokens. To run an "
                "engine, give a transformers model or a llmlab.LlamaCpp."
            )
        return theirs
    if names is not None:
        raise LlmlabError("names translates a dump's arrays. For an engine, leave it out.")
    ids = checked(prompt, engine_of(model).spec, model.tokenizer, max_new_tokens)
    if isinstance(theirs, torch.nn.Module):
        _same_sizes(describe_module(theirs)[0], engine_of(model).spec)
    return run_engine(theirs, ids, max_new_tokens)


def _sizes(spec: Spec) -> Iterator[tuple[str, int]]:
    yield "number of blocks", spec.n_blocks
    yield "hidden size", spec.d_model
    for block in spec.blocks:
        yield "number of heads", block.mixer.n_heads
        yield "number of KV heads", block.mixer.n_kv_heads
        yield "head size", block.mixer.d_head
        yield "MLP's width", block.feed_forward.width


def _same_sizes(theirs: Spec, right: Spec) -> None:
    for (words, size), (_, wanted) in zip(_sizes(theirs), _sizes(right), strict=True):
        if size != wanted:
            raise LlmlabError(
                f"The engine runs another architecture: its {words} is {size:,}, and the "
                f"reference's {wanted:,}. Give the checkpoint that it was made from."
            )


def fitted_dump(
    given: object, names: Mapping[str, str | None] | None, spec: Spec, sites: Mapping[str, Site]
) -> Dump:
    """An engine whose settings are not the reference's may have other sites, and other sizes."""
    if not isinstance(given, Dump) or given.parameters is None:
        return read_dump(given, names, spec, sites)
    if not (mismatches := given.parameters.mismatches(spec)):
        return read_dump(given, names, spec, sites)
    shared = {name: x for name, x in given.sites.items() if name in sites}
    try:
        return read_dump(replace(given, sites=shared), names, spec, sites)
    except LlmlabError as error:
        raise LlmlabError(
            f"The engine runs another architecture: {mismatches[0].words}. Give the checkpoint "
            "that it was made from."
        ) from error
