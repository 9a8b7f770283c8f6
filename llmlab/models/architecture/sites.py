"""The named places in a forward pass, what flows between them, and how users name them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from torch import Tensor

from llmlab.errors import LlmlabError, several, unknown
from llmlab.models.architecture.spec import Spec
from llmlab.placement.units import Unit, selector_for

# The token axis is always the last but one.
Axes = Literal[
    "channels",  # [batch, tokens, width]
    "heads",  # [batch, heads, tokens, width]
    "scores",  # [batch, heads, tokens, keys]
]


@dataclass(frozen=True)
class Site:
    name: str
    local: str  # the name within its unit
    unit: Unit
    op: str | None  # None passes a value on unchanged
    reads: tuple[str, ...]  # the sites whose values flow in
    width: int
    axes: Axes = "channels"
    heads: int = 1
    hidden: bool = False  # inside a fused kernel
    part_of: str | None = None  # set for a step on the way to that site, which has no name itself

    @property
    def block(self) -> int | None:
        return self.unit if isinstance(self.unit, int) else None

    @property
    def shown_as(self) -> str:
        """The name that users know it by."""
        return self.part_of or self.name

    @property
    def module(self) -> str:
        """The name under which its weights are listed."""
        return self.local.removesuffix("_raw")

    def shaped(self, out: Tensor) -> Tensor:
        """Its op's output, split into heads where the op does not know of them."""
        if self.axes == "heads" and out.ndim == 3:
            return out.reshape(*out.shape[:-1], self.heads, -1).transpose(1, 2)
        return out

    @property
    def exposed(self) -> bool:
        return not self.hidden and self.part_of is None


class _Builder:
    """Lists one unit's sites. Each reads the one before, unless it names what it reads."""

    def __init__(self, spec: Spec, unit: Unit, previous: str | None) -> None:
        self.spec, self.unit, self.last = spec, unit, previous
        self.prefix = f"blocks.{unit}." if isinstance(unit, int) else ""
        self.sites: list[Site] = []

    def add(
        self,
        local: str,
        op: str | None,
        reads: Iterable[str] | None = None,
        *,
        width: int | None = None,
        heads: int | None = None,
        hidden: bool = False,
        part_of: str | None = None,
    ) -> str:
        name = (
            "head.transfer" if (self.unit, local) == ("head", "transfer") else self.prefix + local
        )
        if reads is None:
            reads = [self.last] if self.last else []
        axes: Axes = "channels" if heads is None else "heads" if width else "scores"
        width = self.spec.d_model if width is None else width
        self.sites.append(
            Site(name, local, self.unit, op, tuple(reads), width, axes, heads or 1, hidden, part_of)
        )
        self.last = name
        return name


def unit_sites(
    spec: Spec, unit: Unit, previous: str | None, *, transfer: bool, fused: bool
) -> list[Site]:
    """A unit's sites in execution order. `previous` is the last site of the unit before."""
    sites = _Builder(spec, unit, previous)
    if transfer:
        sites.add("transfer", "copy")
    if unit == "embed":
        if spec.embed_scale is not None:
            sites.add("embed_raw", "embedding", part_of="embed")
        embed = sites.add("embed", "embedding" if spec.embed_scale is None else "scale")
        if spec.learned_positions:
            positions = sites.add("pos_embed", "embedding", [])
            sites.add("embed_sum", "add", [embed, positions], part_of="blocks.0.resid_pre")
        if spec.embed_norm:
            sites.add("embed_ln", spec.norm)
    elif unit == "head":
        sites.add("ln_final", spec.norm)
        step = spec.logit_step
        if step:
            sites.add("logits_raw", "linear", width=spec.vocab_size, part_of="logits")
        sites.add("logits", step.op if step else "linear", width=spec.vocab_size)
    else:
        _block(sites, spec, fused)
    return sites.sites


