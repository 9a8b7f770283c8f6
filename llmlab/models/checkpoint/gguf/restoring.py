"""Undoes what the converter does to a tensor's values, so that they are read as they were trained.

It adds 1 to the norm weights of the families that do so at run time, stores `-exp(A_log)`, and
puts Qwen3.5's value heads in another order. It also adds and drops axes of length one.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from llmlab.models.architecture.outline import outline_of
from llmlab.models.architecture.param import Param, Params
from llmlab.models.architecture.spec import DeltaRule, Spec
from llmlab.models.checkpoint.gguf.file import GgufFile, Step

# The delta rule's sites that have an axis of value heads.
BY_VALUE_HEAD = frozenset(
    f"delta.{site}"
    for site in ("v", "conv_v", "z", "b", "beta", "a", "dt", "decay", "y", "norm", "gated")
)


def restore(files: Mapping[str, GgufFile], spec: Spec, params: Params, *, tiled: bool) -> None:
    """Tell the files how to read each tensor. One of the wrong shape is left, to be refused."""
    for unit, own in params.items():
        nodes = outline_of(spec, unit).nodes.values()
        readers = {role: node for node in nodes for role in node.weights.values()}
        mixer = spec.blocks[unit].mixer if isinstance(unit, int) else None
        for role, param in own.items():
            file = files.get(param.name)
            if file is None or not _reshaped(file, param, role):
                continue
            steps: list[Step] = []
            if role in readers and (offset := readers[role].options.get("offset")):
                steps.append(partial(torch.sub, other=offset))
            if role.endswith(".decay.weight"):
                steps.append(_log_rate)
            if tiled and isinstance(mixer, DeltaRule) and mixer.n_heads != mixer.n_key_heads:
                steps += _untiling(mixer, role, param)
            if steps:
                file.steps.setdefault(param.name, []).extend(steps)


def head_order(rule: DeltaRule) -> Tensor:
    """For each value head, its place in a file whose head j has the key head j mod their count."""
    return torch.arange(rule.n_heads, device="cpu").view(-1, rule.n_key_heads).T.flatten()


def _reshaped(file: GgufFile, param: Param, role: str) -> bool:
    """Whether the tensor now has the shape that `param` expects."""
    have, want = file.entries[param.name].shape, param.stored_shape
    by_group = role == "mamba.norm.weight" and math.prod(have) == math.prod(want)
    if have != want and (by_group or [n for n in have if n > 1] == [n for n in want if n > 1]):
        file.reshape(param.name, want)
    return file.entries[param.name].shape == want


def _log_rate(stored: Tensor) -> Tensor:
    """A rate that is not negative becomes NaN, which a trace reports."""
    return stored.double().neg().log().to(stored.dtype)


def _untiling(rule: DeltaRule, role: str, param: Param) -> Iterator[Step]:
    if role == "attn_out.weight":
        yield partial(_in_order, axis=1, start=0, size=param.shape[1], order=head_order(rule))
    elif role.removesuffix(".weight") in BY_VALUE_HEAD - {"delta.norm"}:  # all heads share that
        _, start, size = param.part or (1, 0, param.shape[0])
        yield partial(_in_order, axis=0, start=start, size=size, order=head_order(rule))


def _in_order(stored: Tensor, *, axis: int, start: int, size: int, order: Tensor) -> Tensor:
    """With the heads that lie in `size` rows or columns from `start` put in this order."""
    index = torch.arange(stored.shape[axis], device="cpu")
    index[start : start + size] = index[start : start + size].view(len(order), -1)[order].flatten()
    return stored.index_select(axis, index)
