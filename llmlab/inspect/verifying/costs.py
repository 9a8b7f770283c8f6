"""Plain float32 runs of the reference: as it is, and with each of the engine's roundings alone."""

import zlib
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES
from llmlab.errors import LlmlabError
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.engines.roundings import gelu_table
from llmlab.inspect.records.divergence import kl_by_token
from llmlab.inspect.replaying.allowance import format_error
from llmlab.inspect.replaying.operation import Operation
from llmlab.inspect.replaying.replay import rounded_inputs
from llmlab.inspect.verifying import riders
from llmlab.inspect.verifying.reference import Reference, UnitOps
from llmlab.inspect.wording import listed
from llmlab.models.architecture.spec import Mlp, Spec
from llmlab.placement.units import Unit, describe_unit
from llmlab.progress import progress_line

# One op of a run, from the right op, the engine's and the inputs.
Variant = Callable[[Operation, Operation, Sequence[Tensor]], Tensor]
_GELU = "GELU from a table"


def as_it_is(right: Operation, theirs: Operation, inputs: Sequence[Tensor]) -> Tensor:
    return right.run(inputs)


def run_unit(
    ops: UnitOps, x: Tensor | None, imposed: Mapping[str, Tensor], variant: Variant = as_it_is
) -> dict[str, Tensor]:
    """Each site's value. The last is the unit's output.

    `imposed` has the engine's choices of experts by site, with NaN where they do not count.
    """
    values = {} if x is None else {ops.right[0].reads[0]: x}
    for right, theirs in zip(*ops, strict=True):
        out = variant(right, theirs, [values[read] for read in right.reads])
        if (chosen := imposed.get(right.site.name)) is not None:
            out = torch.where(chosen.isnan(), out, chosen.float())
        values[right.site.name] = out
    return values


def output_of(
    ops: UnitOps, x: Tensor | None, imposed: Mapping[str, Tensor], variant: Variant = as_it_is
) -> Tensor:
    return run_unit(ops, x, imposed, variant)[ops.right[-1].site.name]


def variants(dump: Dump, spec: Spec) -> dict[str, Variant]:
    """The engine's roundings, by the names under which their costs are given."""
    arithmetic = dump.arithmetic
    found: dict[str, Variant] = {}
    formats = sorted(set(arithmetic.weights.values()) - {*DTYPES, "F32"})
    if formats:
        known = ", estimated" * (dump.parameters is None)
        found[f"weights in {_named(formats)}{known}"] = _their_weights
    if inputs := sorted({*arithmetic.inputs.values(), *filter(None, [arithmetic.queries])}):
        found[f"activations in {_named(inputs)}"] = _rounding(0)
    if cache := list(filter(None, [arithmetic.keys, arithmetic.values])):
        found[f"KV cache in {_named(cache)}"] = _rounding(1, 2)
    if arithmetic.gelu_table and _gelu_of(spec):
        found[_GELU] = _gelu
    return found


def _gelu_of(spec: Spec) -> str | None:
    parts = (block.experts.expert if block.experts else block.feed_forward for block in spec.blocks)
    kinds = (part.activation for part in parts if isinstance(part, Mlp))
    return next((kind for kind in kinds if kind.startswith("gelu")), None)


def _named(roundings: Sequence[str]) -> str:
    """What follows a plus in a name says how the values are turned before they are rounded."""
    return listed(list(dict.fromkeys(each.partition("+")[0] for each in roundings)))


def notes(found: Mapping[str, float], reference: Reference, dump: Dump) -> list[str]:
    """Where the engine departs from the model, and which of its roundings went unchecked."""
    words = []
    if _GELU in found:
        words.append(
            f"The engine departs from the model's {_gelu_of(reference.spec)}: it looks up the "
            f"tanh formula in a float16 table, which costs KL {found[_GELU]:.2g}"
        )
    formats = {dump.arithmetic.weights.get(site) for site in reference.unread}
    if packed := sorted(each for each in formats if each and each not in (*DTYPES, "F32")):
        words.append(
            f"The engine's weights were not at hand, so the usual error of {_named(packed)} was "
            "allowed in each product. To check the weights too, verify the engine itself"
        )
    if dump.parameters is not None and reference.unread:
        first, *rest = (name for name in reference.sites if name in reference.unread)
        more = f" and {len(rest):,} more site{'s' * (len(rest) > 1)}" * bool(rest)
        words.append(
            f"The engine's weights at {first}{more} could not be read, so they are checked only as "
            "far as these tokens use them"
        )
    return words


