"""Finds the first non-finite value in the run of the module under test."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from llmlab.dtypes import dtype_name
from llmlab.inspect.diffing.examining import Examination
from llmlab.inspect.diffing.measuring import is_spoilt
from llmlab.inspect.diffing.running import Runner, tensors_of
from llmlab.inspect.onsets.onset import Onset, kind_of
from llmlab.inspect.watching.watch import watch
from llmlab.inspect.wording import spell


def first_onset(runner: Runner, exams: list[Examination]) -> Onset | None:
    """`watch` names the op and its cause. Where it sees none, the recording names the module."""
    outputs = (x for e in exams for c in e.recording.calls.values() for x in c.outputs.values())
    if all(x.itemsize == 1 or x.isfinite().all() for x in outputs):
        return None
    if any(isinstance(part, torch.jit.ScriptModule) for part in runner.module.modules()):
        return _in_recording(runner, exams[0], "TorchScript hides its ops")
    onset = _watched(runner, as_it_is=False)
    if onset is None and exams[1:] and not _in_recording(runner, exams[0], ""):
        # `watch` blames compiled code only if that gives a finite value uncompiled, on the same
        # inputs. A run that differs is no proof: the module may not repeat itself.
        why = "a run without compiled or fused code is finite, but no op was seen to make it"
        if seen := _in_recording(runner, exams[1], why):
            return _watched(runner, as_it_is=True) or seen
    return onset


def _watched(runner: Runner, as_it_is: bool) -> Onset | None:
    found = []

    def watched(
        site: str, part: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        with watch(module := part if as_it_is else _uncompiled(part)) as seen:
            module(*args, **kwargs)
        found.append(seen.onset)

    runner({"": runner.module}, watched, as_it_is=as_it_is)
    return found[0]


def _uncompiled(module: nn.Module) -> nn.Module:
    """Takes the compiled wrappers out. The runner puts them back."""
    module = module._modules.get("_orig_mod") or module
    vars(module).pop("_compiled_call_impl", None)
    module._modules.update({k: _uncompiled(x) for k, x in module._modules.items() if x is not None})
    return module


def _in_recording(runner: Runner, exam: Examination, why: str) -> Onset | None:
    calls = exam.recording.calls.items()
    spoilt = ((site, x) for (site, _), call in calls for x in call.outputs.values() if is_spoilt(x))
    site, x = next(spoilt, ("", None))
    if x is None:
        return None
    layout = exam.layout(site)
    rows = layout.rows(x) if is_spoilt(layout.rows(x)) else x.reshape(1, -1)
    bad = ~(rows < torch.inf)
    at, channel = bad.nonzero()[0].tolist()
    row, token = (len(rows) > 1 and layout.place(x, at)) or (at, 0)
    value = float(rows[at, channel])
    return Onset(
        step=0,
        block=None,
        site=site,
        op=None,
        backend=None,
        device=str(next(tensors_of(runner.module), x).device),
        dtype=dtype_name(x.dtype),
        kind=kind_of(value),
        row=row,
        token=token,
        head=None,
        channel=channel,
        count=int(bad.sum()),
        absorbed=False,
        cause="unknown",
        value=None,
        _sentence=(
            f"{spell(value)} in the output of {site or 'the top module'}. "
            f"The cause is unknown: {why}"
        ),
    )
