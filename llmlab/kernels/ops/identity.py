"""What a site has in place of an op if it only passes a value on, as `resid_pre` does."""

from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.rounding import exact_but_for_a_cast

OP = Op(
    name="",
    arguments={"x": "activation"},
    swappable=False,
    definition=lambda x: x,
    elementwise=True,
    rule=exact_but_for_a_cast,
)
