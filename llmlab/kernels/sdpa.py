"""PyTorch's fused attention."""

from contextlib import ExitStack

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakTensorKeyDictionary

from llmlab.kernels import masks
from llmlab.kernels.modes import Pinned
from llmlab.kernels.ops.attention import FUSED_QUERIES, Upcast
from llmlab.kernels.ops.softmax import with_sinks
from llmlab.kernels.registry import built_in

# The masks made from a pass's padding or slopes, which go when that tensor does.
_masks = WeakTensorKeyDictionary()


def _pin_backends(undo: ExitStack) -> None:
    """Not cuDNN, which PyTorch prefers from sm_90 on: it builds a plan for each new key length."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    undo.enter_context(sdpa_kernel(backends))


_CUDA_BACKENDS = Pinned(_pin_backends)


@built_in("attention", "sdpa")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    padding: Tensor | None = None,
    window: int | None = None,
    slopes: Tensor | None = None,
    upcast: Upcast = False,  # always met: the fused kernels keep their scores in float32
    sinks: Tensor | None = None,
) -> Tensor:
    if q.is_cpu and q.element_size() == 2:
        # The half-precision CPU kernel turns an infinite score into finite output.
        wide = attention(
            *(q.float(), k.float(), v.float()),
            scale=scale,
            padding=padding,
            window=window,
            slopes=slopes,
            sinks=sinks,
        )
        return wide.to(q.dtype)

    q, k, v = map(_readable, (q, k, v))
    n_queries, past = q.shape[2], k.shape[2] - q.shape[2]
    if window is not None and window >= k.shape[2]:
        window = None
    if padding is None and slopes is None and sinks is None:
        if n_queries == 1:  # it sees all the keys of its window
            seen = slice(-window if window else 0, None)
            return _restore_nan(_fused(q, k[:, :, seen], v[:, :, seen], None, scale), q, k)
        if past == 0 and window is None and (q.shape[1] == k.shape[1] or _fuses_shared_heads(q)):
            return _restore_nan(_fused(q, k, v, None, scale), q, k)

    def chunk(start: int) -> Tensor:
        queries = q[:, :, start : start + FUSED_QUERIES]
        end = past + start + queries.shape[2]
        keys = range(0 if window is None else max(0, past + start + 1 - window), end)
        seen = k[:, :, keys.start : end], v[:, :, keys.start : end]
        if sinks is not None:  # each is the score of one more key, which is zero, as its value is
            mask = _mask(queries, k.shape[1], keys, padding, window, slopes, sinks)
            longer_k, longer_v = (_readable(functional.pad(x, (0, 0, 0, 1))) for x in seen)
            return _fused(queries, longer_k, longer_v, mask, scale)
        make = _shared_mask if n_queries <= FUSED_QUERIES else _mask
        mask = make(queries, k.shape[1], keys, padding, window, slopes)
        return _fused(queries, *seen, mask, scale)

    if n_queries <= FUSED_QUERIES:
        out = chunk(0)
    else:
        out = torch.empty_like(q)
        for start in range(0, n_queries, FUSED_QUERIES):
            out[:, :, start : start + FUSED_QUERIES] = chunk(start)
    return _restore_nan(out, q, k) if sinks is None else out  # a sink is a finite score


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Without a mask, several queries are causal."""
    fused, causal = functional.scaled_dot_product_attention, mask is None and q.shape[2] > 1
    grouped = q.shape[1] != k.shape[1]
    if not q.is_cuda:
        return fused(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    with _CUDA_BACKENDS:
        if causal:
            return fused(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped)
        return fused(_fold(q, k.shape[1]), k, v, mask, scale=scale).reshape(q.shape)


def _fold(x: Tensor, kv_heads: int) -> Tensor:
    """`[batch, heads, queries, n]` as `[batch, kv_heads, more queries, n]`.

    On CUDA only the flash kernel takes shared KV heads, and it takes no mask and no float32. For
    the rest PyTorch would repeat the cache for each head, and hold all the scores at once.
    """
    return x.reshape(len(x), kv_heads, -1, x.shape[-1])


def _fuses_shared_heads(q: Tensor) -> bool:
    return not q.is_cuda or (q.itemsize == 2 and torch.cuda.get_device_capability(q.device)[0] >= 8)


def _mask(
    q: Tensor,
    kv_heads: int,
    keys: range,
    padding: Tensor | None,
    window: int | None,
    slopes: Tensor | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """What to add to the scores of `q`, whose queries are the last of `keys`."""
    distance = masks.distances(q.shape[2], len(keys), q.device)
    pads = None if padding is None else padding[:, keys.start : keys.stop]
    bias = 0.0 if slopes is None else masks.alibi_bias(distance, slopes)
    mask = torch.where(masks.visible(distance, pads, window), bias, -torch.inf).to(q.dtype)
    if sinks is not None:
        mask = with_sinks(mask.expand(-1, q.shape[1], -1, -1), sinks)
    if not q.is_cuda:
        return mask
    if mask.shape[1] > 1:
        mask = _fold(mask, kv_heads)
    elif q.shape[2] > 1:
        mask = mask.repeat(1, 1, q.shape[1] // kv_heads, 1)
    # PyTorch would copy a mask at every call, unless its rows are a multiple of 16 apart.
    columns = mask.shape[-1]
    return functional.pad(mask, (0, -columns % 16))[..., :columns]


def _shared_mask(
    q: Tensor,
    kv_heads: int,
    keys: range,
    padding: Tensor | None,
    window: int | None,
    slopes: Tensor | None,
) -> Tensor:
    """`_mask`, made once for all the blocks of a pass, which share their padding and slopes."""
    sources = [tensor for tensor in (padding, slopes) if tensor is not None]
    if not sources or any(tensor.is_inference() for tensor in sources):  # those count no writes
        return _mask(q, kv_heads, keys, padding, window, slopes)
    by_window = _masks.setdefault(sources[0], {})
    key = q.shape, q.dtype, kv_heads, keys, [tensor._version for tensor in sources]
    other = slopes if padding is not None else None  # held, so that its identity stays its own
    made_for, made_with, mask = by_window.get(window, (None, None, None))
    if made_for != key or made_with is not other:
        mask = _mask(q, kv_heads, keys, padding, window, slopes)
        by_window[window] = key, other, mask
    assert isinstance(mask, Tensor)
    return mask


def _readable(x: Tensor) -> Tensor:
    """`x`, or a copy of it if the device's fused kernels would misread its layout."""
    if x.is_cuda:
        # They load 16 bytes at a time, and PyTorch does not check that rows start on such a
        # boundary (pytorch#183484). The fault loses the CUDA context. `contiguous` is no cure: it
        # leaves a dense tensor where it is.
        starts = (x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:-1]))
        if x.stride(-1) != 1 or any(start % 16 for start in starts):
            return x.clone(memory_format=torch.contiguous_format)
    return x.contiguous() if x.is_mps else x  # permuted batches come out wrong (pytorch#181133)


def _restore_nan(out: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """PyTorch takes a row with no finite score for a fully masked one, and returns zeros.

    No row here is fully masked, since a query sees its own key. So a row of zeros whose score for
    that key is not finite is a NaN that was hidden. Such rows are replaced by zero times that
    score, which changes only those.
    """
    if out.is_cpu and out[..., 0].all():  # no row of zeros; on a GPU, asking would mean waiting
        return out
    own_keys = k[:, :, None, k.shape[2] - q.shape[2] :]  # [batch, kv_heads, 1, queries, dim]
    queries = q.unflatten(1, (k.shape[1], -1))
    if q.dtype == torch.float16:  # its scores are in float32, where only inf or NaN spoils them
        zero_or_nan = (queries * 0 * own_keys).sum(-1, keepdim=True)
    else:
        zero_or_nan = (queries * own_keys).sum(-1, keepdim=True) * 0
    return torch.where(out.any(-1, keepdim=True), out, zero_or_nan.flatten(1, 2))
