"""The sites inside attention, which transformers computes in functions and not in modules."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.spec import Attention, LatentAttention, Spec

_SDPA = torch._C._nn.scaled_dot_product_attention  # itself, even if `functional` is patched
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_LENGTH_TOLERANCE = 0.02  # of a head's length: several roundings in bfloat16, and below any scale


class AttentionMode(TorchFunctionMode):
    """Reports what one attention call gives to its product of queries and keys.

    It reports `"queries"` and `"keys"`, and for unfused attention `"attn.qk"` and `"attn.pattern"`.
    """

    def __init__(self, report: Callable[[str, Tensor], None]) -> None:
        super().__init__()
        self._report = report
        self._products = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            return out
        if func is _SDPA:
            named = dict(zip(("query", "key"), args, strict=False)) | kwargs
            self._report("queries", named["query"])
            self._report("keys", named["key"])
        elif func in _PRODUCTS and len(args) == 2 and args[0].ndim == args[1].ndim == 4:
            self._products += 1
            if self._products != 2:  # the second is with the values; a third makes all ambiguous
                self._report("queries", args[0])
                self._report("keys", args[1].mT)
                self._report("attn.qk", out)
        elif func in _SOFTMAXES:
            self._report("attn.pattern", out)
        return out


def inner_sites(
    spec: Spec, block: int, seen: Mapping[str, Tensor], *, first: bool
) -> dict[str, Tensor]:
    """The sites that one pass has shown beyond doubt. `seen` has the block's tensors by local name.

    Besides sites, it may have what `AttentionMode` reports, what was given to the cache as
    `"cached"` and `"cached values"`, and a norm's tensors as, say, `"attn.q_norm.in"` and `".out"`.
    """
    found = dict(seen)
    for x in "qk":
        if (normed := _normed(found, x)) is not None:
            found[f"attn.{x}_norm"] = normed
    attn = spec.blocks[block].mixer
    if isinstance(attn, LatentAttention):
        return _of_latent(attn, found)
    if not isinstance(attn, Attention):
        return found
    if attn.v_norm and "cached values" in found:
        found["attn.v_norm"] = found["cached values"]
    q, k = (found.get(f"attn.{x}_norm" if attn.qk_norm else f"attn.{x}") for x in "qk")
    rotary = attn.rotary
    queries = _as_queries(found.get("queries"), q, rotary)
    multiplied = _unrepeated(found.get("keys"), attn.n_kv_heads)
    # Without a cache, the product's last keys are this pass's only if there are no earlier ones.
    keys = found.get("cached", multiplied if first else None)
    if keys is None or k is None or keys.shape != k.shape or _rescaled(keys, k, rotary):
        keys = None
    if rotary and queries is not None:
        found["attn.rot_q"] = queries
    if rotary and keys is not None:
        found["attn.rot_k"] = keys
    if queries is None or keys is None or multiplied is None or not _same(keys, multiplied):
        found.pop("attn.qk", None)  # the product may be of scaled or rearranged operands
    return found


def _of_latent(attn: LatentAttention, found: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers makes each head's keys, where llmlab does not. The rotated parts are the same.

    It caches the latent as the keys, and the rotated key that all heads share as the values.
    """
    found.pop("attn.qk", None)  # nothing shows whether its operands were scaled
    queries, dims = found.get("queries"), attn.rotary.dims
    given = {
        "q": None if queries is None else queries[..., -dims:],
        "k": found.get("cached values"),
    }
    for x, rotated in given.items():
        if (rotated := _as_queries(rotated, found.get(f"attn.{x}_pos"), attn.rotary)) is not None:
            found[f"attn.rot_{x}"] = rotated
    return found


def restore_pairs(sites: dict[str, Tensor], spec: Spec, block: int) -> None:
    """DeepSeek V3's code rotates neighbouring channels, and then sorts them into two halves.

    A rotation keeps each pair's length, which shows whether that was done.
    """
    attn = spec.blocks[block].mixer
    if not isinstance(attn, LatentAttention) or not attn.rotary.interleaved:
        return
    for x in "qk":
        name = f"blocks.{block}.attn.rot_{x}"
        if name in sites and (before := sites.get(f"blocks.{block}.attn.{x}_pos")) is not None:
            paired = torch.stack(sites[name].chunk(2, -1), -1).flatten(-2)
            lengths = (
                each.float().unflatten(-1, (-1, 2)).norm(dim=-1) for each in (paired, before)
            )
            ratios = torch.div(*lengths).nan_to_num(0.0, 0.0)
            usual = ratios.median()
            if (ratios - usual).abs().median() <= _LENGTH_TOLERANCE * usual:
                sites[name] = paired


def drop_unrotated_keys(sites: dict[str, Tensor], spec: Spec, block: int) -> None:
    """Some patches cache keys before rotary, and rotate them later. Those are not `rot_k`."""
    attn = spec.blocks[block].attention
    normed = "_pos" if attn is None else "_norm" if attn.qk_norm else ""

    def unrotated(x: str) -> bool:
        before = sites.get(f"blocks.{block}.attn.{x}{normed}")
        after = sites.get(f"blocks.{block}.attn.rot_{x}")
        return before is not None and after is not None and _same(before, after)

    if unrotated("k") and not unrotated("q"):
        del sites[f"blocks.{block}.attn.rot_k"]


def _normed(seen: Mapping[str, Tensor], x: str) -> Tensor | None:
    """The output of q's or k's norm. Families order its axes differently, which its input shows."""
    name = f"attn.{x}"
    if not {name, f"{name}_norm.in", f"{name}_norm.out"} <= seen.keys():
        return None
    projected, given, out = seen[name], seen[f"{name}_norm.in"], seen[f"{name}_norm.out"]
    if given.shape != out.shape or given.numel() != projected.numel():
        return None
    if _same(given, projected):
        return out
    by_token = projected.transpose(1, 2)
    if _same(given.reshape(by_token.shape), by_token):
        return out.reshape(by_token.shape).transpose(1, 2)
    return None


def _as_queries(given: Tensor | None, q: Tensor | None, rotary: Rotary | None) -> Tensor | None:
    if given is None or q is None or given.ndim != 4:
        return None
    if q.shape[2] == 1 and given.numel() == q.numel() and given.shape[-1] == q.shape[-1]:
        given = given.reshape(q.shape)  # one token's heads may be grouped by their KV head
    return given if given.shape == q.shape and not _rescaled(given, q, rotary) else None


def _unrepeated(keys: Tensor | None, kv_heads: int) -> Tensor | None:
    if keys is None or keys.ndim != 4 or keys.shape[1] % kv_heads:
        return None
    groups = keys.unflatten(1, (kv_heads, -1))
    return groups[:, :, 0] if _same(groups, groups[:, :, :1].expand_as(groups)) else None


def _rescaled(after: Tensor, before: Tensor, rotary: Rotary | None) -> bool:
    """Whether all heads grew by one factor, as when attention's scale is applied early.

    A rotation keeps each length, apart from its amplitude. A faulty one changes them unevenly.
    """
    dims = rotary.dims if rotary else None
    ratios = after[..., :dims].float().norm(dim=-1) / before[..., :dims].float().norm(dim=-1)
    ratios = ratios[ratios.isfinite()]
    if len(ratios) < 4:  # so few can agree by chance
        return False
    factor = ratios.median().item()
    even = bool(((ratios - factor).abs() <= _LENGTH_TOLERANCE * factor).all())
    expected = (1.0, rotary.amplitude if rotary else 1.0)
    return even and all(abs(factor / each - 1) > _LENGTH_TOLERANCE for each in expected)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
