"""How the decoder's parameters are laid out in a family's checkpoint."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from llmlab.kernels.contract.op import Shape
from llmlab.models.architecture.outline import Outline, outline_of
from llmlab.models.architecture.param import Param, Params
from llmlab.models.architecture.spec import Spec
from llmlab.placement.units import Unit, all_units

QKV = ("attn.q", "attn.k", "attn.v")
LINEARS = frozenset({*QKV, "attn_out", "mlp.pre", "mlp.pre_linear", "mlp_out"})
QK_NORMS = ("attn.q_norm", "attn.k_norm")
NORMS = frozenset({"embed_ln", "ln1", "ln1_post", "ln2", "ln2_post", "ln_final", *QK_NORMS})
# A pass fetches only the rows of these that it uses.
TABLES = ("embed.weight", "pos_embed.weight", "layer_embed.weight")
_FUSED = {"qkv": QKV, "gate_up": ("mlp.pre", "mlp.pre_linear")}


@dataclass(frozen=True)
class Module:
    """Where a site's weights are stored, for when a name does not say enough."""

    name: str  # with a "*" for the expert's number, if each has a module of its own
    weight: str = ".weight"  # what follows the name in the weight's
    bias: str = ".bias"
    biased: bool | None = None  # None leaves that to the layout's `biased`
    groups: int = 1  # the rows of a fused module are this many runs of all of its sites' rows
    transposed: bool = False  # its matrices are stored [in, out]
    between: Shape = ()  # axes between its rows and its columns, such as a convolution's (1,)
    flipped: Collection[str] = ()  # the sites that read each group's matrix transposed
    by_head: bool = False  # a matrix for each head is stored as the decoder reads it


def bare(name: str) -> Module:
    """A tensor whose name does not end in `.weight`."""
    return Module(name, weight="")


# From a site to the module that computes it. A fused module's key is its sites joined by "+", or
# "qkv" or "gate_up". An entry counts only for the units that have all of its sites.
Names = Mapping[str, str | Module]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A family's tensor names."""

    prefix: str  # before every name but the head's; some checkpoints leave it out
    block: str  # with {} for the index
    outer: Mapping[str, str]
    inner: Names
    # Names that depend on the class of a block's mixer or feed-forward part.
    kinds: Mapping[type, Names] = field(default_factory=dict)
    # Each way in which routed experts may be stored. The first is the one in use.
    experts: Sequence[Names] = ({},)
    head: str = "lm_head"
    biased: Collection[str] = ()  # the sites whose module has a bias
    qkv_groups: int = 1  # a fused projection is this many runs of (queries, keys, values)
    transposed: bool = False  # block matrices are stored [in, out]
    paired: bool = False  # in q and k, the two rows that rotate together are neighbours
    widened: bool = False  # the file is quantised, so a tensor is float32 before it is cast
    junk: Collection[str] = ()  # buffers in a block that older files carry
    skipped: Collection[str] = ()  # globs of tensors that generation does not use
    # A text model within a larger one: its prefix in transformers' model, and the other parts.
    nested_prefix: str | None = None
    siblings: Collection[str] = ()

    def modules(self, spec: Spec, unit: Unit) -> dict[tuple[str, ...], Module]:
        """A unit's modules under their full names, by the sites that each computes."""
        prefix, names = self.prefix, dict[str, str | Module](self.outer)
        if isinstance(unit, int):
            block, prefix = spec.blocks[unit], prefix + self.block.format(unit)
            names = {**self.inner, **self.experts[0]}
            for part in (block.mixer, block.feed_forward):
                names |= self.kinds.get(type(part), {})
        found, weights = {}, outline_of(spec, unit).weights
        for key, module in names.items():
            sites = _FUSED.get(key) or tuple(key.split("+"))
            if isinstance(module, str):
                groups = self.qkv_groups if key == "qkv" else 1
                transposed = self.transposed and isinstance(unit, int)
                module = Module(module, groups=groups, transposed=transposed)
            if all(f"{site}.weight" in weights for site in sites):
                found[sites] = replace(module, name=prefix + module.name)
        return found | {("logits",): Module(self.head)} if unit == "head" else found

    def spellings(self) -> list["Layout"]:
        """With each way of storing the experts."""
        return [replace(self, experts=[each]) for each in self.experts]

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


