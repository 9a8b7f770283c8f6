"""Runs the reference along a recording of the other module.

Wherever a tensor enters or leaves a submodule, the reference's is handed to a listener and then
replaced by the recorded one. So each submodule runs on its twin's inputs, and a parent is judged
on its own code alone. Caches, and arguments that have no counterpart, stay the reference's own.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from llmlab.inspect.diffing.jitter import Jitter
from llmlab.inspect.diffing.measuring import both_masked, is_discrete
from llmlab.inspect.diffing.recording import Call, CallId, float_dtypes
from llmlab.inspect.diffing.running import Runner, StandIn
from llmlab.inspect.diffing.values import Key, leaves, named, replaced


class Point(NamedTuple):
    """A tensor that crosses a submodule's boundary."""

    owner: CallId  # the call that computed it
    call: CallId  # the call that returns it, or else the one that the owner gives it to
    key: Key

    @property
    def is_output(self) -> bool:
        return self.owner == self.call


# Is given their tensor and the reference's, on the CPU. Only outputs may differ in shape.
Listener = Callable[[Point, Tensor, Tensor], None]


class Replay:
    """One run of the reference. Without `forced` it only listens, and replaces nothing."""

    def __init__(
        self,
        calls: Mapping[CallId, Call],
        listen: Listener,
        *,
        forced: bool = True,
        whole: Collection[CallId] = (),
    ) -> None:
        self._calls, self._listen, self._forced, self._whole = calls, listen, forced, whole
        self.counts: Counter[str] = Counter()
        self.parents: dict[CallId, CallId | None] = {}  # of the calls that have a counterpart
        self.dtypes: dict[CallId, set[torch.dtype]] = {}  # as in `Call.dtypes`
        self.own_arguments: dict[CallId, list[Key]] = {}  # tensors without a counterpart
        self.on_cuda = False
        self._open: list[CallId] = []
        self._jitter: Jitter | None = None
        self._steps: Mapping[CallId, float] = {}

    def run(
        self,
        runner: Runner,
        parts: Mapping[str, nn.Module],
        weights: Sequence[StandIn] = (),
    ) -> Any:
        return runner(parts, self._around, weights=weights)

    def run_disturbed(
        self,
        runner: Runner,
        parts: Mapping[str, nn.Module],
        jitter: Jitter,
        steps: Mapping[CallId, float],
    ) -> None:
        """With the ops of each call in `steps` disturbed by that much."""
        self._jitter, self._steps = jitter, steps
        with sdpa_kernel(SDPBackend.MATH):  # which shows its scores and softmax as ops
            runner(parts, self._around)

    def _around(
        self, site: str, part: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        name, owner = (site, self.counts[site]), self._open[-1] if self._open else None
        self.counts[site] += 1
        call, arguments = self._calls.get(name), named(part, args, kwargs)
        if call is None or owner in self._whole:
            return run(*args, **kwargs)
        ours = leaves(arguments)
        theirs = _their_inputs(call, list(arguments), ours)
        if site and ours and not theirs:  # another call altogether, so it counts as its parent's
            return run(*args, **kwargs)

        self._disturb(None)
        self.parents[name] = owner
        self.own_arguments[name] = [key for key in ours if key not in theirs]
        stand_ins = []
        for key, x in theirs.items():
            if (new := self._cross(owner, name, key, x, ours[key])) is not ours[key]:
                arguments = replaced(arguments, key, new)
                stand_ins.append((ours[key], new, new._version))
        for key, x in arguments.items():
            if type(x) in (int, float) and (number := call.numbers.get(key, x)) != x:
                both = torch.tensor([number, x], dtype=torch.float64, device="cpu")
                self._cross(owner, name, (key,), both[0], both[1])
                arguments[key] = number if self._forced else x
        values = list(arguments.values())
        args, kwargs = values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))

        self._open.append(name)
        try:
            self._disturb(name)
            out = run(*args, **kwargs)
        finally:
            self._open.pop()
            self._disturb(None)

        results = leaves(out)
        exchanged = float_dtypes([*ours.values(), *results.values()])
        for each in (name, *self._open[-1:]):
            self.dtypes.setdefault(each, set()).update(exchanged)
        for key, x in counterparts(call.outputs, results, final=not site).items():
            if (new := self._cross(name, name, key, x, results[key])) is not results[key]:
                out = replaced(out, key, new)
        for old, new, version in stand_ins:  # the caller may rely on a change made in place
            if new._version != version:
                old.copy_(new)
        self._disturb(owner)
        return out

    def _cross(
        self, owner: CallId | None, call: CallId, key: Key, theirs: Tensor, ours: Tensor
    ) -> Tensor:
        """Gives the tensor to go on with. A value that is not finite would hide all after it."""
        self.on_cuda |= ours.is_cuda
        mine = ours.detach().cpu()
        if owner is not None:
            self._listen(Point(owner, call, key), theirs, mine)
        if not self._forced or not fits(theirs, mine):
            return ours
        new = theirs.to(mine.dtype)
        if torch.equal(new, mine):
            return ours
        if new.is_floating_point() and new.itemsize > 1 and not new.abs().max() < 1e3:
            new = torch.where(new.isfinite() & ~both_masked(theirs, mine), new, mine)
        return torch.empty_like(ours).copy_(new)

    def _disturb(self, call: CallId | None) -> None:
        if self._jitter is not None:
            self._jitter.set(self._steps.get(call, 0.0) if call else 0.0)


def counterparts(
    theirs: Mapping[Key, Tensor], ours: Mapping[Key, Tensor], *, final: bool
) -> dict[Key, Tensor]:
    """Their outputs under the reference's keys: by key, and failing that in order, by shape.

    A submodule's first output is paired even if the shapes differ, and so is every `final` one.
    """
    found = {key: _shaped(theirs[key], x) for key, x in ours.items() if key in theirs}
    spare = [key for key in theirs if key not in ours]
    for key, x in ours.items():
        fitting = next((k for k in spare if fits(_shaped(theirs[k], x), x)), None)
        if key not in found and fitting is not None:
            found[key] = _shaped(theirs[fitting], x)
            spare.remove(fitting)
    if not found and theirs and ours:
        return {next(iter(ours)): next(iter(theirs.values()))}
    main = next(iter(ours), None)
    return {
        k: found[k] for k in ours if k in found and (final or k == main or fits(found[k], ours[k]))
    }


def _their_inputs(call: Call, names: list[Any], ours: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """By name, or by position where the two `forward`s name an argument differently."""
    renamed = {
        mine: their
        for mine, their in zip(names, call.names, strict=False)
        if mine not in call.names and their not in names
    }
    found = {key: call.inputs.get((renamed.get(key[0], key[0]), *key[1:])) for key in ours}
    shaped = {key: _shaped(x, ours[key]) for key, x in found.items() if x is not None}
    first = next(iter(ours), None)
    if first in shaped and not fits(shaped[first], ours[first]):
        return {}
    return {key: x for key, x in shaped.items() if fits(x, ours[key])}


def _shaped(x: Tensor, like: Tensor) -> Tensor:
    """`[batch × tokens, width]` is the same as `[batch, tokens, width]`."""
    flattened = x.ndim != like.ndim and x.numel() == like.numel()
    return x.reshape(like.shape) if flattened and x.shape[-1:] == like.shape[-1:] else x


def fits(a: Tensor, b: Tensor) -> bool:
    kinds = [(is_discrete(x), x.is_complex(), x.dtype == torch.bool) for x in (a, b)]
    return a.shape == b.shape and kinds[0] == kinds[1]
