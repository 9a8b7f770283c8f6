"""A failing call as a file, and `llmlab.replay`."""

import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from llmlab.dtypes import dtype_name, parse_dtype
from llmlab.errors import LlmlabError, OutOfMemoryError, UnsupportedError
from llmlab.inspect import archive
from llmlab.inspect.judging import errors
from llmlab.inspect.judging.opcall import (
    op_call,
    op_output,
    states_left,
    with_room_for_state,
    with_strides,
)
from llmlab.inspect.judging.saved_weights import described, repacked
from llmlab.inspect.wording import percent
from llmlab.kernels import registry
from llmlab.kernels.contract.call import OpCall
from llmlab.kernels.formats.packed import Packed
from llmlab.kernels.modes import plain_torch
from llmlab.kernels.ops import KERNEL_OPS
from llmlab.kernels.ops.top_k import well_formed
from llmlab.kernels.taps import KeepingTap
from llmlab.models.forward.calling import call_kernel
from llmlab.models.program.events import Batch, Call
from llmlab.models.program.program import choice_refusal
from llmlab.nodes.travel import Staying
from llmlab.passing import Checked
from llmlab.placement.devices import parse_device
from llmlab.placement.memory import HOST, Memory, reporting_no_memory

_LONGEST_STRIDE = 2**40


@dataclass(frozen=True)
class Case(Staying):
    """A copy of what a kernel was given, which outlives the pass. Make it with `of` or `copy`."""

    call: OpCall  # its weights have only the experts that were chosen, in order
    strides: Mapping[str, tuple[int, ...]]  # by argument
    idle: Tensor | None
    n_experts: int = 0  # that its weights had, if they have an axis of experts

    @staticmethod
    def of(call: Call, batch: Batch) -> "Case | None":
        """`None` where no kernel ran."""
        call = call.with_all_keys()
        found = op_call(call)
        if found.op not in KERNEL_OPS:
            return None
        given = (call.reported["scores"],) if found.op == "softmax" else call.args
        named = zip(KERNEL_OPS[found.op].arguments, given, strict=True)
        strides = {name: arg.stride() for name, arg in named if isinstance(arg, Tensor)}
        return Case.copy(found, strides, batch.idle)

    @staticmethod
    def copy(call: OpCall, strides: Mapping[str, tuple[int, ...]], idle: Tensor | None) -> "Case":
        n_experts = 0
        if call.op == "expert_linear":
            used, n_experts = call.args[1].unique().long(), len(call.args[2])
            call = _with_each_weight(call, lambda weight: weight[used])
        call = with_room_for_state(call.whole().mapped(HOST.take), HOST.take)
        for index in KERNEL_OPS[call.op].places("output"):  # the kernel has filled it since
            call.args[index].zero_()
        return Case(call, strides, idle, n_experts)

    def save(self, path: archive.PathLike, site: str, backend: str | None, verdict: str) -> None:
        def spread(weight: Tensor) -> Tensor:
            """The experts keep their numbers, since a kernel's fault may depend on those."""
            whole = weight.new_zeros((self.n_experts, *weight.shape[1:]))
            return whole.index_copy_(0, self.call.args[1].unique().long(), weight)

        call = _with_each_weight(self.call, spread) if self.n_experts else self.call
        values = dict(zip(KERNEL_OPS[call.op].arguments, call.args, strict=True)) | dict(
            call.options
        )
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        packed = {name: value for name, value in values.items() if isinstance(value, Packed)}
        for name, weight in packed.items():
            tensors |= {name: weight.widened(), f"packed_{name}": weight.data}
        like = torch.empty(KERNEL_OPS[call.op].shape_for(call.args), device="meta")
        document = {
            "op": call.op,
            "dtype": dtype_name(call.dtype),
            "site": site,
            "backend": backend,
            "verdict": verdict,
            "values": {name: value for name, value in values.items() if name not in tensors},
            "strides": self.strides,
            "versions": archive.library_versions(),
        }
        if packed:
            document["formats"] = {name: described(each.format) for name, each in packed.items()}
        tensors["expected"] = errors.expected(call, like)
        for index in KERNEL_OPS[call.op].places("carried"):
            state = errors.truth(replace(call, result="state"), slice(None)).value
            tensors["expected_state"] = state.reshape(call.args[index].shape)
        if self.idle is not None:
            tensors["idle"] = self.idle
        archive.write(path, "call", document, tensors)


