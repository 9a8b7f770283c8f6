"""The ops that fetch their own weights, which are named after their site."""

from llmlab.models.architecture.machine import At, Machine, V
from llmlab.models.architecture.spec import Norm


def linear(m: Machine[V], at: At, x: V, features: int, module: str = "") -> V:
    module = module or at.name
    weight = m.weight(f"{module}.weight", features, m.width(x))
    return m.run(at, "linear", x, weight, m.weight(f"{module}.bias", features))


def norm(m: Machine[V], kind: Norm, at: At, x: V) -> V:
    weight = m.weight(f"{at.name}.weight", m.width(x))
    if kind.op == "layer_norm":
        return m.run(at, kind.op, x, weight, m.weight(f"{at.name}.bias", m.width(x)), kind.eps)
    return m.run(at, kind.op, x, weight, kind.eps, offset=kind.offset, cast_first=kind.cast_first)
