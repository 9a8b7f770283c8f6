"""The errors of every site over a window of passes, which are handed out a pass at a time."""

from collections.abc import Iterator, Mapping

import torch

from llmlab.dtypes import dtype_name
from llmlab.inspect.comparing.calls import Logged
from llmlab.inspect.comparing.window import Window
from llmlab.inspect.judging.errors import Errors
from llmlab.inspect.judging.fault import SiteErrors
from llmlab.models.program.program import UnitProgram


class WindowErrors:
    """A step that has no site of its own counts for the site that it is part of."""

    def __init__(self, window: Window) -> None:
        self.sites: dict[str, SiteErrors] = {}  # for all the window's tokens
        self.passes: dict[str, list[range]] = {}  # in which each site was shown
        self._window = window

    def add(self, unit: UnitProgram, logged: Logged, errors: Errors) -> None:
        site, tokens = (
            self._window.program.sites[logged.site.shown_as],
            self._window.tokens(logged.passes),
        )
        if site.name not in self.sites:
            shape = (4, len(errors.own), self._window.starts[-1])
            blank = torch.full(shape, torch.nan, dtype=torch.float64, device="cpu")
            self.sites[site.name] = SiteErrors(site, "", "", "", "", Errors(*blank))
        found = self.sites[site.name]
        before, is_part = Errors(*(x[:, tokens] for x in found.errors)), logged.site is not site
        worst, excess = found.errors.excess.max(), errors.excess.max()
        if not found.dtype or (excess > worst if is_part else excess >= worst):
            device = unit.device_of(logged.site).name
            how = logged.call.op, logged.backend or "", device, dtype_name(unit.dtype)
            self.sites[site.name] = SiteErrors(site, *how, found.errors)
        merged = before.worse(errors) if is_part else errors.worse(before)
        for whole, part in zip(found.errors, merged, strict=True):
            whole[:, tokens] = part
        if not is_part:
            self.passes.setdefault(site.name, []).append(
                range(logged.passes.start, logged.passes.stop)
            )

    def worsen(self, logged: Logged, errors: Errors) -> None:
        """A second judgement of a call that has been added. Each token keeps the worse."""
        found, tokens = self.sites[logged.site.shown_as].errors, self._window.tokens(logged.passes)
        merged = Errors(*(x[:, tokens] for x in found)).worse(errors)
        for whole, part in zip(found, merged, strict=True):
            whole[:, tokens] = part

    def share_of(self, unit: UnitProgram) -> "WindowErrors":
        """What the unit's judge adds to, on another machine."""
        share, names = WindowErrors(self._window), {site.shown_as for site in unit.sites.values()}
        share.sites = {name: found for name, found in self.sites.items() if name in names}
        return share

    def absorb(self, sites: dict[str, SiteErrors], passes: dict[str, list[range]]) -> None:
        own = self._window.program.sites
        self.sites |= {name: found._replace(site=own[name]) for name, found in sites.items()}
        self.passes |= passes

    def by_pass(self) -> list[Mapping[str, SiteErrors]]:
        order = self._window.program.sites
        self.passes = {name: self.passes[name] for name in order if name in self.passes}
        return [
            _OnePass(self, index, self._window.tokens(slice(index, index + 1)))
            for index in range(len(self._window.batches))
        ]


class _OnePass(Mapping[str, SiteErrors]):
    """A view, since a long run would otherwise hold four small tensors for each site and token."""

    def __init__(self, whole: WindowErrors, index: int, tokens: slice) -> None:
        self._sites, self._passes = whole.sites, whole.passes
        self._index, self._tokens = index, tokens

    def __getitem__(self, name: str) -> SiteErrors:
        if name not in self:
            raise KeyError(name)
        found = self._sites[name]
        return found._replace(errors=Errors(*(x[:, self._tokens] for x in found.errors)))

    def __contains__(self, name: object) -> bool:
        return any(self._index in passes for passes in self._passes.get(str(name), ()))

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._passes if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
