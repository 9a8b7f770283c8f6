"""`llmlab.watch`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from llmlab.dtypes import dtype_name
from llmlab.errors import LlmlabError
from llmlab.inspect.watching.record import Log
from llmlab.inspect.watching.result import Watch
from llmlab.inspect.watching.tensors import local
from llmlab.inspect.watching.watcher import Watcher
from llmlab.models.model import Model


@contextmanager
def watch(module: nn.Module, *, backward: bool = False) -> Iterator[Watch]:
    """Onsets and statistics for any `torch.nn.Module`, at the level of PyTorch's ops.

        with llmlab.watch(their_model) as run:
            their_model.generate(**inputs, max_new_tokens=16)
        run.onset, run.plot()

    Each outermost call of the module, or of a part of it, is a step. With `backward=True` it also
    covers the backward passes and optimiser steps inside the block. Results and gradients do not
    change, and nothing stays attached after the block.
    """
    if not isinstance(module, nn.Module):
        hint = (
            "use llmlab.trace" if isinstance(module, Model) else "for a pipeline, give its .model"
        )
        raise LlmlabError(f"watch takes a torch.nn.Module, not a {type(module).__name__}: {hint}.")
    if not isinstance(backward, bool):
        raise LlmlabError(f"backward is True or False, not {backward!r:.80}.")
    log = Log(str(getattr(module, "name_or_path", "") or type(module).__name__), backward)
    sizes: Counter[str] = Counter()
    for weight in module.parameters():
        if not nn.parameter.is_lazy(weight):
            held = weight if (shard := local(weight)) is None else shard
            sizes[str(weight.device)] += held.numel() * held.itemsize
    log.weights = dict(sizes)
    log.dtypes = list(dict.fromkeys(dtype_name(weight.dtype) for weight in module.parameters()))
    with Watcher(module, log).attached():
        yield Watch(log)
