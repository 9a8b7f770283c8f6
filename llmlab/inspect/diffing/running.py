"""Runs a module again and again from the same state, and leaves it as it was."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from llmlab.inspect.diffing.values import copied

# Is given a submodule's site, the submodule, the function that runs it, and its arguments.
Around = Callable[[str, nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
StandIn = tuple[dict[str, Any], str, Tensor]  # a module's parameters or buffers, a name, its value
_NO_STATE = (str, int, float, type(None), set, nn.Module, nn.Parameter)


@dataclass
class Runner:
    """One of the two modules, with the inputs. Each run gets its own copy of those."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    casts: Mapping[torch.dtype, torch.dtype]  # of the inputs
    to_eval: list[nn.Module] = field(default_factory=list)
    is_random: bool = False  # whether the last run drew random numbers

    def __call__(
        self,
        parts: Mapping[str, nn.Module] | None = None,
        around: Around | None = None,
        *,
        as_it_is: bool = False,
        weights: Sequence[StandIn] = (),
    ) -> Any:
        """Run once, with each call of `parts` going through `around`.

        Compiled and fused code hides its submodules, so it is off unless `as_it_is`. `weights`
        replace parameters and buffers for this run.
        """
        module = self.module
        args, kwargs = copied((self.args, self.kwargs), self._converted, {})
        with (
            _restoring(module),
            _same_random_numbers(module) as drew,
            ExitStack() as stack,
        ):
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            if not as_it_is:
                stack.enter_context(_unfused())
                for part in module.modules():
                    if isinstance(part, nn.DataParallel):  # replicas would run in other threads
                        part.device_ids = part.device_ids[:1]
            for part in self.to_eval:
                part.training = False
            for held, name, weight in weights:
                held[name] = weight
            run: Callable[..., Any] = module
            for site, part in (parts or {}).items():
                assert around is not None
                if not site:
                    run = partial(_call, around, site, module, module)
                else:  # `Module.__call__` prefers this attribute. It encloses the user's hooks.
                    inner = part._compiled_call_impl or part._call_impl
                    vars(part)["_compiled_call_impl"] = partial(_call, around, site, part, inner)
            out = run(*args, **kwargs)
            self.is_random = drew()
            # An output may be one of the module's buffers, which is about to be restored.
            return copied(out, Tensor.clone, {})

    def _converted(self, x: Tensor) -> Tensor:
        devices = (w.device for w in tensors_of(self.module) if not w.is_meta)
        with torch.inference_mode(False):
            dtype = self.casts.get(x.dtype, x.dtype)
            return x.detach().to(next(devices, x.device), dtype, copy=True)


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())


def is_compiled(module: nn.Module) -> bool:
    by_forward = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return by_forward or module._compiled_call_impl is not None or "_orig_mod" in module._modules


def _call(
    around: Around, site: str, part: nn.Module, run: Any, /, *args: Any, **kwargs: Any
) -> Any:
    return around(site, part, run, args, kwargs)


@contextmanager
def _unfused() -> Iterator[None]:
    with ExitStack() as stack:
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def _same_random_numbers(module: nn.Module) -> Iterator[Callable[[], bool]]:
    """Puts PyTorch's generators back afterwards. Gives a function that says if any was used."""
    states = generator_states(module)
    try:
        yield partial(have_moved, states)
    finally:
        for generator, state in states:
            generator.set_state(state)


def have_moved(states: Sequence[tuple[torch.Generator, Tensor]]) -> bool:
    return any(not torch.equal(generator.get_state(), state) for generator, state in states)


def generator_states(module: nn.Module) -> list[tuple[torch.Generator, Tensor]]:
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    if any(x.is_mps for x in module.parameters()):
        generators.append(torch.mps._get_default_mps_generator())
    return [(generator, generator.get_state()) for generator in generators]


@contextmanager
def _restoring(module: nn.Module) -> Iterator[None]:
    """Puts back the attributes, buffers and caches that a forward pass may change."""
    containers: list[tuple[Any, Any]] = []
    tensors: list[tuple[Tensor, Tensor]] = []
    seen: set[int] = set()

    def save(value: Any, name: str = "") -> None:
        if id(value) in seen or isinstance(value, _NO_STATE):
            return
        seen.add(id(value))
        if isinstance(value, Tensor):
            if value.layout == torch.strided and not value.is_meta:
                tensors.append((value, value.detach().clone()))
        elif isinstance(value, dict):
            containers.append((value, dict(value)))
            for key, item in value.items():
                save(item, f"{name} {key}")
        elif isinstance(value, list | tuple):
            containers.extend([(value, list(value))] if isinstance(value, list) else [])
            for item in value:
                save(item, name)
        elif "cache" in f"{name} {type(value).__name__}".lower() and not callable(value):
            save(getattr(value, "__dict__", None), "cache")

    for part in module.modules():
        save(vars(part))
        if getattr(part, "max_norm", None) and isinstance(weight := part.weight, Tensor):
            tensors.append((weight, weight.detach().clone()))  # a lookup rescales its rows
    try:
        yield
    finally:
        for container, items in containers:
            if (container or items) and _identities(container) != _identities(items):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(items)
        for tensor, values in tensors:
            if not torch.equal(tensor, values):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    if tensor.shape != values.shape:
                        tensor.resize_as_(values)
                    tensor.copy_(values)


def _identities(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [(key, id(item)) for key, item in container.items()]
    return list(map(id, container))
