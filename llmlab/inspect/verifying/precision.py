"""The dtype whose rounding another engine is allowed."""

from collections.abc import Iterable, Mapping

import torch

from llmlab.dtypes import DTYPES
from llmlab.inspect.engines.dump import Dump
from llmlab.models.architecture.sites import Site


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max([torch.float32, *dtypes], key=lambda dtype: torch.finfo(dtype).eps)


def precision_of(dump: Dump, sites: Mapping[str, Site], stated: torch.dtype | None) -> torch.dtype:
    """The coarsest dtype that the engine is said or seen to use.

    Wide arrays show a narrow dtype if it holds all their values exactly. Those straight from a
    table do not count, since a checkpoint may be narrower than the engine.
    """
    declared = dump.arithmetic.dtype
    known = [x.dtype for x in dump.sites.values()]
    known += [DTYPES[declared]] if declared else []
    if stated or declared or coarsest(known) != torch.float32:
        return coarsest([*known, stated or torch.float32])
    computed = [
        x
        for name, x in dump.sites.items()
        if sites[name].unit != "embed" and (sites[name].op or sites[name].unit != 0)
        if sites[name].axes != "scores" and not sites[name].wide
    ]
    if any(x.flatten()[-4096:].nan_to_num().unique().numel() > 32 for x in computed):
        for dtype in (torch.bfloat16, torch.float16):
            if all(((x.to(dtype) == x) | x.isnan()).all() for x in computed):
                return dtype
    return torch.float32
