"""Sites that a captured engine computed, and that the reference's architecture does not have."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.engines.arithmetic import Mismatch
from llmlab.models.architecture.sites import Site


class Feature(NamedTuple):
    """An optional part of the decoder. Within a block, sites go by their local names."""

    does: str  # what an engine that has it does
    readers: tuple[str, ...]  # the first of these that the reference has is the first to differ
    inputs: tuple[str, ...] = ()  # if the site equals one of these, the feature did nothing


_ROTARY, _QK_NORM = "applies rotary positions", "normalises the queries and keys"
_END = ("resid_post", "blocks.0.resid_pre")  # of a block, or of the embedding
_OWN_KEYS = Feature("projects keys or values of its own", ("attn.shared_k", "attn.v_norm"))
_SHARED = Feature("adds a shared expert", ("mlp_out",))
_LAYER_INPUTS = Feature("gives each block an input of its own", _END)


def _all(names: str, feature: Feature) -> dict[str, Feature]:
    return dict.fromkeys(names.split(), feature)


# Every site that some blocks have, and others with the same kinds of mixer and MLP lack.
FEATURES = {
    "pos_embed": Feature("adds learned positions", ("blocks.0.resid_pre",)),
    "embed_ln": Feature("normalises the embedding", ("blocks.0.resid_pre",), ("embed",)),
    "ln1": Feature("normalises attention's input", ("attn.q",), ("resid_pre",)),
    "attn.q_norm": Feature(_QK_NORM, ("attn.rot_q", "attn.qk"), ("attn.q",)),
    "attn.k_norm": Feature(_QK_NORM, ("attn.rot_k", "attn.qk"), ("attn.k",)),
    "attn.rot_q": Feature(_ROTARY, ("attn.qk",), ("attn.q", "attn.q_norm")),
    "attn.rot_k": Feature(_ROTARY, ("attn.qk",), ("attn.k", "attn.k_norm")),
    "ln1_post": Feature(
        "normalises attention's output", ("resid_mid", "resid_post"), ("attn_out",)
    ),
    "resid_mid": Feature("gives attention's output to the MLP", ("ln2", "mlp.pre"), ("resid_pre",)),
    "ln2": Feature("has a norm for the MLP's input alone", ("mlp.pre",), ("ln1", "resid_mid")),
    "mlp.pre_linear": Feature("gates the MLP", ("mlp.post",)),
    "ln2_post": Feature("normalises the MLP's output", ("resid_post",), ("mlp_out",)),
    "attn.v_norm": Feature("normalises the values", ("attn.z",), ("attn.v",)),
    **_all("attn.k attn.v", _OWN_KEYS),
    **_all(
        "attn.shared_k attn.shared_v",
        Feature("takes an earlier block's keys and values", ("attn.k",)),
    ),
    **_all("attn.gate attn.gated", Feature("gates attention's result", ("attn_out",))),
    **_all("attn.q_a attn.q_a_norm", Feature("has a bottleneck for the queries", ("attn.q",))),
    "moe.pre_linear": Feature("gates the experts", ("moe.post",)),
    **_all("moe.sum mlp.pre mlp.post mlp.out", _SHARED),
    **_all("mlp.gate mlp.gated", Feature("gates the shared expert", ("mlp_out",))),
    **_all("moe.latent_in moe.latent_out", Feature("runs the experts on a latent", ("moe.pre",))),
    **_all(
        "moe.router_norm moe.router_in moe.ln moe.ln_post mlp.ln_post",
        Feature("has norms for the router and the experts alone", ("moe.logits",)),
    ),
    **_all("layer_embed layer_proj layer_proj_norm layer_inputs", _LAYER_INPUTS),
    **_all("layer_input layer_input.gate layer_input.gated", _LAYER_INPUTS),
    **_all("layer_input.out layer_input.norm", _LAYER_INPUTS),
    "resid_mlp": Feature("goes on after the MLP's sum", ("resid_post",), ("resid_post",)),
    "stream": Feature("hands values on to later blocks", _END),
}


def _feature(local: str, prefix: str, sites: Mapping[str, Site]) -> Feature | None:
    """Where the reference lacks a whole branch, the options within that are beside the point."""
    if local in ("attn.k_norm", "attn.rot_k", "attn.v_norm") and f"{prefix}attn.shared_k" in sites:
        return _OWN_KEYS
    if local.startswith("mlp.") and f"{prefix}mlp.pre" not in sites:
        return _SHARED
    return FEATURES.get(local)


def extra_sites(
    recorded: Mapping[str, Tensor], sites: Mapping[str, Site]
) -> tuple[set[str], list[Mismatch]]:
    """The recorded sites of features that the reference lacks, and a mismatch for each feature.

    A module need not follow its own config, so a feature counts only if it changed the values.
    """
    extra: set[str] = set()
    affected: dict[str, list[str]] = defaultdict(list)  # the reference's sites, by the words
    for name in sorted(recorded.keys() - sites.keys()):
        block = re.match(r"blocks\.(\d+)\.", name)
        prefix, place = (block[0], f" in block {block[1]}") if block else ("", "")
        if (feature := _feature(name.removeprefix(prefix), prefix, sites)) is None:
            continue
        readers = [prefix + each for each in feature.readers if prefix + each in sites]
        if not readers:  # the reference has no such block
            continue
        extra.add(name)
        inputs = (recorded[prefix + each] for each in feature.inputs if prefix + each in recorded)
        if not any(_same(recorded[name], each) for each in inputs):
            words = f"the engine {feature.does}{place}, and the config says not to"
            affected[words].append(readers[0])
    place_of = list(sites).index
    return extra, [Mismatch(min(names, key=place_of), words) for words, names in affected.items()]


def other_choices(
    recorded: Mapping[str, Tensor], sites: Mapping[str, Site]
) -> tuple[set[str], list[Mismatch]]:
    """The sites of an engine that chooses another number of experts, and a mismatch for that."""
    unfit, mismatches = set[str](), []
    for name, site in sites.items():
        if site.holds == "choice" and name in recorded and recorded[name].shape[-1] != site.width:
            own = (each for each in sites.values() if each.unit == site.unit)
            unfit |= {e.name for e in own if e.routed or e.holds in ("choice", "router weights")}
            words = f"the engine gives each token {recorded[name].shape[-1]} experts"
            mismatches.append(Mismatch(name, f"{words}, and the config says {site.width}"))
    return unfit, mismatches[:1]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.float(), b.float(), 0, 0, equal_nan=True)
