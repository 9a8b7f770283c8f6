"""How the decoder's parameters are laid out in a family's checkpoint."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from llmlab.models.architecture.outline import outline_of
from llmlab.models.architecture.spec import Spec
from llmlab.placement.units import Unit, all_units

QKV = ("attn.q", "attn.k", "attn.v")
LINEARS = frozenset({*QKV, "attn_out", "mlp.pre", "mlp.pre_linear", "mlp_out"})
QK_NORMS = ("attn.q_norm", "attn.k_norm")
NORMS = frozenset({"embed_ln", "ln1", "ln1_post", "ln2", "ln2_post", "ln_final", *QK_NORMS})
TABLES = ("embed.weight", "pos_embed.weight")  # a pass fetches only the rows that it uses
_FUSED = {"qkv": QKV, "gate_up": ("mlp.pre", "mlp.pre_linear")}


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A family's tensor names. `outer` and `inner` map a site to the module that computes it."""

    prefix: str  # before every name but the head's; some checkpoints leave it out
    block: str  # with {} for the index
    outer: Mapping[str, str]
    inner: Mapping[str, str]  # "qkv" and "gate_up" stand for fused projections
    head: str = "lm_head"
    biased: Collection[str] = ()  # the sites whose module has a bias
    qkv_groups: int = 1  # a fused projection is this many runs of (queries, keys, values)
    transposed: bool = False  # block matrices are stored [in, out]
    paired: bool = False  # in q and k, the two rows that rotate together are neighbours
    widened: bool = False  # the file is quantised, so a tensor is float32 before it is cast
    junk: Collection[str] = ()  # buffers in a block that older files carry
    # A text model within a larger one: its prefix in transformers' model, and the other parts.
    nested_prefix: str | None = None
    siblings: Collection[str] = ()

    def as_nested(self) -> "Layout":
        """With the names that transformers' model has, which some files have too."""
        return replace(self, prefix=self.nested_prefix or self.prefix, head="lm_head")

    def as_stored(self, names: Collection[str]) -> "Layout":
        """With the prefix that a checkpoint with these tensors has."""
        spellings = [self]
        if self.nested_prefix:
            nested = self.as_nested()
            spellings += [nested, replace(nested, prefix=nested.prefix.removeprefix("model."))]
        for layout in spellings:
            if any(name.startswith(layout.prefix) for name in names):
                return layout
        return replace(self, prefix="")

    def is_sibling(self, name: str) -> bool:
        return name.removeprefix("model.").partition(".")[0] in self.siblings


@dataclass(frozen=True)
class Param:
    """A tensor as the decoder reads it: all or part of one in the checkpoint."""

    name: str
    stored_shape: tuple[int, ...]
    transposed: bool = False
    part: tuple[int, int, int] | None = None  # groups, then the start and size within each group
    paired_heads: int = 0  # each of so many heads has its two halves' rows in turn
    widened: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored_shape[::-1] if self.transposed else self.stored_shape
        return shape if self.part is None else (self.part[0] * self.part[2], *shape[1:])

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def view(self, stored: Tensor) -> Tensor:
        """This parameter's values, without a copy. Its rows may be spread over several axes."""
        tensor = stored.T if self.transposed else stored
        if self.paired_heads:
            return torch.unflatten(tensor, 0, (self.paired_heads, -1, 2)).transpose(1, 2)
        if self.part is None:
            return tensor
        groups, start, size = self.part
        return torch.unflatten(tensor, 0, (groups, -1))[:, start : start + size]

    def stored_index(self, index: tuple[int, ...]) -> tuple[int, ...]:
        """Where an element of this parameter is in the checkpoint's tensor."""
        if self.paired_heads:
            pairs = self.shape[0] // self.paired_heads // 2
            head, row = divmod(index[0], 2 * pairs)
            half, pair = divmod(row, pairs)
            index = (2 * (head * pairs + pair) + half, *index[1:])
        if self.part is not None:
            groups, start, size = self.part
            group, row = divmod(index[0], size)
            per_group = self.stored_shape[-1 if self.transposed else 0] // groups
            index = (group * per_group + start + row, *index[1:])
        return index[::-1] if self.transposed else index


Params = dict[Unit, dict[str, Param]]  # by unit, then by role: "attn.q.weight", "ln1.bias"


def parameters(spec: Spec, layout: Layout) -> Params:
    """Every parameter of the model. A tied head is the same `Param` as the embedding."""

    outlines = {unit: outline_of(spec, unit) for unit in all_units(spec.n_blocks)}

    def module(unit: Unit, site: str, name: str) -> dict[str, Param]:
        outline, members = outlines[unit], _FUSED.get(site, (site,))
        shapes = [outline.weights[f"{member}.weight"] for member in members]
        rows = [shape[0] for shape in shapes]
        shape = (sum(rows), *shapes[0][1:])
        flip = layout.transposed and isinstance(unit, int) and len(shape) == 2
        found = {"weight": Param(f"{name}.weight", shape[::-1] if flip else shape, flip)}
        if members[0] in layout.biased:
            found["bias"] = Param(f"{name}.bias", shape[:1])
        heads = outline.nodes[site].site.heads if layout.paired and site in QKV[:2] else 0
        if heads or layout.widened:
            found = {
                kind: replace(param, paired_heads=heads, widened=layout.widened)
                for kind, param in found.items()
            }
        if site not in _FUSED:
            return {f"{site}.{kind}": param for kind, param in found.items()}
        n = layout.qkv_groups if site == "qkv" else 1
        parts = [(n, sum(rows[:i]) // n, size // n) for i, size in enumerate(rows)]
        return {
            f"{each}.{kind}": replace(param, part=part)
            for each, part in zip(members, parts, strict=True)
            for kind, param in found.items()
        }

    params: Params = {"embed": {}}
    head: dict[str, Param] = {}
    for site, name in layout.outer.items():
        if site == "ln_final":
            head |= module("head", site, layout.prefix + name)
        else:
            params["embed"] |= module("embed", site, layout.prefix + name)
    for block in range(spec.n_blocks):
        params[block] = {}
        for site, name in layout.inner.items():
            params[block] |= module(block, site, layout.prefix + layout.block.format(block) + name)
    params["head"] = head | module("head", "logits", layout.head)
    if spec.tied:
        params["head"]["logits.weight"] = params["embed"]["embed.weight"]
    return params


def module_paths(spec: Spec, layout: Layout) -> dict[Unit, list[str]]:
    """The modules of each unit in transformers' model."""
    layout = layout.as_nested()
    outer = {site: layout.prefix + name for site, name in layout.outer.items()}
    final_norm = outer.pop("ln_final")
    paths: dict[Unit, list[str]] = {"embed": list(outer.values())}
    paths["embed"] += [f"model.{sibling}" for sibling in layout.siblings]
    for block in range(spec.n_blocks):
        paths[block] = [layout.prefix + layout.block.format(block).rstrip(".")]
    return paths | {"head": [final_norm, layout.head]}
