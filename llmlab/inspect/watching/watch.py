"""`llmlab.watch`."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any

import torch
from torch import nn

from llmlab.dtypes import dtype_name
from llmlab.errors import LlmlabError
from llmlab.inspect.watching import ops
from llmlab.inspect.watching.mode import OpMode
from llmlab.inspect.watching.record import Log, Place, Step
from llmlab.inspect.watching.result import Watch
from llmlab.inspect.watching.tracker import Tracker
from llmlab.models.model import Model

_NUMBERED = re.compile(r"((?:.*?\.)??)(\d+)(?:\.|$)")
# These leave their fused path, and give other bits, when they notice that they are watched.
_SHY = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_ABSENT = object()

_Forward = Callable[..., Any]


@contextmanager
def watch(module: nn.Module) -> Iterator[Watch]:
    """Onsets and statistics for any `torch.nn.Module`, at the level of PyTorch's ops.

        with llmlab.watch(their_model) as run:
            their_model.generate(**inputs, max_new_tokens=16)
        run.onset, run.plot()

    Each outermost call of the module, or of a part of it, is a step. Results do not change, and
    nothing stays attached after the block.
    """
    if not isinstance(module, nn.Module):
        hint = (
            "use llmlab.trace" if isinstance(module, Model) else "for a pipeline, give its .model"
        )
        raise LlmlabError(f"watch takes a torch.nn.Module, not a {type(module).__name__}: {hint}.")
    for path, part in module.named_modules():
        compiled = part._compiled_call_impl is not None or "_orig_mod" in part._modules
        if compiled or isinstance(part, torch.jit.ScriptModule):
            raise LlmlabError(
                f"{path or 'This module'} is compiled, which hides its ops. Watch the module that "
                "it was compiled from."
            )
    log = Log(getattr(module, "name_or_path", "") or type(module).__name__)
    sizes: Counter[str] = Counter()
    for weight in module.parameters():
        if not isinstance(weight, nn.UninitializedParameter):
            sizes[str(weight.device)] += weight.numel() * weight.itemsize
    log.weights = dict(sizes)
    log.dtypes = list(dict.fromkeys(dtype_name(weight.dtype) for weight in module.parameters()))

    watcher = _Watcher(module, log)
    with ExitStack() as stack:
        for part, place in _places(module):
            # `_call_impl` is `forward` with the user's hooks around it. Unlike a hook of our own,
            # a wrapper is unwound by an interrupt too.
            for name in ("_call_impl", "forward") if part is module else ("_call_impl",):
                stack.callback(_restore, part, name, part.__dict__.get(name, _ABSENT))
                part.__dict__[name] = watcher.wrapped(getattr(part, name), part, place, name)
        yield Watch(log)


def _restore(module: nn.Module, name: str, before: object) -> None:
    if before is _ABSENT:
        module.__dict__.pop(name, None)
    else:
        module.__dict__[name] = before


def _places(module: nn.Module) -> Iterator[tuple[nn.Module, Place]]:
    """A block is the first numbered module on a path, as in `model.layers.5.mlp`."""
    parts = [(path, part, _NUMBERED.match(path)) for path, part in module.named_modules()]
    lists = {match[1] for _, _, match in parts if match}
    for path, part, match in parts:
        kind = type(part).__name__
        label = f"module {path}" if path[:1].isdigit() else path or kind
        is_norm = "norm" in kind.lower()
        if match:
            layer = match[1] + match[2]
            row = match[2] if len(lists) == 1 else layer
            yield part, Place(path, label, int(match[2]), row, path == layer, is_norm)
        else:
            top = None if lists else label.split(".")[0]
            yield part, Place(path, label, None, top, False, is_norm)


class _Watcher:
    def __init__(self, module: nn.Module, log: Log) -> None:
        self._log, self._tracker = log, Tracker(module, log)
        self._modes: dict[int, OpMode] = {}  # by thread, while it is inside a call
        self._roles: dict[Any, tuple[str, ops.Role]] = {}

    def wrapped(self, forward: _Forward, module: nn.Module, place: Place, name: str) -> _Forward:
        shy, leaf = isinstance(module, _SHY), not module._modules
        modes, log = self._modes, self._log

        def inside(mode: OpMode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            outer, mode.place = mode.place, place
            seen = len(mode.step.ops)
            try:
                if shy and not module.training:
                    out = self._unnoticed(mode, forward, module, args, kwargs)
                else:
                    out = forward(*args, **kwargs)
                if leaf and len(mode.step.ops) == seen and not (args and out is args[0]):
                    with torch._C.DisableTorchFunction():  # it ran no op that PyTorch shows
                        mode.see("forward", None, args, {}, out)
                if place.is_block and log.onsets:
                    with self._reading():
                        self._tracker.passed_on(ops.floats(out))
                return out
            finally:
                mode.place = outer

        @wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            mode = modes.get(threading.get_ident())
            if mode is None:
                return self._outermost(inside, place, args, kwargs)
            if mode.paused or name == "forward":
                return forward(*args, **kwargs)
            return inside(mode, args, kwargs)

        return call

    def _outermost(
        self, inside: _Forward, place: Place, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        step, tracker = Step.of(args, kwargs), self._tracker
        earlier = len(self._log.onsets)
        self._log.steps.append(step)
        mode = OpMode(tracker, self._log, step, place, self._roles)
        with self._reading():
            tracker.admit(step, place, [x.detach() for x in ops.floats((args, kwargs))])
        try:
            self._modes[threading.get_ident()] = mode
            with mode:
                out = inside(mode, args, kwargs)
        finally:
            self._modes.pop(threading.get_ident(), None)
        with self._reading():
            outputs = ops.floats(out)
            spoilt = [x for x in outputs if not ops.is_finite(x)]
            mode.see("forward", None, (), {}, [x for x in spoilt if not tracker.knows(x)])
            self._log.returned_mask |= bool(spoilt)  # if no onset turns out to be behind it
            tracker.passed_on(outputs)
            if not outputs:  # a class label, say, which cannot show that anything was absorbed
                tracker.escaped(range(earlier, len(self._log.onsets)))
        return out

    def _unnoticed(
        self,
        mode: OpMode,
        forward: _Forward,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run a shy module unwatched. Only if that is not finite, run it again to see why."""
        marks = self._tracker.marks
        try:
            mode.paused = True
            with torch._C.DisableTorchFunction():
                out = forward(*args, **kwargs)
                outputs = ops.floats(out)
                finite = all(x.is_nested or ops.is_finite(x) for x in outputs)
        finally:
            mode.paused = False
        again = [] if finite else ops.floats(forward(*args, **kwargs))
        with self._reading():
            mode.see(type(module).__name__, None, (*args, *again), kwargs, outputs)
            for x in [] if finite else outputs:
                marks.add(x, marks.merged(again))
        return out

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """For looking at tensors between ops. One that cannot be read was counted at its op."""
        with torch._C.DisableTorchFunction(), suppress(RuntimeError):
            yield