def _their_weights(right: Operation, theirs: Operation, inputs: Sequence[Tensor]) -> Tensor:
    """Weights that are not at hand are stood in for by noise of their format's usual size."""
    if theirs.reads != right.reads:  # it only fetches a rider, and from another site
        return right.run(inputs)
    out = theirs.run(inputs)
    if theirs.weight_format is None:
        return out
    usual = theirs.finish(format_error(theirs.call(inputs), theirs.weight_format))
    seed = zlib.crc32(theirs.site.name.encode())
    return out + usual * torch.randn(out.shape, generator=torch.Generator().manual_seed(seed))


def _rounding(*slots: int) -> Variant:
    def variant(right: Operation, theirs: Operation, inputs: Sequence[Tensor]) -> Tensor:
        return right.run(rounded_inputs(theirs, inputs, slots))

    return variant


def _gelu(right: Operation, theirs: Operation, inputs: Sequence[Tensor]) -> Tensor:
    if not theirs.gelu_table:
        return right.run(inputs)
    return gelu_table(inputs[0]) * (inputs[1] if inputs[1:] else 1)


def mean_kl(logits: Tensor, wanted: Tensor, padding: Tensor | None) -> float:
    kl = kl_by_token(logits, wanted)
    return float((kl if padding is None else kl[~padding[:, -kl.shape[1] :]]).mean())


def blame(
    reference: Reference,
    recorded: Mapping[str, Tensor],
    wanted: Tensor | None,
    imposed: Mapping[str, Tensor],
) -> tuple[float, dict[Unit, float]]:
    """Their KL, and what it would be without each unit's own error.

    Their engine cannot be run again. So each unit's own error, its recorded output less the
    reference's for its recorded input, is added to the reference's output in that unit's place.
    """
    units = reference.program.units
    outputs = {unit: _output(reference, recorded, unit) for unit in units}
    if wanted is None or any(outputs[unit] is None for unit in units if unit != "embed"):
        raise LlmlabError(
            'blame needs the output of every unit. Dump "logits" and each "blocks.*.resid_post".'
        )
    if not all(x.isfinite().all() for x in outputs.values() if x is not None):
        raise LlmlabError("This run is not finite, so it has no KL to share out. See its .onset.")
    padding, entering = reference.tokens.padding, None
    without: dict[Unit, Tensor] = {}  # the stream, had that unit made no error
    kls: dict[Unit, float] = {}
    with progress_line("blame", " units", total=len(units)) as tick:
        for unit in units:
            tick(describe_unit(unit))
            ops = reference.unit(unit)
            entering = exact = output_of(ops, entering, imposed)
            if (theirs := outputs[unit]) is not None:  # riders that they lack are the reference's
                riding = exact[..., theirs.shape[-1] :]
                entering = torch.cat([theirs.float(), riding], -1)
            for other, x in [*without.items(), (unit, None)]:
                own = exact if x is None else output_of(ops, x, imposed) + (entering - exact)
                without[other] = own
                if unit == "head":
                    kls[other] = mean_kl(without.pop(other), wanted, padding)
    return mean_kl(recorded["logits"], wanted, padding), kls


def _output(reference: Reference, recorded: Mapping[str, Tensor], unit: Unit) -> Tensor | None:
    program = reference.program
    start = riders.Source(program.units[unit].last_site.name, 0)
    last = riders.traced(program, recorded, start, reference.spec.d_model).site
    readers = (s for s in reference.sites.values() if s.reads == (last,) and s.holds == "residual")
    passed_on = (s.name for s in readers if s.op in (None, "narrow"))
    return next((recorded[name] for name in (last, *passed_on) if name in recorded), None)
