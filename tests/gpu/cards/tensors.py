"""Tensors that PyTorch takes for CUDA's, and that hold their values on the CPU."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")
_INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
_NO_KERNEL = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view)
_READS = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten.is_nonzero)


class OnCard(torch.Tensor):
    @staticmethod
    def __new__(cls, values, device):
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                values.shape,
                strides=values.stride(),
                storage_offset=values.storage_offset(),
                dtype=values.dtype,
                device=device,
            )
        tensor.held = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Driver.active.dispatch(func, args, kwargs or {})

    def data_ptr(self):
        return self.held.data_ptr()

    def numpy(self, **_):
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        pass

    def __repr__(self):
        return f"OnCard({self.held}, {self.device})"


def unwrap(tree):
    return tree_map_only(OnCard, lambda tensor: tensor.held, tree)


class Driver:
    """Runs ops as CUDA would allow them, and counts them, and the waits that they cause."""

    active = None

    def __init__(self):
        self.ops, self.waits = Counter(), 0
        self.in_flight = {}  # by device: what a wait will complete
        self.fault = None  # after an illegal access, every call raises this

    @contextmanager
    def counting(self):
        self.ops, self.waits = Counter(), 0
        yield self

    def wait(self, device):
        self.check()
        self.waits += 1
        with _disable_current_modes():
            for finish in self.in_flight.pop(device, []):
                finish()

    def later(self, device, finish):
        self.in_flight.setdefault(device, []).append(finish)

    def check(self):
        if self.fault:
            raise RuntimeError(f"CUDA error: {self.fault}")

    def launch(self, name, work=lambda: None):
        self.check()
        self.ops[name] += 1
        with _disable_current_modes():
            work()

    def dispatch(self, func, args, kwargs):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        cards = list(dict.fromkeys(t.device for t in tensors if isinstance(t, OnCard)))
        asked = kwargs.get("device")
        if asked is not None and asked.type == "cuda":
            asked = torch.device("cuda", asked.index or 0)
        elif not cards:
            return func(*args, **kwargs)
        self.check()
        packet, target = func.overloadpacket, asked or cards[0]
        inner_args, inner_kwargs = unwrap((args, kwargs | ({"device": CPU} if asked else {})))
        if packet is aten._softmax and args[2]:  # half to float, which only CUDA has
            inner_args = inner_args[0].float(), args[1], False

        if packet in (aten.copy_, aten._to_copy):
            source = args[1] if packet is aten.copy_ else args[0]
            target = args[0].device if packet is aten.copy_ else target
            if CPU in (source.device, target) and source.ndim + (target == CPU):
                inner_kwargs.pop("pin_memory", None)
                return self._across_the_bus(func, args, inner_args, inner_kwargs, source, target)
        else:
            _refuse_mixed(func, args, tensors)
        by_mask = packet is aten.index and any(t.dtype == torch.bool for t in tensors[1:])
        if packet in _READS or by_mask:
            self.wait(cards[0])

        out = func(*inner_args, **inner_kwargs)
        if not func.is_view and packet not in _NO_KERNEL:
            for _ in range(_launches_of_cat(inner_args[0], out) if packet is aten.cat else 1):
                self.launch(packet.__name__)
        if target == CPU:
            return out
        given = {id(t.held): t for t in tensors if isinstance(t, OnCard)}
        same = {} if func.is_view else given
        return tree_map_only(
            torch.Tensor, lambda t: same[id(t)] if id(t) in same else OnCard(t, target), out
        )

    def _across_the_bus(self, func, args, inner_args, inner_kwargs, source, target):
        in_place = func.overloadpacket is aten.copy_
        non_blocking = any(args[2:3]) if in_place else inner_kwargs.get("non_blocking")
        card = source.device if target == CPU else target
        self.launch("memcpy")
        if not non_blocking or (in_place and target == CPU):  # ordinary RAM always waits
            self.wait(card)
        out = func(*inner_args, **inner_kwargs)
        if in_place:
            return args[0]
        if target != CPU:
            return OnCard(out, target)
        if non_blocking:  # nonsense, until someone waits
            values = out.clone()
            out.untyped_storage().fill_(0xFF)
            self.later(card, lambda: out.copy_(values))
        return out


class Factories(TorchDispatchMode):
    """Also shows the driver the calls that take no tensor on a card, such as `torch.empty`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if Driver.active is None:  # a thread has outlived its test
            return func(*args, **(kwargs or {}))
        return Driver.active.dispatch(func, args, kwargs or {})


def _launches_of_cat(inputs, out):
    """PyTorch copies each input on its own, unless its one kernel for them all applies."""
    spans = (
        sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
        for t in (*inputs, out)
    )
    batched = (
        out.ndim <= 4
        and all(t.dtype == out.dtype for t in inputs)
        and all(span < 2**31 - 1 for span in spans)
        and any(suggest_memory_format(t) == torch.contiguous_format for t in inputs)
    )
    return -(-len(inputs) // 64) if batched else len(inputs)


def _refuse_mixed(func, args, tensors):
    """A scalar on the CPU may join in, and so may indices."""
    indices = tree_leaves(args[1]) if func.overloadpacket in _INDEXING else []
    devices = {
        t.device
        for t in tensors
        if isinstance(t, OnCard) or (t.ndim and not any(t is index for index in indices))
    }
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device: {func} got {devices}")