def _with_each_weight(call: OpCall, change: Callable[[Tensor], Tensor]) -> OpCall:
    """`change` works on the axis of experts, which a packed weight's bytes have too."""

    def changed(weight: Any) -> Any:
        if not isinstance(weight, Packed):
            return change(weight)
        data = change(weight.data)
        return replace(weight, shape=(len(data), *weight.shape[1:]), data=data)

    weights = [i for i in KERNEL_OPS[call.op].places("weight") if call.args[i] is not None]
    args = (changed(arg) if index in weights else arg for index, arg in enumerate(call.args))
    return replace(call, args=tuple(args))


@dataclass(frozen=True, repr=False)
class Replayed(Checked):
    """A saved call, run on one backend.

    `error` is that of the worst token, and `limit` the most that rounding explains there.
    `expected` is the saved float64 result, and `recorded` the verdict that was saved with it.
    """

    op: str
    backend: str
    device: str
    passed: bool
    error: float
    limit: float
    recorded: str
    output: Tensor = field(compare=False)
    expected: Tensor = field(compare=False)
    _sentence: str

    def _verdict(self) -> str:
        return self._sentence

    def __repr__(self) -> str:
        return self._sentence

    def _repr_html_(self) -> str:
        sentence, recorded = html.escape(self._sentence), html.escape(self.recorded)
        return f"<p><b>{sentence}</b></p><p>Saved from: {recorded}</p>"


@reporting_no_memory("this call", "Choose a larger device.")
def replay(path: archive.PathLike, backend: str = "eager", *, device: object = "cpu") -> Replayed:
    """Run a saved call on a backend's kernel, and judge the result. It needs no model.

    llmlab.compare(model, prompt).first.save("call.safetensors")
    llmlab.replay("call.safetensors", "mine").passed
    """
    with archive.reading(path, "call") as (document, tensors):
        op, values = document["op"], document["values"] | tensors
        for name, format in document.get("formats", {}).items():
            values[name] = repacked(format, tensors[f"packed_{name}"], tensors[name])
        args = tuple(values[name] for name in KERNEL_OPS[op].arguments)
        options = {name: values[name] for name in KERNEL_OPS[op].options if name in values}
        call = OpCall(op, args, options, parse_dtype(document["dtype"]))
        strides, expected, idle = document["strides"], tensors["expected"], tensors.get("idle")
        site, recorded = str(document["site"]), str(document["verdict"])
        _check_strides(strides, tensors)
        _check_call(call, expected, idle)

    memory = parse_device(device).compute
    if memory.node:
        raise LlmlabError(
            f"replay runs on this machine, and {memory.label} is on another. Copy the file there."
        )
    memory.check_present()
    needs = KERNEL_OPS[op].needs(options, call.dtype, args[0].shape[-1])
    kernels = registry.candidates(op, backend)
    refusals = [
        memory.refusal(op, call.dtype)
        or choice_refusal(k, backend, memory.torch_device, call.dtype, needs)
        for k in kernels
    ]
    if None not in refusals:
        raise UnsupportedError(
            f"{backend} cannot replay this {op} call: {refusals[-1]}. Choose another backend or "
            "device.",
            op,
        )
    kernel = kernels[refusals.index(None)]

    def placed(name: str, value: Any) -> Any:
        if isinstance(value, Packed):
            return replace(value, data=memory.take(value.data))
        if not isinstance(value, Tensor):
            return value
        return _laid_out(value, strides.get(name, value.stride()), memory)

    tap = KeepingTap()
    given = {name: placed(name, value) for name, value in options.items()} | {"tap": tap}
    with plain_torch():
        inputs = tuple(map(placed, KERNEL_OPS[op].arguments, args))
        output = op_output(call, call_kernel(kernel, site, memory, inputs, given)).clone()

    call = replace(call, args=kernel.rounded(call.args))
    results, earlier = [], dict[str, Tensor]()
    for result, value in (*tap.found.items(), ("z", output)):
        results.append(errors.judge(replace(call, result=result, reported=dict(earlier)), value))
        earlier[result] = value
    for result, value in states_left(op, inputs).items():
        found = errors.judge(replace(call, result=result), value)
        results.append(found.at_last_of(output.shape[-2]))
        earlier[result] = value
    excess = torch.stack([r.excess if idle is None else r.excess.where(~idle, 0) for r in results])
    worst, row, token = map(int, torch.unravel_index(excess.argmax(), excess.shape))
    own, limit = (float(x[row, token]) for x in results[worst][:2])

    passed = bool(excess.max() <= 1)
    name = list(earlier)[worst]
    if op == "top_k" and passed:
        words = "passes: rounding can lead to every token's choice"
    elif op == "top_k":
        words = f"fails: rounding cannot lead to the experts that token {token} was given"
    elif not passed:
        where = f" in {name}" if tap.found else " in the state that it leaves" * (name == "state")
        size = f"off by {percent(own)}" if own < torch.inf else "not finite"
        words = f"fails: token {token} is {size}{where}, and rounding explains {percent(limit)}"
    elif expected.isfinite().all():
        words = f"passes: off by {percent(own)}, and rounding explains {percent(limit)}"
    else:
        words = "is not at fault: the true result is not finite either"
    sentence = f"{kernel.backend}'s {op} on {memory.label} {words}"
    return Replayed(
        op, kernel.backend, memory.name, passed, own, limit, recorded, output, expected, sentence
    )


