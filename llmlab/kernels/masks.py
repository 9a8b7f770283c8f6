"""Which keys a query sees, and how far away they are. Queries are the last positions."""

import torch
from torch import Tensor


def distances(
    n_queries: int, n_keys: int, device: torch.device, some: slice | None = None
) -> Tensor:
    """Query position minus key position, `[queries, keys]`, for all the queries or for `some`."""
    keys = torch.arange(n_keys, device=device, dtype=torch.int32)
    queries = keys[n_keys - n_queries :, None]
    return (queries if some is None else queries[some]) - keys


def visible(distance: Tensor, padding: Tensor | None, window: int | None) -> Tensor:
    """True where a query attends to a key, `[batch or 1, 1, queries, keys]`.

    A query that is itself padding sees its own key, so that no row of the softmax is empty.
    """
    seen = distance >= 0
    if window is not None:
        seen &= distance < window
    if padding is None:
        return seen[None, None]
    return seen & (~padding[:, None, None, :] | (distance == 0))


def alibi_bias(distance: Tensor, slopes: Tensor) -> Tensor:
    """`[heads, queries, keys]`. From distances, which stay small where positions would not."""
    return -slopes[:, None, None] * distance
