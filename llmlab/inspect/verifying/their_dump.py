"""Turns what `verify` is given into a dump that fits the reference."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from llmlab.errors import LlmlabError
from llmlab.inspect import archive
from llmlab.inspect.engines.arithmetic import Mismatch
from llmlab.inspect.engines.capture import checked, is_engine, run_engine
from llmlab.inspect.engines.dump import Dump, load_dump
from llmlab.inspect.engines.names import translate
from llmlab.inspect.engines.reading import read_dump
from llmlab.inspect.engines.transformers.structure import describe_module
from llmlab.inspect.verifying.extra_sites import extra_sites, other_choices
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import (
    Attention,
    DeltaRule,
    Experts,
    LatentAttention,
    Mamba,
    Mlp,
    ShortConv,
    Spec,
)
from llmlab.models.model import Model, engine_of

T = TypeVar("T")
_KINDS: dict[type, str] = {
    Attention: "attention",
    LatentAttention: "latent attention",
    DeltaRule: "the delta rule",
    Mamba: "Mamba-2",
    ShortConv: "a convolution",
    Mlp: "an MLP",
    Experts: "a mixture of experts",
    type(None): "none",
}
_SIZES = {  # by the field that holds it
    "n_heads": "number of heads",
    "n_kv_heads": "number of KV heads",
    "n_key_heads": "number of key heads",
    "n_groups": "number of groups of heads",
    "d_head": "head size",
    "d_key": "key size",
    "d_value": "value size",
    "d_state": "state size",
    "kv_rank": "latent's width",
    "taps": "convolution's width",
    "width": "MLP's width",
    "n_experts": "number of experts",
}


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


def _sizes(spec: Spec) -> Iterator[tuple[str, int | str]]:
    """A size comes only after the kind of part that it belongs to."""
    yield "number of blocks", spec.n_blocks
    yield "hidden size", spec.d_model
    for index, block in enumerate(spec.blocks):
        for name, part in (("mixer", block.mixer), ("feed-forward part", block.feed_forward)):
            yield f"{name} in block {index}", _KINDS[type(part)]
        mlp = block.experts.expert if block.experts else block.feed_forward
        for sized in (block.mixer, mlp, block.experts and block.experts.router):
            yield from (
                (words, getattr(sized, f)) for f, words in _SIZES.items() if hasattr(sized, f)
            )


def _same_sizes(theirs: Spec, right: Spec) -> None:
    for (words, size), (_, wanted) in zip(_sizes(theirs), _sizes(right), strict=True):
        if size != wanted:
            size, wanted = (f"{x:,}" if isinstance(x, int) else x for x in (size, wanted))
            raise LlmlabError(
                f"The engine runs another architecture: its {words} is {size}, and the "
                f"reference's {wanted}. Give the checkpoint that it was made from."
            )


def fitted_dump(
    given: object, names: Mapping[str, str | None] | None, spec: Spec, sites: Mapping[str, Site]
) -> tuple[Dump, Sequence[Mismatch]]:
    """The dump with only the reference's sites, and the engine's settings that are not the same.

    In a user's arrays, a site that the reference lacks is a wrong name. In what `capture` recorded,
    it is a finding: the engine has a feature that it should not have.
    """
    if isinstance(given, str | os.PathLike) and archive.is_ours(path := archive.as_path(given)):
        given = load_dump(path)
    if not isinstance(given, Dump):
        return read_dump(given, names, spec, sites), ()
    if given.parameters and (mismatches := given.parameters.mismatches(spec)):
        extra = given.sites.keys() - sites.keys()
    else:
        kept = translate(given.sites, names).items()
        recorded = {ours: given.sites[ours] for ours, theirs in kept if ours == theirs}
        extra, mismatches = extra_sites(recorded, sites)
        unfit, of_choices = other_choices(recorded, sites)
        extra, mismatches = extra | unfit, [*mismatches, *of_choices]
    try:
        return read_dump(_without(given, extra), names, spec, sites), mismatches
    except LlmlabError as error:
        if not mismatches:
            raise
        raise LlmlabError(
            f"The engine runs another architecture: {mismatches[0].words}. Give the checkpoint "
            "that it was made from."
        ) from error


def _without(dump: Dump, names: Collection[str]) -> Dump:
    def rest(by_site: Mapping[str, T]) -> dict[str, T]:
        return {name: value for name, value in by_site.items() if name not in names}

    known = dump.arithmetic
    arithmetic = replace(known, weights=rest(known.weights), inputs=rest(known.inputs))
    return replace(dump, sites=rest(dump.sites), arithmetic=arithmetic)
