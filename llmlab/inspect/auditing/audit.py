"""`llmlab.audit`."""

import os
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from llmlab.dtypes import is_auto, parse_dtype
from llmlab.errors import LlmlabError
from llmlab.inspect.auditing import weights
from llmlab.inspect.auditing.problems import WeightProblem, empty_experts, problems
from llmlab.inspect.auditing.result import Audit
from llmlab.inspect.watching import masks
from llmlab.inspect.watching.tensors import bounds, real
from llmlab.models.model import Model
from llmlab.progress import progress_line


def audit(
    source: Model | nn.Module | str | os.PathLike[str], *, dtype: str | torch.dtype = "auto"
) -> Audit:
    """Find weights that are not finite, that overflow or underflow in `dtype`, or are all zero.

        llmlab.audit("EleutherAI/pythia-160m", dtype="float16").problems

    `source` is a model, any PyTorch module, or a checkpoint of any family. It reads one tensor at a
    time. `"auto"` is the dtype that each tensor runs in, or the config's. What `model.weights` has
    set is checked in place of the checkpoint's. A quantised weight is checked widened, and so are
    its scales.
    """
    chosen = () if is_auto(dtype) else (parse_dtype(dtype),)
    if isinstance(source, Model):
        title, tensors = weights.of_model(source)
    elif isinstance(source, nn.Module):
        title, tensors = weights.of_module(source)
    elif isinstance(source, str | os.PathLike):
        title, tensors = weights.of_checkpoint(source, find_dtype=not chosen)
    else:
        raise LlmlabError(
            f"audit takes a model, a torch.nn.Module or a checkpoint, not {source!r:.80}."
        )
    readable = {name: weight for name, weight in tensors.items() if weight.read}
    found: list[WeightProblem] = []
    with progress_line("audit", " tensors", total=len(readable)) as tick:
        for name, weight in readable.items():
            tick(name)
            if weight.read and (tensor := weight.read()).numel():
                check = _of_buffer if weight.is_buffer else problems
                found += check(name, tensor, chosen or weight.dtypes)
                found += empty_experts(name, tensor) if weight.is_stack else ()
    found.sort(key=lambda p: p.problem == "all zero")  # those can be meant
    # A buffer of integers, such as position ids, holds nothing to judge.
    unread = tuple(name for name, w in tensors.items() if not w.read and not w.is_buffer)
    return Audit(title, len(readable), tuple(found), unread)


def _of_buffer(
    name: str, tensor: Tensor, dtypes: Collection[torch.dtype]
) -> Iterator[WeightProblem]:
    """A mask is no problem, and nor are zeros."""
    low, high = bounds(tensor)
    if masks.is_constant(low) and (low == high or masks.by_looks(real(tensor), low) is not None):
        tensor = real(tensor).masked_fill(real(tensor) == low, 0)
    return (p for p in problems(name, tensor, dtypes) if p.problem != "all zero" or p.dtype)
