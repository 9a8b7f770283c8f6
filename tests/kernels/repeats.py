"""Repeats decoding's attention, to show a race between the programs that share a head's keys."""

from contextlib import nullcontext

import torch

from llmlab import kernels
from llmlab.dtypes import DTYPES
from llmlab.inspect.judging.errors import judge
from llmlab.kernels.contract.call import OpCall

# Rows, heads, KV heads, keys and head size. With 70 keys, some splits are empty and finish at once.
SHAPES = [(1, 32, 8, 4096, 128), (1, 4, 1, 1000, 256), (2, 71, 1, 2000, 64), (3, 6, 2, 70, 24)]
SMALL_SHAPES = [(1, 6, 2, 130, 24), (1, 18, 1, 130, 16)]


def unsteady(backend, dtype, device, shapes, repeats):
    """A line for each shape whose result is wrong, or does not have the same bits every time."""
    attention, found = kernels.get("attention", backend), []
    for shape in shapes:
        # They take turns, so what a call finds left in its scratch memory is wrong for it.
        inputs = [_inputs(shape, DTYPES[dtype], seed) for seed in range(2)]
        calls = [OpCall("attention", args, {}, DTYPES[dtype]) for args in inputs]
        inputs = [[x.to(device) for x in args] for args in inputs]
        firsts = [attention(*args) for args in inputs]
        excess = [judge(c, out.cpu()).excess.max() for c, out in zip(calls, firsts, strict=True)]
        if not all(each <= 1 for each in excess):
            found.append(f"{shape}: the first result is wrong")
        elif changed := _changed(attention, inputs, firsts, repeats):
            found.append(f"{shape}: {changed} results differ from the first")
    return found


def _inputs(shape, dtype, seed):
    rows, heads, kv_heads, keys, dim = shape
    generator = torch.Generator().manual_seed(seed)
    q = torch.randn(rows, heads, 1, dim, generator=generator).to(dtype)
    by_token = torch.randn(2, keys, rows, kv_heads, dim, generator=generator).to(dtype)
    return q, *by_token.movedim(1, 3)  # a card's cache has the tokens outermost too


def _changed(attention, inputs, firsts, repeats):
    """On a card two streams run at once, each from a queue that filled while it was held up."""
    device, results = firsts[0].device, []
    streams = [torch.cuda.Stream(device) for _ in range(2)] if device.type == "cuda" else []
    for start in range(0, repeats, 100):
        for stream in streams:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                torch.cuda._sleep(40_000_000)  # cycles
        outs = []
        for repeat in range(start, min(start + 100, repeats)):
            which = (repeat + 1) // 2 % 2  # changes at every call of a stream
            with torch.cuda.stream(streams[repeat % 2]) if streams else nullcontext():
                outs.append((attention(*inputs[which]), firsts[which]))
        for stream in streams:
            stream.synchronize()
        results += [not torch.equal(*pair) for pair in outs]
    return sum(results)
