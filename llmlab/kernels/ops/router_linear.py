"""A router's logits in float32, from a weight that stays in float32, as DeepSeek's do."""

from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from llmlab.kernels.contract.cases import by_row, nan_in_second_argument
from llmlab.kernels.contract.op import WIDE, Op
from llmlab.kernels.ops import linear


def router_linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x.to(weight.dtype), weight)


OP = Op(
    name="router_linear",
    arguments={"x": "activation", "weight": "weight"},
    wide=True,
    wide_arguments=("weight",),
    definition=router_linear,
    output_shape=linear.OP.output_shape,
    scratch=lambda extent: WIDE * extent.cells,
    rule=lambda call, tokens, p: linear.OP.rule(replace(call, args=(*call.args, None)), tokens, p),
    cases=(*by_row("router_linear"), nan_in_second_argument("router_linear", (2, 7))),
    example=lambda case, noise, options: linear.OP.example(case, noise, options)[:1],
    tolerances=(1e-5, 1e-5, 1e-5),
)
