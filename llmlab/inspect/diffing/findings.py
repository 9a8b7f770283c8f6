"""Turns an examination's measurements into faults, each with its cause."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from llmlab.dtypes import dtype_name
from llmlab.inspect.diffing.examining import Check, Examination
from llmlab.inspect.diffing.measuring import is_discrete, is_spoilt
from llmlab.inspect.diffing.pairing import is_inside
from llmlab.inspect.diffing.recording import CallId
from llmlab.inspect.diffing.replaying import Point
from llmlab.inspect.diffing.values import spell_key
from llmlab.inspect.diffing.weights import Mismatch, stand_ins
from llmlab.inspect.wording import percent

Cause = Literal["weights", "code", "unknown"]
_CLOSER = 0.999  # the least shrinking of an error that shows their weights at work
_CANCELS = 4  # a difference has cancelled if it was this many times what could remain unseen
_MOST_CLUES = 4


@dataclass(frozen=True, repr=False, kw_only=True)
class ModuleFault:
    """A call of a submodule whose own output is wrong. It prints as one sentence.

    `site` is its path, and `call` counts its earlier calls. `own` is its error and `limit` the
    most that rounding explains, as shares of the right value, at the first wrong `row` and `token`
    (`None` without a token axis). `weights` names the parameters and buffers that are to blame.
    """

    site: str
    call: int
    cause: Cause
    weights: tuple[str, ...]
    row: int | None
    token: int | None
    own: float
    limit: float
    _sentence: str = field(compare=False)

    def __repr__(self) -> str:
        return self._sentence


class Row(NamedTuple):
    """One call, at the tensor and token whose own error is nearest its limit."""

    site: str
    call: int
    type: str
    dtype: str
    own: float
    limit: float
    total: float
    wrong: bool
    cause: Cause | None


class Findings:
    """`faults` are in the order in which the reference came upon them."""

    def __init__(self, exam: Examination, mismatches: Sequence[Mismatch], how: str = "") -> None:
        self.exam, self.mismatches, self._how = exam, mismatches, how
        self.judged = judged = exam.judge()
        self.sites = {site for site, _ in judged.replay.parents}
        self._held: dict[str, list[Mismatch]] = {}
        for each in mismatches:
            self._held.setdefault(self._judge_of(each.site), []).append(each)
        weights = stand_ins(list(mismatches))
        self._with_theirs = exam.errors_with(weights, judged) if weights else {}

        wrong: dict[CallId, Point] = {}
        for point, check in judged.checks.items():
            if check.is_wrong or (point.owner[0] in self._held and self._change(point) < _CLOSER):
                wrong.setdefault(point.owner, point)
        self.cancelled = self._cancelled(wrong)
        self.faults = [self._fault(p) for call, p in wrong.items() if call not in self.cancelled]

    def rows(self) -> list[Row]:
        """In the order in which the calls returned."""
        causes = {(fault.site, fault.call): fault.cause for fault in self.faults}
        owned: dict[CallId, list[Check]] = {}
        for point, check in self.judged.checks.items():
            if point.is_output or not is_discrete(check.reference) or check.is_wrong:
                owned[point.owner] = [*owned.pop(point.owner, []), check]
        rows = []
        for call, checks in owned.items():
            check = max(reversed(checks), key=lambda each: float(each.excess.max()))
            name = type(self.exam.pairs[call[0]].their_core).__name__
            measures = *check.at(int(check.excess.argmax())), self.exam.totals.get(call, math.nan)
            cause = causes.get(call)
            rows.append(Row(*call, name, dtype_name(check.dtype), *measures, bool(cause), cause))
        return rows

    def untested_parameters(self) -> list[Mismatch]:
        """Those that differ, unless the outputs show that they are the same in another form."""
        used = {p.owner[0] for p in self._with_theirs if self._change(p) > 2}
        return [
            each
            for site, held in self._held.items()
            if site not in used and not any(m.is_parameter and m.kind != "values" for m in held)
            for each in held
            if each.is_parameter
        ]

    def _judge_of(self, site: str) -> str:
        """The innermost module around a site, or at it, whose calls were judged."""
        while site and site not in self.sites:
            site = site.rpartition(".")[0]
        return site

    def _change(self, point: Point) -> float:
        """The factor on a check's error when the reference is given their weights."""
        if point not in self._with_theirs:
            return 1.0
        after, before = self._with_theirs[point], self.judged.checks[point].error
        a, b = float(after[0].norm()), float(before[0].norm())
        return 1.0 if a == b else a / b if b else math.inf

    def _cancelled(self, wrong: dict[CallId, Point]) -> list[CallId]:
        """The calls that treat their children differently, and yet give the right output."""
        parents, checks = self.judged.replay.parents, self.judged.checks

        def above(call: CallId) -> Iterator[CallId]:
            while (parent := parents[call]) is not None:
                yield (call := parent)

        # An output of another shape is only another convention, if those who use it are right.
        found = [
            call
            for call, point in wrong.items()
            if call[0] and not checks[point].fits and not any(c in wrong for c in above(call))
        ]
        have_children = set(parents.values())
        suspects = [c for c in wrong if c in have_children and checks[wrong[c]].fits]
        suspects.sort(key=lambda call: len(list(above(call))))
        for _, level in groupby(suspects, lambda call: len(list(above(call)))):
            whole = self.exam.judge(calls := list(level))
            for call in calls:
                results = [check for p, check in whole.checks.items() if p.owner == call]
                if results and not any(check.is_wrong for check in results):
                    seen = max(c.largest[0] for p, c in checks.items() if p.owner == call)
                    unseen = min(check.largest[1] for check in results)
                    rerouted = not wrong[call].is_output and checks[wrong[call]].is_unstable
                    found += [call] if rerouted or _CANCELS * unseen < seen < math.inf else []
        return found

    def _fault(self, point: Point) -> ModuleFault:
        check, (site, number) = self.judged.checks[point], point.owner
        wrong = check.excess > 1
        at = int(wrong.byte().argmax() if wrong.any() else check.excess.argmax())
        own, limit = check.at(at)
        row, token = (check.fits and check.layout.place(check.reference, at)) or (None, None)

        kind = type(self.exam.pairs[site].their_core).__name__
        where = f"{site or 'the top module'} ({kind}){self._how}"
        where += f", call {number}" if self.exam.recording.counts[site] > 1 else ""
        if token is not None and check.layout.tokens and wrong.any():
            where += f", row {row}" if len(check.layout.tokens.kept) > 1 else ""
            more = int(wrong.sum()) - 1
            where += f", token {token}" + (f" (and {more:,} more)" if more else "")
        cause, blamed, why = self._cause(point)
        return ModuleFault(
            site=site,
            call=number,
            cause=cause,
            weights=tuple(each.name for each in blamed),
            row=row,
            token=token,
            own=own,
            limit=limit,
            _sentence=f"Wrong at {where}: {self._symptom(point, at)}; {why}",
        )

    def _symptom(self, point: Point, row: int) -> str:
        check, key = self.judged.checks[point], spell_key(point.key)
        if point.is_output:
            what = f"its output {key}" if point.key not in ((), (0,)) else "its output"
        else:
            what = f"the argument {key} that it gives {point.call[0]}"
        if not check.fits:
            a, b = (
                f"{dtype_name(x.dtype)} {list(x.shape)}" for x in (check.theirs, check.reference)
            )
            return f"{what} is {a}, and the reference's is {b}"
        own, limit = check.at(row)
        if is_discrete(check.reference) or not check.reference.ndim:
            got, right = (check.layout.rows(x)[row] for x in (check.theirs, check.reference))
            cell = int((got != right).byte().argmax())
            return f"{what} has {got[cell].item()} where the reference has {right[cell].item()}"
        if math.isinf(own):
            given = any(map(is_spoilt, self.exam.calls[point.owner].inputs.values()))
            return f"{what} is not finite" + ", as is some of what it was given" * given
        if not check.is_wrong:
            return f"{what} is off by {percent(own)}, and less so with its own weights"
        return f"{what} is off by {percent(own)}, where rounding explains {percent(limit)}"

    def _cause(self, point: Point) -> tuple[Cause, list[Mismatch], str]:
        site = point.owner[0]
        held = sorted(self._held.get(site, []), key=lambda each: not each.is_parameter)
        unlike = [m for m in held if m.kind != "values" and (m.is_parameter or m.kind == "form")]
        values = [m for m in held if m.kind == "values"]
        if self._change(point) < _CLOSER:
            # A module may also use weights that are not its own, as a tied head does.
            others = [m for m in self.mismatches if m.kind == "values"]
            blamed = values or [m for m in others if is_inside(m.site, site)] or others
            check = self.judged.checks[point]
            rest = self._with_theirs[point][0] > check.allowed[0]
            too = ", which does not explain all of the error" if rest.any() else ""
            return "weights", blamed, _listed(blamed) + too
        kinds = {m.kind for m in unlike}
        if offloaded := [m for m in values if m.ours and not m.ours.home]:  # cannot be swapped
            return "weights", offloaded, _listed(offloaded)
        if "unreadable" in kinds or {"only theirs", "only reference"} <= kinds:
            return "unknown", [], f"weights and code cannot be told apart, since {_listed(unlike)}"
        if unlike:
            return "weights", unlike, _listed(unlike)
        if self.judged.checks[point].fits and self.judged.checks[point].error.isinf().any():
            return "code", [], "no weight of its own explains that"
        twins = self.exam.pairs[site]
        if self.exam.calls[point.owner].is_random and twins[2].training == twins[3].training:
            return "unknown", [], "it draws random numbers, and the reference may draw others"
        same = "its weights do not explain that" if held else "its weights agree"
        same = same if held or any(True for _ in twins.theirs.parameters()) else ""
        clues = "; ".join(list(self._clues(point.owner))[:_MOST_CLUES])
        return (
            "code",
            [],
            (f"{same}, so " if same else "") + "its code differs" + (clues and f": {clues}"),
        )

    def _clues(self, call: CallId) -> Iterator[str]:
        """What else is not the same about the two modules. None of it is proved to matter."""
        twins = self.exam.pairs[call[0]]
        a, b = twins.their_core, twins.reference_core
        if a.training != b.training:
            yield f"{'it' if a.training else 'the reference'} is in training mode"
        for site, count in self.exam.uneven.items():
            if site.rpartition(".")[0] not in self.exam.uneven and self._judge_of(site) == call[0]:
                made = self.exam.recording.counts[site]
                yield f"calls of {site}: {made}, and {count} in the reference"
        if type(a) is not type(b):
            yield f"the reference is a {type(b).__name__}"
        if (hooks := _hooks(twins.theirs)) != _hooks(twins.reference):
            yield f"{'it' if hooks else 'the reference'} has a forward hook"
        if ("forward" in vars(a)) != ("forward" in vars(b)):
            yield f"{'its' if 'forward' in vars(a) else 'the other'} forward has been replaced"
        yield from _settings(vars(a), vars(b), "")
        configs = [getattr(vars(x).get("config"), "__dict__", {}) for x in (a, b)]
        yield from _settings(configs[0], configs[1], "config.")
        for key in self.judged.replay.own_arguments[call]:
            yield f"its argument {spell_key(key)} has another form, so the reference kept its own"


def _listed(mismatches: Sequence[Mismatch]) -> str:
    first, *rest = mismatches
    names = ", ".join(each.name for each in rest[:2]) + (" and more" if rest[2:] else "")
    return f"{first}" + (f" (see also {names})" if rest else "")


def _hooks(module: nn.Module) -> int:
    """The user's. transformers leaves hooks of its own, which only collect outputs."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return sum(
        not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks
    )


def _settings(theirs: dict[str, Any], ours: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, a in theirs.items():
        b = ours.get(name, a)
        if name == "training" or name.startswith("_"):
            continue
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            if not torch.equal(a.cpu(), b.cpu().to(a.dtype)):
                yield f"its attribute {prefix}{name} differs"
        elif _is_plain(a) and _is_plain(b) and a != b:
            yield f"{prefix}{name} is {a!r}, and the reference's is {b!r}"


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return len(value) <= 8 and all(map(_is_plain, items))
    return value is None or isinstance(value, int | float | str)
