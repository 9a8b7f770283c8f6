"""PyTorch's fused attention."""

import torch
from torch import Tensor
from torch.nn import functional

from llmlab.kernels import masks
from llmlab.kernels.ops import Upcast
from llmlab.kernels.registry import built_in

CHUNK = 256  # queries that share one explicit mask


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
) -> Tensor:
    if q.device.type == "cpu" and q.element_size() == 2:
        # The half-precision CPU kernel turns an infinite score into finite output.
        q32, k32, v32 = q.float(), k.float(), v.float()
        wide = attention(q32, k32, v32, scale=scale, padding=padding, window=window, slopes=slopes)
        return wide.to(q.dtype)

    n_queries, past = q.shape[2], k.shape[2] - q.shape[2]
    fused, grouped = functional.scaled_dot_product_attention, q.shape[1] != k.shape[1]
    if window is not None and window >= k.shape[2]:
        window = None
    plain = padding is None and window is None and slopes is None
    if plain and (n_queries == 1 or (past == 0 and (not grouped or _fuses_shared_heads(q)))):
        out = fused(q, k, v, is_causal=n_queries > 1, scale=scale, enable_gqa=grouped)
        return _restore_nan(out, q, k)

    out = torch.empty_like(q)
    for start in range(0, n_queries, CHUNK):
        queries = q[:, :, start : start + CHUNK]
        end = past + start + queries.shape[2]
        keys = slice(0 if window is None else max(0, past + start + 1 - window), end)
        distance = masks.distances(queries.shape[2], end - keys.start, q.device)
        mask = masks.visible(distance, None if padding is None else padding[:, keys], window)
        if slopes is not None:
            mask = torch.where(mask, masks.alibi_bias(distance, slopes).to(q.dtype), -torch.inf)
        out[:, :, start : start + CHUNK] = fused(
            queries, k[:, :, keys], v[:, :, keys], mask, scale=scale, enable_gqa=grouped
        )
    return _restore_nan(out, q, k)


def _fuses_shared_heads(q: Tensor) -> bool:
    """On CUDA only the flash kernel does. The other path would hold all the scores at once."""
    return not q.is_cuda or (q.itemsize == 2 and torch.cuda.get_device_capability(q.device)[0] >= 8)


def _restore_nan(out: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """PyTorch takes a row with no finite score for a fully masked one, and returns zeros.

    No row here is fully masked, since a query sees its own key. So a row of zeros whose score for
    that key is not finite is a NaN that was hidden.
    """
    own_keys = k[:, :, None, k.shape[2] - q.shape[2] :]  # [batch, kv_heads, 1, queries, dim]
    own_score = (q.unflatten(1, (k.shape[1], -1)).float() * own_keys).sum(-1).flatten(1, 2)
    hidden = ~(own_score.isfinite() | out.any(-1))
    return out.masked_fill(hidden[..., None], torch.nan)
