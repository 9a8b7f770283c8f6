"""A compiled module, which hides its ops and so counts as one."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from llmlab.inspect.onsets.finding import Finding
from llmlab.inspect.onsets.onset import Onset
from llmlab.inspect.watching.calls import CannotReplay, Edit, TorchCall
from llmlab.inspect.watching.following import Held, without_faults
from llmlab.inspect.watching.ops import Op, Role
from llmlab.inspect.watching.tensors import FLOATS, floats, is_finite, local, mapped, real
from llmlab.inspect.wording import spell

COMPILED = Op("compiled", Role.COMPUTE)
_PLAIN = (Tensor, int, float, str, type(None), torch.dtype, torch.device)

# Calls a module through the function given, under a watch of its own, and returns the onset.
Watched = Callable[[nn.Module, Callable[[], object]], Onset | None]


def is_compiled(module: nn.Module) -> bool:
    if module._compiled_call_impl is not None or isinstance(module, torch.jit.ScriptModule):
        return True
    return "_orig_mod" in module._modules or _is_compiled_function(module.forward)


def _is_compiled_function(function: object) -> bool:
    is_wrapped = hasattr(function, "_torchdynamo_orig_callable")
    return is_wrapped and not getattr(function, "_torchdynamo_disable", False)


@dataclass
class CompiledCall(TorchCall):
    """`func` is the module. It is replayed eagerly, as a copy that shares only the parameters."""

    watched: Watched = field(kw_only=True)

    def replay(self, edit: Edit = lambda x: x, *, wide: bool = False) -> Tensor:
        return self._run(self._twin(), edit)

    def judge(self, held: Held, index: tuple[int, ...]) -> Finding | None:
        """The cause of the value at `index`. `None` if it is a mask's, as in the eager run."""
        results = []
        try:
            twin = self._twin()
            edit = without_faults(held)
            onset = self.watched(twin, lambda: results.append(self._run(twin, edit)))
        except CannotReplay as reason:
            return self._unknown(str(reason))
        eager = float(results[0][index])
        if not abs(eager) < torch.inf:
            words = f"it fails without compilation too: {onset}"
            return None if onset is None else Finding(onset.cause, words, onset.value)
        if self.is_random:
            return self._unknown("it is random, so it cannot be repeated")
        words = f"the compiled code is at fault, since the module gives {spell(eager)} without it"
        return Finding("kernel", words)

    def _unknown(self, reason: str) -> Finding:
        assert isinstance(self.func, nn.Module)
        words = f"the compiled module made it. The cause is unknown: {reason}"
        for name, weight in self.func.named_parameters():
            if not all(map(is_finite, floats(weight))):
                return Finding("unknown", f"{words}. Its weight {name} is not finite")
        return Finding("unknown", words)

    def _twin(self) -> nn.Module:
        module = self.func
        assert isinstance(module, nn.Module)
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise CannotReplay("TorchScript keeps no eager version to compare with")
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            raise CannotReplay("running it again without compilation might add a collective")
        is_plain = all(isinstance(x, _PLAIN) for x in self.arguments)
        if self.is_sharded or any(
            local(w) is not w for w in (*module.parameters(), *module.buffers())
        ):
            raise CannotReplay("it has tensors of a special kind, so it was not run again")
        if not is_plain:
            raise CannotReplay("it takes an object, such as a cache, that a second run may change")
        module = module._modules.get("_orig_mod") or module
        try:
            with torch.inference_mode(False):
                twin = copy.deepcopy(module, {id(w): w for w in module.parameters()})
        except Exception as error:  # whatever the module's own copying raises
            raise CannotReplay(f"it cannot be copied, to be run eagerly ({error!r:.80})") from None
        for part in twin.modules():
            if (
                _is_compiled_function(vars(part).get("forward"))
                and "_orig_mod" not in part._modules
            ):
                del part.forward  # it is bound to the original
        return twin

    def _run(self, twin: nn.Module, edit: Edit) -> Tensor:
        def copied(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return (edit(x) if x.dtype in FLOATS else x).clone()

        devices = {x.device for x in [*self.operands, *twin.parameters()] if not x.is_cpu}
        kind = next(iter(devices)).type if devices else "cuda"
        with (
            torch._C._EnableTorchFunction(),  # for the watch of the copy
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng(devices, device_type=kind),
            torch.compiler.set_stance("force_eager"),
        ):
            before = _random_states(devices)
            try:
                out = twin(*mapped(self.args, copied), **mapped(self.kwargs, copied))
                result = real(floats(out)[self.which])
            except Exception as error:  # whatever the module's own code raises
                raise CannotReplay(f"without compilation it raises {error!r:.80}") from None
            self.is_random = not all(map(torch.equal, before, _random_states(devices)))
        return result


def _random_states(devices: set[torch.device]) -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in devices)]