def _laid_out(tensor: Tensor, strides: Sequence[int], memory: Memory) -> Tensor:
    """A copy in `memory` with these strides. A stride of 0 repeats one slice, as `expand` does."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    if span * tensor.itemsize > memory.available():
        raise OutOfMemoryError(
            f"The saved strides {list(strides)} spread a tensor over more memory than "
            f"{memory.label} has free."
        )
    once = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    copy = with_strides(once, tuple(strides), memory.torch_device).expand(tensor.shape)
    kept = copy.cpu()
    if not ((kept == tensor) | (kept.isnan() & tensor.isnan())).all():
        raise LlmlabError(
            f"This saved call is damaged: with the strides {list(strides)}, different values would "
            "share an address. Save it again."
        )
    return memory.claim(copy)


def _check_strides(strides: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    for name, layout in strides.items():
        whole = all(type(stride) is int and 0 <= stride < _LONGEST_STRIDE for stride in layout)
        if not whole or len(layout) != tensors[name].ndim:
            raise ValueError(f"{name} cannot have the strides {layout!r:.80}")


def _check_call(call: OpCall, expected: Tensor, idle: Tensor | None) -> None:
    """Raises if the arguments do not fit each other, so that no kernel is blamed for that."""
    definition = KERNEL_OPS[call.op]
    shape = tuple(definition.shape_for(call.args))
    if expected.shape != shape or 0 in shape:
        raise ValueError(f"its result has the shape {list(expected.shape)}, not {list(shape)}")
    if idle is not None and (idle.dtype, idle.shape) != (torch.bool, (shape[0], shape[-2])):
        raise ValueError("idle is not a mask of its tokens")
    if "chosen" in definition.arguments:
        named = dict(zip(definition.arguments, call.args, strict=True))
        n_experts = len(named["weight"]) if "weight" in named else named["logits"].shape[-1]
        if not well_formed(named["chosen"], n_experts).all():
            raise ValueError(f"chosen has a value that is not one of its {n_experts} experts")
    if definition.state_shape:
        state = definition.state_shape(
            list(map(definition.shape_of, definition.arguments, call.args))
        )
        given = (call.args[index] for index in definition.places("carried", "next"))
        if any((each.dtype, each.shape) != (torch.float32, state) for each in given):
            raise ValueError(f"its states are not float32 of the shape {list(state)}")
    with plain_torch():
        first_token = definition.plain(call, slice(0, 1))
    if first_token.shape != (*shape[:-2], 1, shape[-1]):
        raise ValueError("the shapes of its arguments do not fit each other")