def _block(sites: _Builder, spec: Spec, fused: bool) -> None:
    residual = sites.add("resid_pre", None)
    normed = sites.add("ln1", spec.norm)
    attn_out = _attention(sites, spec, normed, fused)
    if spec.post_norms:
        attn_out = sites.add("ln1_post", spec.norm)
    if not spec.parallel:
        residual = sites.add(
            "resid_mid", "add", [attn_out, normed if spec.residual_from_norm else residual]
        )
    if not spec.shared_norm:
        normed = sites.add("ln2", spec.norm, [residual])
    inputs = ["mlp.pre", "mlp.pre_linear"] if spec.gated else ["mlp.pre"]
    pre = [sites.add(local, "linear", [normed], width=spec.d_mlp) for local in inputs]
    sites.add("mlp.post", "activation", pre, width=spec.d_mlp)
    out = sites.add("mlp_out", "linear")
    if spec.post_norms:
        out = sites.add("ln2_post", spec.norm)
    if spec.parallel:
        out = sites.add("branches", "add", [out, attn_out], part_of=sites.prefix + "resid_post")
    sites.add("resid_post", "add", [out, normed if spec.residual_from_norm else residual])


def _attention(sites: _Builder, spec: Spec, normed: str, fused: bool) -> str:
    heads = {"q": spec.n_heads, "k": spec.n_kv_heads, "v": spec.n_kv_heads}
    latest = {}
    for x in "qkv":
        latest[x] = sites.add(f"attn.{x}", "linear", [normed], width=spec.d_head, heads=heads[x])
        if spec.clip_qkv:
            latest[x] = sites.add(
                f"attn.{x}_clipped", None, width=spec.d_head, heads=heads[x], part_of=latest[x]
            )
    for x in "qk" if spec.qk_norm else "":
        latest[x] = sites.add(
            f"attn.{x}_norm", spec.norm, [latest[x]], width=spec.d_head, heads=heads[x]
        )
    for x in "qk" if spec.rotary else "":
        latest[x] = sites.add(
            f"attn.rot_{x}", "rope", [latest[x]], width=spec.d_head, heads=heads[x]
        )
    reads: list[str] | None = [latest["q"], latest["k"]]
    for local, op in (("qk", "attention"), ("scores", "attention"), ("pattern", "softmax")):
        pattern = sites.add(f"attn.{local}", op, reads, width=0, heads=spec.n_heads, hidden=fused)
        reads = None
    sites.add("attn.z", "attention", [pattern, latest["v"]], width=spec.d_head, heads=spec.n_heads)
    return sites.add("attn_out", "linear")


def canonical(name: str) -> str:
    """Our spelling of a name that may be TransformerLens's."""
    name = re.sub(r"\.hook_normalized$", "", name.strip())
    return re.sub(r"(^|\.)hook_", r"\1", name).replace("attn.attn_scores", "attn.scores")


def site_patterns(sites: object) -> list[str]:
    """A name, a glob or several of them, as a list in our spelling."""
    patterns = several(sites)
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise LlmlabError(
            f'{sites!r} names no site. Give a name such as "blocks.0.resid_post", a glob such as '
            '"*.attn.z", or a list of them.'
        )
    return [canonical(str(pattern)) for pattern in patterns]


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def match_sites(patterns: Iterable[str], sites: Iterable[Site]) -> list[Site]:
    """The exposed sites that the patterns name, in execution order. Each must match one."""
    named = [site for site in sites if site.part_of is None]
    chosen: set[str] = set()
    for pattern in patterns:
        found = [site for site in named if fnmatchcase(site.name, pattern)]
        if not any(site.exposed for site in found):
            raise _no_match(pattern, found, named)
        chosen.update(site.name for site in found if site.exposed)
    return [site for site in named if site.name in chosen]


def _no_match(pattern: str, hidden: list[Site], sites: list[Site]) -> LlmlabError:
    if hidden:
        blocks = selector_for(dict.fromkeys(site.unit for site in hidden))
        return LlmlabError(
            f"{pattern} is hidden inside a fused attention kernel. To expose it, call "
            f'model.use_kernels("eager", op="attention", blocks="{blocks}").'
        )
    if pattern.endswith("transfer"):
        return LlmlabError(
            f"There is no site {pattern}: a unit has a transfer only where its device or dtype "
            "differs from the one before. model.sites lists them all."
        )
    return unknown("site", pattern, [site.name for site in sites], "model.sites lists them all.")
