"""One op of the decoder with its weights and options, ready to run on any activations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from llmlab.inspect.judging.attention import visibility
from llmlab.inspect.judging.errors import chunks
from llmlab.inspect.judging.opcall import OpCall
from llmlab.kernels import eager, registry
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.models.architecture.positions import rotary_tables
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Rotary
from llmlab.models.architecture.steps import STEPS

NORMS = ("rms_norm", "layer_norm")


@dataclass(frozen=True)
class Tokens:
    """Where the tokens of a run stand."""

    positions: Tensor  # [batch, tokens]
    padding: Tensor | None = None  # [batch, keys], True at padding
    prompt_length: int | None = None  # the keys after so many were decoded one at a time

    def first(self, n: int) -> "Tokens":
        padding = None if self.padding is None else self.padding[:, :n]
        return replace(self, positions=self.positions[:, :n], padding=padding)


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation:
    """It takes and gives values in the layouts of their sites."""

    site: Site
    op: str  # an op, a step, "embedding", "clip", or "" for a value that is passed on
    # For attention: q, k and v, and then those of its inner results that were recorded.
    reads: tuple[str, ...]
    tokens: Tokens
    dtype: torch.dtype  # which sets how coarsely it may round
    # An embedding has the rows of the run's tokens, or the whole table of positions.
    weight: Tensor | None = None
    bias: Tensor | None = None
    number: float = 0.0  # a norm's epsilon, or a factor, cap or bound
    options: Mapping[str, Any] = field(default_factory=dict)
    rotary: Rotary | None = None
    skipped: int = 0  # leading tokens that it leaves out, as the head may

    # Roundings that the engine makes on purpose. `run` does not make them.
    roundings: tuple[str | None, ...] = ()  # of each input
    weight_format: str | None = None  # set if `weight` is not yet rounded to it
    gelu_table: bool = False
    narrow_sums: bool = False  # attention adds up its values in `dtype`

    # A misreading may change what goes in, and scale or reorder what comes out.
    before: Callable[[Sequence[Tensor]], Sequence[Tensor]] | None = None
    after: Callable[[Tensor], Tensor] | None = None

    def with_options(self, **options: Any) -> "Operation":
        return replace(self, options={**self.options, **options})

    def call(self, inputs: Sequence[Tensor]) -> OpCall:
        """The call that `judging` has a rule for. Pass its results through `finish`."""
        inputs = self.before(inputs) if self.before else inputs
        if self.op == "attention":
            given = dict(zip(map(_stage, self.reads[3:]), inputs[3:], strict=True))
            options = {**self.options, "padding": self.tokens.padding}
            stage = _stage(self.site.name)
            return OpCall(self.op, tuple(inputs[:3]), options, self.dtype, stage, given)
        op = "" if self.op == "clip" else self.op
        return OpCall(op, self._arguments(inputs), self.options, self.dtype)

    def finish(self, out: Tensor) -> Tensor:
        out = self.site.shaped(out)
        return self.after(out) if self.after else out

    def run(self, inputs: Sequence[Tensor]) -> Tensor:
        """In float32."""
        call = self.call([x.float() for x in inputs])
        if call.op == "attention":
            out = torch.cat([_attend(call, each) for each in chunks(call, call.args[0])], 2)
        elif call.op in STEPS:
            out = STEPS[call.op](*call.args)
        elif call.op in KERNEL_OPS:
            out = registry.get(call.op)(*call.args, **call.options)
        else:
            out = call.args[0]
        return self.finish(out)

    def _arguments(self, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
        weight, positions = self.weight, self.tokens.positions
        if self.op == "embedding":
            assert weight is not None
            if weight.ndim == 2:
                return (weight[positions.clamp(0, len(weight) - 1)],)
            return (weight[:, : positions.shape[1]],)
        x = inputs[0][..., self.skipped :, :]
        if weight is not None and x.shape[-1] != weight.shape[-1]:  # it spans all the heads
            x = x.transpose(1, 2).flatten(2)
        match self.op:
            case "linear":
                return x, weight, self.bias
            case "rms_norm":
                return x, weight, self.number
            case "layer_norm":
                return x, weight, self.bias, self.number
            case "rope":
                return x, *self._tables()
            case "activation":
                return x, inputs[1] if len(inputs) > 1 else None
            case "clip":
                return (x.clamp(-self.number, self.number),)
        return (x, self.number) if self.op in STEPS else tuple(inputs)

    def _tables(self) -> Sequence[Tensor]:
        """Where they depend on the length, each pass has its own."""
        assert self.rotary is not None
        positions, prompt = self.tokens.positions, self.tokens.prompt_length
        if self.rotary.threshold is None or prompt is None or prompt >= positions.shape[1]:
            return rotary_tables(self.rotary, positions)
        passes = [positions[:, :prompt], *positions[:, prompt:].split(1, 1)]
        tables = [rotary_tables(self.rotary, each) for each in passes]
        return [torch.cat(each, 1) for each in zip(*tables, strict=True)]


def _stage(name: str) -> str:
    return name.rpartition(".")[2]


def _attend(call: OpCall, tokens: slice) -> Tensor:
    """For some of the queries, from the last stage that is given to the one that is asked for."""
    (q, k, v), options = call.args, call.options
    distance, seen = visibility(call, tokens)
    given = {name: value[:, :, tokens] for name, value in call.stages.items()}
    if not given:
        given["qk"] = eager.grouped_product(q[:, :, tokens], k.mT)
    if call.stage != "qk" and given.keys() == {"qk"}:
        bends = (options.get(name) for name in ("slopes", "softcap"))
        scores = eager.scale_scores(given["qk"], distance, options["scale"], *bends)
        given["scores"] = (scores + options.get("shift", 0.0)).masked_fill(~seen, -torch.inf)
    if call.stage not in given and "pattern" not in given:
        given["pattern"] = given["scores"].softmax(-1)
    return given[call.stage] if call.stage in given else eager.grouped_product(given["pattern"], v)