def parameters(spec: Spec, layout: Layout) -> Params:
    """Every parameter of the model. A tied head is the same `Param` as the embedding."""
    params: Params = {}
    for unit in all_units(spec.n_blocks):
        outline, params[unit] = outline_of(spec, unit), {}
        for sites, module in layout.modules(spec, unit).items():
            params[unit] |= _parameters(layout, outline, sites, module)
        lacking = {role for role in outline.weights if role.endswith(".weight")} - {*params[unit]}
        assert not lacking, f"The layout of {spec.family} has no tensor for {sorted(lacking)}."
    if spec.tied:
        params["head"]["logits.weight"] = params["embed"]["embed.weight"]
    return params


def _parameters(
    layout: Layout, outline: Outline, sites: tuple[str, ...], module: Module
) -> dict[str, Param]:
    """The weight and bias of each of the sites that one module computes."""
    routed = f"{sites[0]}.weight" in outline.routed
    shapes = [outline.weights[f"{site}.weight"] for site in sites]
    stack = shapes[0][:1] if routed and "*" not in module.name else ()
    matrices = [
        _as_matrix(shape[routed:], site in module.flipped)
        for site, shape in zip(sites, shapes, strict=True)
    ]
    rows, columns = [matrix[0] for matrix in matrices], matrices[0][1:]
    transposed = module.transposed and bool(columns)
    stored = (*columns, sum(rows)) if transposed else (sum(rows), *module.between, *columns)
    if module.by_head:
        stored = shapes[0]

    found = {}
    for index, site in enumerate(sites):
        groups = module.groups
        part = groups, sum(rows[:index]) // groups, rows[index] // groups
        found[f"{site}.weight"] = weight = Param(
            *(module.name + module.weight, (*stack, *stored), shapes[index], transposed),
            part=part if sites[1:] else None,
            flipped=site in module.flipped,
            paired_heads=outline.nodes[site].site.heads if layout.paired and site in QKV[:2] else 0,
            routed=routed,
            wide=f"{site}.weight" in outline.wide,
            widened=layout.widened,
            packable=_is_packable(outline, f"{site}.weight"),
        )
        if sites[0] in layout.biased if module.biased is None else module.biased:
            found[f"{site}.bias"] = replace(
                weight,
                name=module.name + module.bias,
                stored_shape=(*stack, sum(rows)),
                shape=outline.weights[f"{site}.bias"],
                transposed=False,
                packable=False,
            )
    return found


def _is_packable(outline: Outline, role: str) -> bool:
    readers = (node for node in outline.nodes.values() if role in node.weights.values())
    return role in TABLES or all(node.op.packable for node in readers)


def _as_matrix(shape: Shape, flipped: bool) -> Shape:
    """A weight that has a matrix for each head is stored with those one below the other."""
    if len(shape) < 3:
        return shape
    heads, rows, columns = shape
    return (heads * columns, rows) if flipped else (heads * rows, columns)


def module_paths(spec: Spec, layout: Layout) -> dict[Unit, list[str]]:
    """The modules of each unit in transformers' model."""
    layout = layout.as_nested()
    final_norm = layout.prefix + layout.outer["ln_final"]
    paths: dict[Unit, list[str]] = {
        "embed": [m.name for m in layout.modules(spec, "embed").values()]
    }
    paths["embed"] += [f"model.{sibling}" for sibling in layout.siblings]
    for block in range(spec.n_blocks):
        paths[block] = [layout.prefix + layout.block.format(block).rstrip(".")]
    return paths | {"head": [final_norm, layout.head]}
