"""Finds llmlab's sites in llama.cpp's graph. A site whose node is in doubt is left out."""

from typing import NamedTuple

from llmlab.inspect.engines.llamacpp.graph import Graph, Node
from llmlab.models.architecture.layout import QKV
from llmlab.models.architecture.param import Param, Params
from llmlab.models.architecture.spec import Spec
from llmlab.placement.units import Unit


class Found(NamedTuple):
    """A site's values: a recorded node, read as `[tokens, width]`."""

    node: Node
    columns: slice = slice(None)  # its part of a fused projection
    heads: int = 0  # or none, if the site has no such axis
    paired: bool = False  # in each head, the two channels that rotate together are neighbours


class Mapper:
    """`sites` and `products` go by full site names. `spec` and `params` describe the file."""

    def __init__(self, graph: Graph, spec: Spec, params: Params) -> None:
        self._graph, self._spec, self._params = graph, spec, params
        self.sites: dict[str, Found] = {}
        self.products: dict[str, Node] = {}  # the MUL_MAT of each projection
        self._turns = {
            (rope.sources[0].behind(), rope.sources[0].view_offset): rope
            for rope in graph.of_op("ROPE")
        }
        self._embed()
        for block in range(spec.n_blocks):
            self._block(block)
        self._norm("head", "ln_final")
        if product := self._reader("head", "logits.weight", "MUL_MAT"):
            self.products["logits"] = product  # the values are those that llama.cpp hands out

    def _embed(self) -> None:
        """It is followed back from the first norm, as the graph has unused ways to embed too."""
        stream = self._norm_input(0, "ln1")
        if self._spec.embed_norm:
            stream = self._norm_input("embed", "embed_ln")
        positions = self._reader("embed", "pos_embed.weight", "GET_ROWS")
        if self._spec.learned_positions:
            added = stream and stream.op == "ADD" and stream.sources[1].values() is positions
            stream = stream.sources[0].values() if stream and added else None
        self._add("embed", "embed", stream)
        self._add("embed", "pos_embed", positions)
        self._norm("embed", "embed_ln")

    def _block(self, block: int) -> None:
        stream = self._norm_input(block, "ln1")
        self._add(block, "resid_pre", stream)
        self._norm(block, "ln1")
        self._attention(block)
        self._norm(block, "ln1_post")
        if (
            not self._spec.blocks[block].parallel
            and (mid := self._norm_input(block, "ln2")) is not stream
        ):
            self._add(block, "resid_mid", mid)
        self._norm(block, "ln2")
        self._linear(block, "mlp.pre")
        self._linear(block, "mlp.pre_linear")
        self._add(block, "mlp.post", self._linear_input(block, "mlp_out"))
        self._linear(block, "mlp_out")
        self._norm(block, "ln2_post")
        last = block + 1 == self._spec.n_blocks
        after = self._norm_input("head", "ln_final") if last else self._norm_input(block + 1, "ln1")
        self._add(block, "resid_post", after)

    def _attention(self, block: int) -> None:
        attn = self._spec.blocks[block].mixer
        heads = {"q": attn.n_heads, "k": attn.n_kv_heads, "v": attn.n_kv_heads}
        latest = {x: self._linear(block, f"attn.{x}", heads[x]) for x in "qkv"}
        for x in "qk" if attn.qk_norm else "":
            latest[x] = self._norm(block, f"attn.{x}_norm", heads[x])
        for x in "qk" if attn.rotary else "":
            if before := latest[x]:
                rope = self._turns.get((before.node, 4 * (before.columns.start or 0)))
                self._add(block, f"attn.rot_{x}", rope, heads=heads[x], paired=before.paired)
        self._add(block, "attn.z", self._linear_input(block, "attn_out"), heads=attn.n_heads)
        self._linear(block, "attn_out")

    def _linear(self, unit: Unit, site: str, heads: int = 0) -> Found | None:
        product = self._reader(unit, f"{site}.weight", "MUL_MAT")
        if product is None:
            return None
        self.products[_full(unit, site)] = product
        weight = self._params[unit][f"{site}.weight"]
        out = self._biased(product, weight)
        paired = site in QKV and weight.paired_heads > 0
        if weight.part is None:
            return self._add(unit, site, out, heads=heads, paired=paired)
        _, start, size = weight.part  # the converter leaves a single group
        return self._add(unit, site, out, slice(start, start + size), heads, paired)

    def _linear_input(self, unit: Unit, site: str) -> Node | None:
        product = self._reader(unit, f"{site}.weight", "MUL_MAT")
        return product and product.sources[1].values()

    def _norm(self, unit: Unit, site: str, heads: int = 0) -> Found | None:
        scaled = self._reader(unit, f"{site}.weight", "MUL")
        out = scaled and self._biased(scaled, self._params[unit][f"{site}.weight"])
        return self._add(unit, site, out, heads=heads)

    def _norm_input(self, unit: Unit, site: str) -> Node | None:
        scaled = self._reader(unit, f"{site}.weight", "MUL")
        if scaled is None or scaled.sources[0].op not in ("NORM", "RMS_NORM"):
            return None
        return scaled.sources[0].sources[0].values()

    def _biased(self, node: Node, weight: Param) -> Node | None:
        """After the module's bias, if llama.cpp adds one."""
        added = self._graph.reader(weight.name.removesuffix("weight") + "bias", "ADD")
        if added is None:
            return node
        return added if added.sources[0] is node else None

    def _reader(self, unit: Unit, role: str, op: str) -> Node | None:
        param = self._params[unit].get(role)
        return self._graph.reader(param.name, op) if param else None

    def _add(
        self,
        unit: Unit,
        site: str,
        node: Node | None,
        columns: slice = slice(None),
        heads: int = 0,
        paired: bool = False,
    ) -> Found | None:
        if node is None or node.start is None:
            return None
        found = self.sites[_full(unit, site)] = Found(node, columns, heads, paired)
        return found


def _full(unit: Unit, site: str) -> str:
    return f"blocks.{unit}.{site}" if isinstance(unit, int) else site
