"""The mixers whose state has a fixed size. Each gives what its output projection takes."""

from llmlab.models.architecture.decoder.layers import linear, norm
from llmlab.models.architecture.machine import At, Machine, V
from llmlab.models.architecture.spec import DeltaRule, Mamba, ShortConv, Spec

_UNIT_EPS = 1e-6  # added to the sum of squares of the delta rule's queries and keys


def delta_rule(m: Machine[V], part: DeltaRule, x: V) -> V:
    def branch(name: str, heads: int, width: int) -> V:
        projected = linear(m, At(f"delta.{name}", "inner"), x, heads * width)
        return _conv(m, At(f"delta.conv_{name}", heads=heads), projected, part.taps, silu=True)

    q, k = (branch(name, part.n_key_heads, part.d_key) for name in "qk")
    v = branch("v", part.n_heads, part.d_value)
    # Both become unit vectors, and the queries are then divided by the root of their size.
    eps = _UNIT_EPS / part.d_key
    q = m.run(At("delta.q_norm"), "normalize", q, eps, 1 / part.d_key)
    k = m.run(At("delta.k_norm"), "normalize", k, eps, part.d_key**-0.5)
    b = linear(m, At("delta.b", "inner"), x, part.n_heads)
    beta = m.run(At("delta.beta"), "sigmoid", b, None)
    _, decay = _steps(m, "delta", linear(m, At("delta.a", "inner"), x, part.n_heads))

    y = m.carry(At("delta.y"), At("delta.state", "state"), "delta_rule", q, k, v, decay, beta)
    y = norm(m, part.norm, At("delta.norm"), y)
    z = linear(m, At("delta.z", "inner", part.n_heads), x, part.n_heads * part.d_value)
    return m.join_heads(m.run(At("delta.gated"), "activation", z, y, kind="silu"))


def mamba(m: Machine[V], spec: Spec, part: Mamba, x: V) -> V:
    def branch(name: str, heads: int, width: int) -> V:
        projected = linear(m, At(f"mamba.{name}", "inner"), x, heads * width)
        return _conv(m, At(f"mamba.conv_{name}", heads=heads), projected, part.taps, silu=True)

    inputs = branch("x", part.n_heads, part.d_head)
    b, c = (branch(name, part.n_groups, part.d_state) for name in "bc")
    raw = linear(m, At("mamba.dt_raw", "inner"), x, part.n_heads)
    dt, decay = _steps(m, "mamba", raw, part.least_step, part.most_step)

    skip = m.weight("mamba.y.weight", part.n_heads)
    y = m.carry(
        At("mamba.y"), At("mamba.state", "state"), "ssm_scan", inputs, b, c, dt, decay, skip
    )
    width = part.n_heads * part.d_head
    z = linear(m, At("mamba.z", "inner"), x, width)
    args = m.join_heads(y), z, m.weight("mamba.norm.weight", width), spec.norm.eps
    return m.run(At("mamba.norm"), "gated_norm", *args, groups=part.norm_groups)


def short_conv(m: Machine[V], spec: Spec, part: ShortConv, x: V) -> V:
    b, c, inputs = (linear(m, At(f"conv.{name}", "inner"), x, spec.d_model) for name in "bcx")
    y = _conv(m, At("conv.y"), m.run(At("conv.bx"), "multiply", b, inputs), part.taps, silu=False)
    return m.run(At("conv.gated"), "multiply", c, y)


def _conv(m: Machine[V], at: At, x: V, taps: int, *, silu: bool) -> V:
    weight = m.weight(f"{at.name}.weight", m.width(x), taps)
    state = At(f"{at.name}_state", "state", part_of=at.name, words="the convolution's state")
    return m.carry(at, state, "conv", x, weight, m.weight(f"{at.name}.bias", m.width(x)), silu=silu)


def _steps(
    m: Machine[V], prefix: str, x: V, low: float = 0.0, high: float | None = None
) -> tuple[V, V]:
    """Each head's time step at each token, and the logarithm of the decay that it brings."""
    bias, log_rate = (m.weight(f"{prefix}.{name}.weight", m.width(x)) for name in ("dt", "decay"))
    dt = m.run(At(f"{prefix}.dt"), "time_step", x, bias, low=low, high=high)
    return dt, m.run(At(f"{prefix}.decay"), "decay", dt, log_rate)
