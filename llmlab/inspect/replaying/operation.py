"""One op of the decoder with its weights and options, ready to run on any activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llmlab.inspect.judging.errors import chunks
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.contract.misreading import BoundOp
from llmlab.kernels.ops import OPS
from llmlab.models.architecture.sites import Site


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation(BoundOp):
    """It takes and gives values in the layouts of their sites."""

    site: Site
    reads: tuple[str, ...]  # the names of its inputs
    # For attention: the inner results that were recorded, which it reads after q, k and v.
    reported: tuple[str, ...] = ()
    skipped: int = 0  # leading tokens that it leaves out, as the head may
    joins: tuple[int, ...] = ()  # the inputs that it takes with their heads side by side

    # Roundings that the engine makes on purpose. `run` does not make them.
    roundings: tuple[str | None, ...] = ()  # of each input
    weight_format: str | None = None  # set if the weight is not yet rounded to it
    gelu_table: bool = False
    narrow_sums: bool = False  # attention adds up its values in `dtype`

    @property
    def is_recurrent(self) -> bool:
        """It starts from the state among its constants, or else from an empty one."""
        return OPS[self.op].state_shape is not None

    @property
    def mixes_tokens(self) -> bool:
        return self.op == "attention" or self.is_recurrent

    @property
    def spreads_back(self) -> bool:
        """Correct kernels may spread a NaN to earlier tokens, as a chunked scan does."""
        return self.op == "attention" or OPS[self.op].non_finite == "head"

    def call(self, inputs: Sequence[Tensor]) -> OpCall:
        """The call that the op's rule can judge. Pass its results through `finish`."""
        inputs = [self._as_given(slot, x) for slot, x in enumerate(inputs)]
        inputs = self.before(inputs) if self.before else inputs
        if self.op != "attention":
            result = "state" if self.site.axes == "state" else "z"
            return OpCall(self.op, self._arguments(inputs), self.options, self.dtype, result)
        reported = dict(zip(self.reported, inputs[3:], strict=True))
        options = {**self.options, "padding": self.tokens.padding}
        result = str(self.site.holds)
        return OpCall(self.op, tuple(inputs[:3]), options, self.dtype, result, reported)

    def finish(self, out: Tensor) -> Tensor:
        out = self.site.shaped(out)
        return self.after(out) if self.after else out

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        """In float32."""
        call, op = self.call([x.float() for x in inputs]), OPS[self.op]
        if self.op != "attention":
            return self.finish(op.plain(call))
        parts = [op.plain(call, tokens) for tokens in chunks(call, call.args[0])]
        return self.finish(torch.cat(parts, 2))

    def _as_given(self, slot: int, x: Tensor) -> Tensor:
        """An input as the decoder hands it to the op."""
        if slot in self.joins:
            x = x.transpose(1, 2).flatten(2)
        if self.is_recurrent and self.tokens.padding is not None:
            pads = self.tokens.padding[:, -x.shape[-2] :, None]
            x = x.masked_fill(pads if x.ndim == 3 else pads[:, None], 0)
        return x

    def _arguments(self, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        op, xs = OPS[self.op], [x[..., self.skipped :, :] for x in inputs]
        sources = {"activation": iter(xs), "table": iter(op.tables(self))}
        return tuple(
            next(sources[role], None) if role in sources else self.constants.get(name)
            for name, role in op.arguments.items()
        )
