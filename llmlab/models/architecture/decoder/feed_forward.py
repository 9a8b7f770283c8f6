"""A block's feed-forward part: one MLP, or a mixture of experts."""

from collections.abc import Callable
from functools import partial

from llmlab.models.architecture.decoder.layers import linear, norm
from llmlab.models.architecture.machine import At, Machine, V
from llmlab.models.architecture.spec import Experts, Mlp, Router, Spec


def mlp(m: Machine[V], spec: Spec, part: Mlp, x: V, at: At) -> V:
    return linear(m, at, _hidden(m, part, "mlp", x, partial(linear, m)), spec.d_model)


def mixture(m: Machine[V], spec: Spec, part: Experts, x: V, stream: V) -> V:
    """`x` is the sublayer's input, and `stream` the residual stream that it was made from."""
    to_router = to_experts = x
    if part.own_norms:
        at = At("moe.router_norm", "inner")
        to_router = m.run(at, "normalize", stream, spec.norm.eps, spec.d_model**-0.5)
        gains = m.weight("moe.router_in.weight", spec.d_model)
        to_router = m.run(At("moe.router_in"), "gain", to_router, gains)
        to_experts = norm(m, spec.norm, At("moe.ln", "inner"), stream)
    chosen, weights = _route(m, part.router, to_router)
    if part.latent:
        to_experts = linear(m, At("moe.latent_in", "inner"), to_experts, part.latent)

    outputs = _experts(m, part, to_experts, chosen)
    end = At("mlp_out", "update")
    at = At("moe.sum", "inner") if part.shared or part.latent else end
    routed = m.run(at, "expert_sum", outputs, weights)
    if part.latent:
        at = At("moe.latent_out", "inner") if part.shared else end
        routed = linear(m, at, routed, spec.d_model, module="moe.latent_out")
    if part.shared is None:
        return routed

    shared = mlp(m, spec, part.shared, x, At("mlp.out", "inner"))
    if part.shared_gate:
        gate = linear(m, At("mlp.gate", "inner"), x, 1)
        shared = m.run(At("mlp.gated"), "sigmoid", gate, shared)
    if part.own_norms:
        routed = norm(m, spec.norm, At("moe.ln_post"), routed)
        shared = norm(m, spec.norm, At("mlp.ln_post"), shared)
    return m.run(end, "add", routed, shared)


def _route(m: Machine[V], router: Router, x: V) -> tuple[V, V]:
    """Each token's experts and their weights, both `[batch, tokens, k]`."""
    at, n = At("moe.logits", "router logits"), router.n_experts
    if router.wide:
        logits = m.run(at, "router_linear", x, m.weight("moe.logits.weight", n, m.width(x)))
    else:
        logits = linear(m, at, x, n)
    bias = m.weight("moe.chosen.weight", n) if router.selection_bias else None
    chosen = m.run(
        *(At("moe.chosen", "choice"), "top_k", logits, bias, router.k),
        score=router.score,
        groups=router.groups,
        kept_groups=router.kept_groups,
        group_best=router.group_best,
    )
    scales = m.weight("moe.weights.weight", n) if router.expert_scales else None
    return chosen, m.run(
        *(At("moe.weights", "router weights"), "router", logits, chosen, scales),
        score=router.score,
        renormalise=router.renormalise,
        eps=router.eps,
        scale=router.scale,
    )


def _experts(m: Machine[V], part: Experts, x: V, chosen: V) -> V:
    """The output of each token's experts, `[batch, k, tokens, width]`."""

    def project(at: At, x: V, features: int) -> V:
        shape = part.router.n_experts, features
        weight = m.experts(f"{at.name}.weight", chosen, *shape, m.width(x))
        bias = m.experts(f"{at.name}.bias", chosen, *shape)
        return m.run(at, "expert_linear", x, chosen, weight, bias)

    hidden = _hidden(m, part.expert, "moe", x, project, routed=True)
    return project(At("moe.out", "expert outputs", routed=True), hidden, m.width(x))


def _hidden(
    m: Machine[V],
    part: Mlp,
    prefix: str,
    x: V,
    project: Callable[[At, V, int], V],
    *,
    routed: bool = False,
) -> V:
    """What the down projection takes."""
    at = partial(At, routed=routed)
    gate = project(at(f"{prefix}.pre", "gate"), x, part.width)
    up = project(at(f"{prefix}.pre_linear", "up"), x, part.width) if part.gated else None
    post = at(f"{prefix}.post", "hidden")
    if part.clamped:
        return m.run(post, "clamped_swiglu", gate, up, *part.clamped)
    if not part.squared:
        return m.run(post, "activation", gate, up, kind=part.activation)
    first = at(f"{prefix}.unsquared", "inner", part_of=post.name, words="the activation")
    root = m.run(first, "activation", gate, up, kind=part.activation)
    return m.run(post, "multiply", root, root)
