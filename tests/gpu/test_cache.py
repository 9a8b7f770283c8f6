"""The KV cache on a card, where it has another order in memory and is written by `cat`."""

import pytest
import torch

from llmlab.models.architecture.outline import CacheShape
from llmlab.models.forward import state
from llmlab.models.forward.state import KVCache
from llmlab.placement.memory import HOST, Memory


@pytest.fixture(autouse=True)
def small_buffers(monkeypatch):
    monkeypatch.setattr(state, "_FIRST_CAPACITY", 4)


def passes(counts):
    """Each pass's past, and its keys and values. Only the values are transposed, as in a model."""
    generator, past = torch.Generator().manual_seed(0), 0
    for count in counts:
        k, v = torch.randn(2, 2, count, 3, 8, generator=generator).half().transpose(2, 3)
        yield past, k.contiguous(), v
        past += count


def extended(cache, memory, past, k, v, setting=None):
    seen = cache.extend(k.to(memory.name), v.to(memory.name), memory, past, setting)
    cache.commit()
    return torch.stack(seen).cpu()


@pytest.mark.parametrize(
    ("window", "planes", "setting"),
    [(None, 2, None), (3, 2, None), (16, 2, None), (None, 1, None), (16, 2, "q4_0")],
)
def test_it_gives_what_the_cpus_does(gpu_pair, window, planes, setting):
    here, there = (KVCache(CacheShape(3, 8, window, planes), 99) for _ in range(2))
    first, second = map(Memory, gpu_pair)
    places = [*[first] * 10, second, second, HOST, *[first] * 7]
    for memory, given in zip(places, passes([5, *[1] * 15, 9, 1, 1, 1]), strict=True):
        expected = extended(here, HOST, *given, setting)
        assert torch.equal(extended(there, memory, *given, setting), expected)
        assert there.nbytes == here.nbytes
        [buffer] = there.tensors.values()
        assert (buffer if memory == HOST else buffer.movedim(3, 0)).is_contiguous()


def test_it_takes_a_contiguous_copy_of_its_buffer(gpu_pair):
    here, there = (KVCache(CacheShape(3, 8, None, 2), 99) for _ in range(2))
    memory = Memory(gpu_pair[0])
    for given in passes([2, 1, 1, 1, 1]):
        assert torch.equal(extended(there, memory, *given), extended(here, HOST, *given))
        there.tensors = {name: memory.take(x) for name, x in there.tensors.items()}


@pytest.mark.parametrize("window", [None, 3, 16])
def test_a_pass_is_one_op_even_when_the_buffer_is_full(cards, window):
    cache, memory, buffers = KVCache(CacheShape(3, 8, window, 2), 99), Memory("cuda:0"), []
    for past, *planes in passes([5, *[1] * 20]):
        k, v = (x.to("cuda:0") for x in planes)
        with cards.counting():
            cache.extend(k, v, memory, past)
        assert (cards.ops, cards.waits) == ({"cat": 1}, 0)
        cache.commit()
        buffers.append(cache.tensors["kv"])
    assert len(set(map(id, buffers))) > 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("window", [None, 3])
def test_a_pass_is_one_launch_on_a_real_card(window):
    cache, memory = KVCache(CacheShape(3, 8, window, 2), 99), Memory("cuda:0")
    given = [(past, k.cuda(), v.cuda()) for past, k, v in passes([5, *[1] * 20])]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for past, k, v in given:
            cache.extend(k, v, memory, past)
            cache.commit()
        memory.synchronize()
    cuda = torch.autograd.DeviceType.CUDA
    launched = [event.name for event in profile.events() if event.device_type == cuda]
    assert ["CatArrayBatchedCopy" in name for name in launched] == [True] * len(given), launched
