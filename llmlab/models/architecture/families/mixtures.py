"""What mixtures of experts share: their config options, and the ways to store their experts."""

from typing import Any

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families.common import MOST_CHANNELS
from llmlab.models.architecture.layout import Module, Names, bare
from llmlab.models.architecture.spec import Mlp, Router

GATE_UP = "moe.pre+moe.pre_linear"
PROJECTIONS, NUMBERED = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_MOST_EXPERTS, _MOST_DRAFTS = 2**14, 64


def router(config: Config, **features: Any) -> Router:
    n_experts = config.size(*_COUNTS, most=_MOST_EXPERTS)
    k = config.size("num_experts_per_tok", "top_k_experts", most=n_experts)
    return Router(n_experts=n_experts, k=k, **features)


def deepseek_router(config: Config) -> Router:
    """DeepSeek V3's, which several families took over: sigmoid scores, a bias, and groups."""
    config.only("scoring_func", "sigmoid")
    config.only("topk_method", "noaux_tc")
    plain = router(config)
    return router(
        config,
        score="sigmoid",
        wide=True,
        selection_bias=True,
        renormalise=config.flag("norm_topk_prob", default=True),
        eps=1e-20,
        scale=config.positive("routed_scaling_factor", default=1.0),
        **groups(config, plain, best=2),
    )


def groups(config: Config, plain: Router, *, best: int) -> dict[str, Any]:
    """A router's fields for a choice within the best groups, each ranked by its `best` experts."""
    count = config.size("n_group", default=1)
    kept = config.size("topk_group", most=count) if count > 1 else 1
    size = config.quotient(plain.n_experts, count, "n_group must divide the number of experts")
    if kept == count:
        return {}
    if size < best or kept * size < plain.k:
        raise config.error("n_group", "leaves too few experts in the groups that are kept")
    return {"groups": count, "kept_groups": kept, "group_best": best}


def gated(config: Config, key: str, times: int = 1) -> Mlp:
    """Llama's MLP, of the width under `key`."""
    activation = config.activation("hidden_act", default="silu")
    width = times * config.size(key, most=MOST_CHANNELS // times)
    return Mlp(width=width, activation=activation, gated=True)


def drafts(config: Config, n_blocks: int, *keys: str, default: int) -> list[str]:
    """Globs for the blocks after the last one, which only predict draft tokens."""
    count = config.size(*keys, default=default, least=0, most=_MOST_DRAFTS)
    return [f"*layers.{n_blocks + n}.*" for n in range(count)]


def stored(module: str, names: tuple[str, str, str] = PROJECTIONS) -> list[Names]:
    """One by one under these names, then stacked as transformers holds them, then transposed."""
    sites = ("moe.pre", "moe.pre_linear", "moe.out")
    apart = {site: f"{module}.*.{name}" for site, name in zip(sites, names, strict=True)}
    stacks = {GATE_UP: f"{module}.gate_up_proj", "moe.out": f"{module}.down_proj"}
    return [
        apart,
        {site: bare(name) for site, name in stacks.items()},
        {site: Module(name, weight="", transposed=True) for site, name in stacks.items()},
    ]


def shared(module: str) -> Names:
    """The MLP that runs beside the routed experts."""
    sites = ("mlp.pre", "mlp.pre_linear", "mlp.out")
    return {site: f"{module}.{name}" for site, name in zip(sites, PROJECTIONS, strict=True)}
