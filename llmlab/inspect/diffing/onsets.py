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
    """`watch` names the op. Where that sees none, as in compiled code, the recording's module."""
    outputs = (x for e in exams for c in e.recording.calls.values() for x in c.outputs.values())
    if all(x.itemsize == 1 or x.isfinite().all() for x in outputs):
        return None
    if any(isinstance(part, torch.jit.ScriptModule) for part in runner.module.modules()):
        return _in_recording(runner, exams[0], "TorchScript hides its ops")
    found = []

    def watched(
        site: str, part: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        with watch(plain := _uncompiled(part)) as seen:
            plain(*args, **kwargs)
        found.append(seen.onset)

    runner({"": runner.module}, watched)
    if found[0] is None and exams[1:] and not _in_recording(runner, exams[0], ""):
        return _in_recording(runner, exams[1], "only its compiled or fused code makes it")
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
        cause="kernel",
        value=None,
        _sentence=f"{spell(value)} in the output of {site or 'the top module'}: {why}",
    )
