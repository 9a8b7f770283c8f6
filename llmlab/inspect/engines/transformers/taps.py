"""Where in a transformers model each site's values pass: in or out of a module, or inside one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from llmlab.inspect.engines.transformers.adapters import base_layer
from llmlab.inspect.engines.transformers.attention import AttentionMode
from llmlab.inspect.engines.transformers.modes import ConvMode, Report, RouterMode
from llmlab.inspect.engines.transformers.structure import Part, Structure
from llmlab.models.architecture.layout import QK_NORMS
from llmlab.models.architecture.outline import outline_of
from llmlab.placement.units import Unit

Found = Mapping[str, object]  # by a site's local name
MakeMode = Callable[[Report], TorchFunctionMode]

# A site that no module returns is what the next module is given. These modules show their input.
_READERS = (
    *("attn_out", "ln2", "mlp_out", "mlp.out", "ln2_post", "moe.logits"),
    *("layer_input.gate", "layer_input.out"),
)
_GATED_NORMS = ("delta.norm", "mamba.norm")  # given a scan's output, and then the gate
_CALLED = ("linear", "embedding", "scale", "layer_norm", "rms_norm", "gated_norm")  # as modules


class Tap(NamedTuple):
    unit: Unit
    path: str  # of a module
    before: Callable[[Sequence[Any], Mapping[str, Any]], Found] | None = None  # of its arguments
    after: Callable[[Sequence[Any], Any], Found] | None = None  # of its arguments and its output


def taps(structure: Structure) -> Iterator[Tap]:
    """No site has more than one."""
    returned = {
        key: part
        for key, part in structure.parts.items()
        if part.is_layer and part.site and part.site.op in _CALLED
    }
    for (unit, local), part in returned.items():
        assert part.site is not None
        source = structure.sites.get(part.site.reads[0]) if part.site.reads else None
        if local in QK_NORMS:
            pick = partial(_only_input, f"{local}.in"), partial(_output, f"{local}.out")
            yield Tap(unit, part.path, *pick)
        elif local in _GATED_NORMS and source:
            yield Tap(unit, part.path, partial(_first_input, source.local))
            if part.site.op == "gated_norm":  # the other has the gate in its output, and ours not
                yield Tap(unit, part.path, after=partial(_share, part))
        elif local != "logits" and not _is_router(structure, part):  # logits may yet be capped
            yield Tap(unit, part.path, after=partial(_share, part))
            is_shown = source is None or source.local == "resid_pre" or source.part_of
            if (
                local in _READERS
                and source
                and not is_shown
                and (unit, source.local) not in returned
            ):
                yield Tap(unit, part.path, partial(_only_input, source.local))
    for index, block in enumerate(structure.spec.blocks):
        if block.experts:
            yield from _of_experts(structure, index)


def _of_experts(structure: Structure, block: int) -> Iterator[Tap]:
    """The choice and its weights are taken as the experts get them, whatever computes those."""
    sites = [site for site in structure.sites.values() if site.unit == block]
    (total,) = (site for site in sites if site.op == "expert_sum")
    path = structure.parts[block, "moe.out"].path.partition(".*")[0]
    yield Tap(block, path, _choice)

    # The module around them returns the sublayer's output, if it has all of its parts.
    around, names = path.rpartition(".")[0], [site.local for site in sites]
    within = names[names.index("moe.logits") : names.index("mlp_out")]
    paths = [
        structure.parts[block, name].path for name in within if (block, name) in structure.parts
    ]
    is_whole = around != structure.block_path(block) and all(
        f"{each}.".startswith(f"{around}.") for each in paths
    )
    if is_whole:
        yield Tap(block, around, after=partial(_output, "mlp_out"))
    if not is_whole or total.local != "mlp_out":
        yield Tap(block, path, after=partial(_output, total.local))


def modes(structure: Structure, block: int) -> Iterator[tuple[str, MakeMode]]:
    """Modules whose function calls show sites, each with the mode that sees those."""
    outline, parts = outline_of(structure.spec, block), structure.parts
    convs = [node.site for node in outline.nodes.values() if node.site.op == "conv"]
    widths = {site.local: site.heads * site.width for site in convs if not site.part_of}
    if (block, "attn_out") in parts:
        mixer = parts[block, "attn_out"].path.rpartition(".")[0]
        if outline.attended:
            yield mixer, AttentionMode
        elif len(widths) > 1:
            yield mixer, partial(ConvMode, widths)
    if (router := parts.get((block, "moe.logits"))) and _is_router(structure, router):
        yield router.path, partial(RouterMode, "moe.logits", "bias" in router.params)


def _is_router(structure: Structure, part: Part) -> bool:
    """Whether the module that has the router's matrix goes on to choose, and returns a tuple."""
    if part.site is None or part.site.holds != "router logits":
        return False
    module = structure.find(part.path)
    return module is None or not isinstance(base_layer(module), nn.Linear)


def _tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def _only_input(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Found:
    """A norm that is also given the residual adds it itself, so neither counts."""
    tensors = _tensors(args, kwargs)
    return {name: tensors[0]} if len(tensors) == 1 else {}


def _first_input(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Found:
    return {name: args[0]} if args and len(_tensors(args, kwargs)) == 2 else {}


def _output(name: str, args: object, out: object) -> Found:
    return {name: out[0] if isinstance(out, tuple) and out else out}


def _choice(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Found:
    """After their input, the experts take each token's numbers and weights, in one shape."""
    rest = _tensors(args, kwargs)[1:]
    numbers = [x for x in rest if not x.is_floating_point()]
    if len(numbers) != 1:
        return {}
    weights = [x for x in rest if x.is_floating_point()]
    found = {"moe.chosen": numbers[0].float()}
    is_paired = len(weights) == 1 and weights[0].shape == numbers[0].shape
    return found | {"moe.weights": weights[0]} if is_paired else found


def _share(part: Part, args: object, out: Any) -> Found:
    """The site's part of a module's output, which is all of it unless the module is fused."""
    site = part.site
    if site is None or not isinstance(out, Tensor):
        return {}
    weight = part.params["weight"]
    if weight.part:
        groups, start, size = weight.part
        if out.shape[-1] != weight.stored_shape[-1 if weight.transposed else 0]:
            return {}
        out = out.unflatten(-1, (groups, -1))[..., start : start + size].flatten(-2)
    if site.unit == "embed" and site.axes == "heads":  # a slice for each block, after the tokens
        out = out.flatten(2)
    return {site.local: out}
