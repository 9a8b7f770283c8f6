"""Which format each parameter is held in: the one that the settings ask for, or the stored one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from llmlab.errors import LlmlabError, unknown
from llmlab.kernels.formats import PACKABLE
from llmlab.models.architecture.layout import TABLES
from llmlab.models.architecture.outline import Outline, outline_of
from llmlab.models.architecture.param import Param, Params
from llmlab.models.architecture.spec import Spec
from llmlab.models.checkpoint.matching import some
from llmlab.models.program.quantising import Rules
from llmlab.placement.units import Selector, Unit, select


def held(
    params: Mapping[str, Param], outline: Outline, rules: Rules, edited: Collection[str] = ()
) -> dict[str, Param]:
    """One unit's parameters, each with its format. `edited` are the tensors that a user has set."""
    found, open_to = {}, quantisable(params, outline) if rules else {}
    for role, param in params.items():
        asked = asked_for(role, param, rules) if role in open_to else None
        format = PACKABLE[asked] if asked and fits(param, asked) else None
        param = after_edits(param, edited)
        format = format or param.kept_format
        found[role] = param if format is None else replace(param, format=format)
    return found


def after_edits(param: Param, edited: Collection[str]) -> Param:
    """The values of a tensor that has been set are no longer those of the stored codes."""
    is_edited = bool(edited) and any(name in edited for name in param.names)
    return replace(param, stored_format=None) if is_edited else param


def stored_formats(params: Params) -> dict[Unit, set[str]]:
    """The names of those that each unit's matrices come in, apart from its experts and tables."""
    return {
        unit: {
            format.name
            for role, param in own.items()
            if (format := param.kept_format) and not param.routed and role not in TABLES
        }
        for unit, own in params.items()
    }


def quantisable(params: Mapping[str, Param], outline: Outline) -> dict[str, Param]:
    """The matrices that `quantize` applies to. A router stays, as does a gate of a single row."""
    routers = {
        role
        for node in outline.nodes.values()
        if node.site.holds == "router logits"
        for role in node.weights.values()
    }
    return {
        role: param
        for role, param in params.items()
        if param.packable and role not in routers and param.shape[-2] > 1
    }


def fits(param: Param, format: str) -> bool:
    return param.shape[-1] % PACKABLE[format].block == 0


def asked_for(role: str, param: Param, rules: Rules) -> str | None:
    return next((format for glob, format in reversed(rules) if matches(glob, role, param)), None)


def matches(glob: str, role: str, param: Param) -> bool:
    """By its stored name. Experts also answer to "experts", and a tied head to "lm_head"."""
    names = [param.name]
    if param.routed and "experts" not in param.name:
        path, module, suffix = param.name.rsplit(".", 2)
        names.append(f"{path}.experts.{module}.{suffix}")
    if role == "logits.weight":
        names.append("lm_head.weight")
    if any(fnmatchcase(name, glob) for name in names):
        return True
    found = sum(fnmatchcase(name, glob) for name in param.names) if param.scattered else 0
    if 0 < found < len(param.names):
        raise LlmlabError(
            f"{glob!r} names only some of the experts {param.name}, and they have one format "
            "between them. Name them all."
        )
    return bool(found)


def check_choice(
    spec: Spec, params: Params, format: str | None, blocks: Selector, glob: str
) -> str:
    """Raises if `quantize` would pack nothing. Gives a warning if it must leave some matrices."""
    units = select(blocks, spec.n_blocks)
    every = [
        (role, param)
        for unit in units
        for role, param in quantisable(params[unit], outline_of(spec, unit)).items()
    ]
    chosen = [param for role, param in every if matches(glob, role, param)]
    if not chosen:
        advice = "tensors is a glob of names in model.weights. Norms, biases and routers stay."
        raise unknown("matrix of those units", glob, [param.name for _, param in every], advice)
    if format is None or not (left := [param for param in chosen if not fits(param, format)]):
        return ""
    widths = some(dict.fromkeys(f"{param.name} has {param.shape[-1]:,}" for param in left), 3)
    words = f"A row of {format} is a multiple of {PACKABLE[format].block} long, and {widths}"
    if len(left) == len(chosen):
        raise LlmlabError(f'{words}. "fp8" takes rows of any length.')
    return f"{words}. Those matrices keep the checkpoint's format."
