"""Users' functions that read or replace the value at a site."""

import inspect
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase

from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.kernels.contract.plain import not_plain, resolved
from llmlab.kernels.ops.top_k import well_formed
from llmlab.models.architecture.sites import Site, is_glob, match_sites, site_patterns
from llmlab.models.program.program import Program
from llmlab.nodes.code import Code
from llmlab.nodes.travel import Contents, Twinned
from llmlab.placement.memory import Memory
from llmlab.placement.simulated import simulated_home
from llmlab.placement.units import Unit

HookFn = Callable[[Tensor, str], Tensor | None]


class Selection(Twinned):
    """The sites that some names and globs match, kept up to date as the settings change.

    Each name or glob must match a site when the selection is made.
    """

    def __init__(self, sites: object, program: Program) -> None:
        self._patterns = site_patterns(sites)
        names = [site.name for site in match_sites(self._patterns, program.sites.values())]
        # One attribute, so that no thread can see one program with the names of another.
        self._latest: tuple[Program | None, list[str]] = program, names
        self.named = frozenset(pattern for pattern in self._patterns if not is_glob(pattern))

    def twin_contents(self) -> Contents:
        return vars(self) | {"_latest": (None, [])}

    def resolve(self, program: Program) -> list[str]:
        """The sites that match now. Settings may have taken some away."""
        resolved_for, names = self._latest
        if program is not resolved_for:
            names = [
                site.name
                for site in program.sites.values()
                if site.exposed and any(fnmatchcase(site.name, p) for p in self._patterns)
            ]
            self._latest = program, names
        return names

    def require(self, program: Program) -> list[str]:
        """`resolve`, but a site that was asked for by name must still be there."""
        names = self.resolve(program)
        if lost := self.named.difference(names):
            match_sites(sorted(lost), program.sites.values())  # raises, and says why
        return names


class Hook(Twinned):
    """A context manager that keeps itself in the engine's list, `attached`, while it is open."""

    def __init__(self, sites: object, fn: HookFn, program: Program, attached: list["Hook"]) -> None:
        try:
            with suppress(ValueError):  # a function written in C may have no signature
                inspect.signature(fn).bind("tensor", "site")
        except TypeError:
            raise LlmlabError(f"A hook must be a function of (tensor, site), not {fn!r}.") from None
        self.selection, self.fn, self._attached = Selection(sites, program), fn, attached
        self._code = Code(fn, f"The hook {getattr(fn, '__name__', fn)!r:.60}")

    def twin_contents(self) -> Contents:
        return {"selection": self.selection, "fn": self._code}

    def stamped_parts(self) -> Iterable[Twinned]:
        return [self._code]

    def __enter__(self) -> None:
        self._attached.append(self)

    def __exit__(self, *_: object) -> None:
        self._attached.remove(self)


def hooks_by_site(
    hooks: Iterable[Hook], program: Program, *, strict: bool
) -> dict[str, list[HookFn]]:
    """If `strict`, it is an error that a hook has lost a site that it named."""
    by_site: dict[str, list[HookFn]] = {}
    for hook in hooks:
        names = hook.selection.require(program) if strict else hook.selection.resolve(program)
        for name in names:
            by_site.setdefault(name, []).append(hook.fn)
    return by_site


def hooks_within(hooks: Iterable[Hook], program: Program, units: Collection[Unit]) -> list[Hook]:
    """Those that have a site in one of these units."""
    return [
        hook
        for hook in hooks
        if any(program.sites[name].unit in units for name in hook.selection.resolve(program))
    ]


def run_hooks(fns: Iterable[HookFn], value: Tensor, site: str, memory: Memory) -> Tensor:
    """The site's value after each hook has changed it in place, replaced it or left it alone."""
    for fn in fns:
        expected = _describe(value)
        result = fn(value, site)
        if result is None or result is value:
            if _describe(value) != expected:
                raise LlmlabError(
                    f"The hook at {site} turned its tensor into {_describe(value)}. It may change "
                    f"the values, but must leave {expected}."
                )
            continue
        if _describe(result) != expected:
            raise LlmlabError(
                f"The hook at {site} returned {_describe(result)}. It must return None or "
                f"{expected}."
            )
        result = resolved(result)
        home = simulated_home(result)
        if home not in (None, memory.label):
            raise LlmlabError(
                f"The hook at {site} returned a tensor that is on {home}, and was not transferred "
                f"to {memory.label}. Return a clone of it."
            )
        value = memory.claim(result.clone())  # a later hook may write to it in place
    return value


def check_choice(chosen: Tensor, site: Site, program: Program) -> None:
    """After the hooks on a choice of experts. Later kernels index the weights by these numbers."""
    if problem := no_expert(chosen, program.units[site.unit].site_holding("router logits").width):
        raise LlmlabError(f"A hook on {site.name} left {problem}. Give experts' numbers.")


def no_expert(chosen: Tensor, n_experts: int) -> str:
    """Words for the first value that is not an expert's number, if there is one."""
    wrong = chosen[~well_formed(chosen, n_experts)]
    return (
        f"the value {wrong[0]:g}, where the experts are 0 to {n_experts - 1}" if len(wrong) else ""
    )


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    if what := not_plain(value):
        return what
    return f"a plain tensor of shape {list(value.shape)}, {value.dtype}, on {value.device}"
