"""The planner's bound on working memory, against the tensors that a real pass has alive."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import llmlab
from llmlab.models.model import engine_of
from llmlab.models.planning.needs import unit_needs
from tests.support import EVERY_FEATURE, random_ids, tiny


class Peak(TorchDispatchMode):
    """The most bytes at once in the storages that PyTorch's ops have made."""

    def __init__(self):
        super().__init__()
        self.live, self.most = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        given = {a.untyped_storage().data_ptr() for a in args if isinstance(a, torch.Tensor)}
        if isinstance(out, torch.Tensor) and out.untyped_storage().data_ptr() not in given:
            self.live[out.untyped_storage()] = out.untyped_storage().nbytes()
            self.most = max(self.most, sum(self.live.values()))
        return out


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", EVERY_FEATURE)
def test_the_bound_holds_and_is_not_far_above(layout, dtype):
    model, ids = tiny(layout, dtype=dtype, kernels="eager"), random_ids(1, 200)
    with Peak() as peak:
        llmlab.trace(model, ids)
    plan = llmlab.plan(model.path, memory={"cpu": "1GiB"}, dtype=dtype, context=200)
    assert peak.most <= plan.usage.working["cpu"] <= 3 * peak.most


@pytest.mark.parametrize("tokens", [1, 100])
@pytest.mark.parametrize(
    ("weights", "cache"), [("q5_1", "q8_0"), ("mxfp4", "q4_0"), ("nvfp4", "fp8"), ("fp8", None)]
)
def test_the_bound_holds_with_packed_weights_and_caches(weights, cache, tokens):
    model = tiny(dtype="float16", kernels="eager")
    model.quantize(weights, "embed,head")
    model.quantize(weights, tensors="*attn*")
    model.cast_cache(cache)
    engine = engine_of(model)
    with Peak() as peak:
        model(random_ids(1, tokens))
    needs = unit_needs(engine.spec, engine.store.params, model.settings, tokens, 1, fused=False)
    assert peak.most <= max(need.working for need in needs)
