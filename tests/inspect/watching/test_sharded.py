"""`watch` on a tensor-parallel module, as rank 0 of PyTorch's fake process group."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import llmlab
from tests.inspect.watching.modules import Fn, facts, mlp, watched

pytestmark = pytest.mark.slow


class Network(TorchDispatchMode):
    """Counts the collectives, and damages one."""

    def __init__(self, damaged=None):
        super().__init__()
        self.calls, self.damaged = [], damaged

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented  # a DTensor first turns the op into local ones
        out = func(*args, **(kwargs or {}))
        if "c10d" in str(func) and "reduce" in str(func):
            if len(self.calls) == self.damaged:
                (out if isinstance(out, torch.Tensor) else args[0][0]).view(-1)[-1] = math.nan
            self.calls.append(func)
        return out


@pytest.fixture
def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    net = nn.Sequential(
        *(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)) for _ in "abc")
    )
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    mesh = init_device_mesh("cpu", (2,))
    for block in net:
        parallel.parallelize_module(block, mesh, plan, src_data_rank=None)
    yield net
    dist.destroy_process_group()


@pytest.mark.parametrize("backward", [False, True])
def test_no_collective_is_added(sharded, backward):
    def go():
        with Network() as network:
            out = sharded(torch.ones(1, 2, 4))
            out.sum().backward()
        return network.calls, out.tolist()

    plain = go()
    with llmlab.watch(sharded, backward=backward) as run:
        assert go() == plain
    assert len(plain[0]) == 5
    assert run.onsets == []
    assert run._verdict() == "All finite"
    assert "only this rank's shards" in run.scope


@pytest.mark.parametrize("damaged", range(3))
def test_a_damaged_collective_is_the_onset(sharded, damaged):
    with Network(damaged) as network:
        (onset,) = watched(sharded, torch.ones(1, 2, 4)).onsets
    assert facts(onset) == (f"{damaged}.2", "all_reduce", "unknown")
    assert (onset.token, onset.channel, onset.absorbed, len(network.calls)) == (1, 3, False, 3)


def test_pytorchs_own_count_of_collectives_does_not_change(sharded):
    from torch.distributed.tensor.debug import CommDebugMode

    with llmlab.watch(sharded) as run, CommDebugMode() as counter:
        sharded(torch.ones(1, 2, 4))
    assert (counter.get_total_counts(), run._verdict()) == (3, "All finite")


def test_a_fault_before_a_collective_is_not_blamed_on_it(sharded):
    sharded[1][2].weight.to_local().data[0, 1] = math.nan
    (onset,) = watched(sharded, torch.ones(1, 2, 4)).onsets
    assert facts(onset) == ("1.2", "linear", "weights")


def test_a_collective_that_is_called_directly(sharded):
    net = nn.Sequential(mlp(), Fn(lambda x: dist.all_reduce(x) or x * 2))
    with Network(0) as network, torch.no_grad():
        (onset,) = watched(net, torch.ones(4)).onsets
    assert (*facts(onset), len(network.calls)) == ("1", "all_reduce", "unknown", 1)
