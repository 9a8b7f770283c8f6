"""What a checkpoint's configs say of its quantisation: which modules have which format."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from llmlab.kernels.formats.packed import Format
from llmlab.kernels.formats.scaled import Integers, Table
from llmlab.models.architecture.layout import TABLES, Layout
from llmlab.models.architecture.param import Param, Params
from llmlab.models.checkpoint.matching import with_formats

Matcher = Callable[[str], object]  # true for a module's name
WHOLE_ROW = 0  # as the group of `Integers`, where a row's length is not known yet
_ONE_EXPERT = re.compile(r"experts\W+\d")


def nothing(module: str) -> bool:
    return False


@dataclass(frozen=True)
class Rule:
    """A format, and the modules that have it."""

    format: Format
    named: Matcher = nothing
    ignored: Matcher = nothing
    # Those that it has without naming them: "linear" in blocks, "experts", "head" and "table".
    kinds: Collection[str] = ("linear", "experts")


@dataclass(frozen=True)
class Quantisation:
    method: str  # its name, for messages
    rules: Sequence[Rule]
    activations: bool = False  # it asks for those to be quantised too
    cache: bool = False  # and the same for the KV cache
    zeros_less_one: bool = False  # as GPTQ's first version stores them
    text: str = ""  # all that the configs say of it

    @property
    def unapplied(self) -> str:
        """What it asks for beyond quantised weights, or `""`."""
        asked = ["quantised activations"] * self.activations + ["a quantised KV cache"] * self.cache
        return " and ".join(asked)

    def format_of(self, spellings: Collection[str], kind: str = "linear") -> Format | None:
        """Of the module that has these names. A rule that names it comes before the others."""
        rules = [rule for rule in self.rules if not any(map(rule.ignored, spellings))]
        named = (rule for rule in rules if any(map(rule.named, spellings)))
        found = next(named, None) or next((rule for rule in rules if kind in rule.kinds), None)
        return found.format if found else None

    def parameters(self, params: Params, layout: Layout) -> Params:
        """With the formats that the tensors should have. Routers and a tied head stay."""
        formats: dict[str, Format | None] = {}
        alike = not _ONE_EXPERT.search(self.text)  # then the first expert stands for them all
        for own in params.values():
            for role, param in own.items():
                if param.names[0] in formats or not (kind := _kind(role, param)):
                    continue
                stated = {
                    self.format_of(_spellings(name, layout), kind)
                    for name in (param.names[:1] if alike else param.names)
                }
                format = stated.pop() if len(stated) == 1 else None
                formats |= dict.fromkeys(param.names, format and fitted(format, param.shape[-1]))
        return with_formats(params, formats.get)


def fitted(format: Format, columns: int) -> Format | None:
    """The format for rows of this length, if they can have it."""
    if isinstance(format, Integers):
        format = replace(format, group=min(format.group or columns, columns))
        format = replace(format, reordered=format.reordered and format.group < columns)
    if isinstance(format, Table):  # bitsandbytes' groups run on from one row into the next
        format = replace(format, group=math.gcd(format.group, columns))
    return None if columns % format.block else format


def _kind(role: str, param: Param) -> str | None:
    """Of a matrix that a quantiser may pack."""
    if not role.endswith(".weight") or len(param.shape) - param.routed < 2 or not param.packable:
        return None
    if role == "moe.logits.weight" or param.shape[-2] == 1:
        return None
    if role in TABLES:
        return "table"
    return "head" if role == "logits.weight" else "experts" if param.routed else "linear"


def _spellings(tensor: str, layout: Layout) -> set[str]:
    """A config may name a module as the file does, or as one of transformers' classes does."""
    module = tensor.removesuffix(".weight")
    if module == layout.head:
        return {module, "lm_head"}
    prefixes = layout.prefix, layout.nested_prefix or layout.prefix, "model."
    return {prefix + module.removeprefix(layout.prefix) for prefix in prefixes}
