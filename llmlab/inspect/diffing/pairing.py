"""Pairs the parts of two modules by path, looking through wrappers on either side."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from torch import nn

_DEEPEST = 4  # levels of wrappers around one module


class Twins(NamedTuple):
    """A submodule and its counterpart. Each `core` is the module inside any wrappers."""

    theirs: nn.Module
    reference: nn.Module
    their_core: nn.Module
    reference_core: nn.Module


def pair(module: nn.Module, reference: nn.Module) -> dict[str, Twins]:
    """By site, which is the path without wrappers' names. The modules themselves are at `""`."""
    pairs: dict[str, Twins] = {}

    @cache
    def paths(part: nn.Module) -> frozenset[str]:
        below = (f"{name}.{path}" for name, child in _children(part) for path in paths(child))
        held = {**part._modules, **part._parameters, **part._buffers}
        return frozenset((*(name for name in held if held[name] is not None), *below))

    def bulk(part: nn.Module) -> list[nn.Module]:
        """The modules in `part` that hold much of it, as one of several layers does not."""
        return [x for x in _nested(part) if 2 * (len(paths(x)) + 1) > len(paths(part))]

    def cores(a: nn.Module, b: nn.Module) -> tuple[nn.Module, nn.Module]:
        """The outermost modules, in `a` and `b`, that have the most paths in common."""
        if paths(a) == paths(b):
            return a, b
        options = [*product(_nested(a), [b]), *product([a], _nested(b))]
        if not paths(a) & paths(b):  # then both may be wrapped
            options += product(bulk(a), bulk(b))
        return max(options, key=lambda option: len(paths(option[0]) & paths(option[1])))

    def visit(site: str, a: nn.Module, b: nn.Module) -> None:
        pairs[site] = twins = Twins(a, b, *cores(a, b))
        theirs = dict(_children(twins.their_core))
        for name, child in _children(twins.reference_core):
            if name in theirs:
                visit(joined(site, name), theirs[name], child)

    visit("", module, reference)
    return pairs


def joined(site: str, name: str) -> str:
    return f"{site}.{name}" if site else name


def is_inside(site: str, outer: str) -> bool:
    return site != outer and (not outer or site.startswith(f"{outer}."))


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Unlike `named_children`, it gives a shared child under each of its names."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def _nested(module: nn.Module) -> list[nn.Module]:
    """What `module` may be a wrapper of, outermost first. A list of layers wraps nothing."""
    found, level = [module], [module]
    for _ in range(_DEEPEST):
        holders = (part for part in level if not isinstance(part, nn.ModuleList))
        level = [child for part in holders for _, child in _children(part)]
        found += level
    return found
