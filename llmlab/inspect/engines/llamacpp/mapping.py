"""Finds llmlab's sites in llama.cpp's graph. A site whose node is in doubt is left out.

Nodes are not known by their names, which vary. The decoder's outline says which weight each op
reads, and the node that reads that tensor of the file is the same op. The ops without a weight are
found from there.
"""

from collections.abc import Callable
from typing import Any

from llmlab.inspect.engines.llamacpp.found import Found
from llmlab.inspect.engines.llamacpp.graph import Graph, Node
from llmlab.models.architecture import outline
from llmlab.models.architecture.param import Param, Params
from llmlab.models.architecture.spec import DeltaRule, Spec
from llmlab.models.checkpoint.gguf.restoring import BY_VALUE_HEAD, head_order
from llmlab.placement.units import Unit, all_units

_BIASING = {"MUL_MAT_ID": "ADD_ID"}  # the op that adds another's bias, if that is not ADD


class Mapper:
    """`sites` and `products` go by full site names. `spec` and `params` describe the file.

    With `tiled`, the file has the delta rule's value heads in the order of `head_order`.
    """

    def __init__(self, graph: Graph, spec: Spec, params: Params, *, tiled: bool) -> None:
        units = {
            unit: _UnitMapper(graph, spec, unit, params[unit], tiled)
            for unit in all_units(spec.n_blocks)
        }
        # A unit's output is known as the next one's input.
        entering = [units[block].node("resid_pre") for block in range(spec.n_blocks)]
        for block, after in enumerate([*entering[1:], units["head"].input]):
            units[block].add("resid_post", after)
        if not spec.embed_norm:
            units["embed"].add("embed_sum" if spec.learned_positions else "embed", entering[0])
        units["embed"].embeddings(units[0].node("layer_input.gated"))

        self.sites: dict[str, Found] = {}
        self.products: dict[str, Node] = {}  # the product of each projection
        for unit, mapper in units.items():
            prefix = f"blocks.{unit}." if isinstance(unit, int) else ""
            self.sites |= {prefix + name: found for name, found in mapper.recorded().items()}
            self.products |= {prefix + name: node for name, node in mapper.products.items()}


class _UnitMapper:
    """Sites go by their local names."""

    def __init__(
        self, graph: Graph, spec: Spec, unit: Unit, params: dict[str, Param], tiled: bool
    ) -> None:
        self._graph, self._params = graph, params
        self._outlined = outline.outline_of(spec, unit).nodes
        mixer = spec.blocks[unit].mixer if isinstance(unit, int) else None
        self._order = head_order(mixer) if tiled and isinstance(mixer, DeltaRule) else None
        self._found: dict[str, Found] = {}
        self.products: dict[str, Node] = {}
        self.input: Node | None = None  # of a unit that starts with a norm of the one before
        with_weights: dict[str | None, Callable[[outline.Node], object]] = {
            **dict.fromkeys(("linear", "router_linear"), self._linear),
            **dict.fromkeys(("layer_norm", "rms_norm"), self._norm),
            "expert_linear": self._expert_linear,
            "head_linear": self._head_linear,
            "conv": self._conv,
            "ssm_scan": self._scan,
            "gated_norm": self._scaled,
        }
        between: dict[str | None, Callable[[outline.Node], object]] = {
            "rope": self._rope,
            "normalize": self._normalize,
            "sigmoid": self._gate,
            "delta_rule": self._delta_rule,
            "expert_sum": self._expert_sum,
            "add": self._sum,
        }
        for finders in (with_weights, between):
            for op in self._outlined.values():
                if op.site.axes != "state" and (find := finders.get(op.site.op)):
                    find(op)

    def node(self, name: str) -> Node | None:
        return found.node if (found := self._found.get(name)) else None

    def add(self, name: str, node: Node | None, **how: Any) -> None:
        """The first node that is found for a site stays."""
        if node is None or name in self._found:
            return
        if name == "resid_mid" and node is self.node("resid_pre"):
            return  # llama.cpp runs the sublayers in parallel, so it has no such value
        order = self._order if name in BY_VALUE_HEAD else None
        self._found[name] = Found(node, self._outlined[name].site, order=order, **how)

    def recorded(self) -> dict[str, Found]:
        """The sites that have a name, and whose values were kept."""
        return {
            name: found
            for name, found in self._found.items()
            if found.node.start is not None and found.site.part_of is None
            if name != "logits"  # llama.cpp hands those out
        }

    def embeddings(self, gated: Node | None) -> None:
        """They are followed back from their use, as the graph has unused ways to embed too."""
        positions = self._reader("pos_embed.weight", "GET_ROWS")
        self.add("pos_embed", positions)
        total = self.node("embed_sum")
        if total and total.op == "ADD" and total.sources[1].values() is positions:
            self.add("embed", total.sources[0].values())
        if gated and gated.op == "MUL" and (slices := gated.sources[1].behind()).op == "ADD":
            self.add("layer_inputs", slices)

    def _linear(self, op: outline.Node) -> None:
        if product := self._product(op, "MUL_MAT"):
            weight = self._params[op.weights["weight"]]
            out = self._biased(op, product)
            self.add(op.site.local, out, part=weight.part, paired=weight.paired_heads > 0)
            self.add(op.site.reads[0], product.sources[1].values())

    def _expert_linear(self, op: outline.Node) -> None:
        """The values are `[tokens, k, width]`, in the order of the choice."""
        product, k = self._product(op, "MUL_MAT_ID"), op.site.heads
        if product is None or (ids := product.sources[2]).width != k:
            return
        ranking = ids.behind()  # of all experts, and the choice is a view of the first few
        if ranking.start is None or ids.view_offset:
            return
        self.add(op.site.reads[1], ranking, part=(1, 0, k))
        part = self._params[op.weights["weight"]].part
        self.add(op.site.local, self._biased(op, product), part=part and (k, *part[1:]))
        self.add(op.site.reads[0], product.sources[1].values())

    def _head_linear(self, op: outline.Node) -> None:
        """In older files one product makes each head's keys and values from the latent.

        Its values are no site. Its rounding of the latent is as large as that of our ops' inputs.
        """
        product = self._product(op, "MUL_MAT")
        if self._params[op.weights["weight"]].part is None:
            self.add(op.site.local, product, heads_first=True)

    def _norm(self, op: outline.Node) -> None:
        scaled = self._scaled(op)
        if scaled is None or scaled.sources[0].op not in ("NORM", "RMS_NORM"):
            return
        before = scaled.sources[0].sources[0].values()
        if op.site.reads[0] not in self._outlined:
            self.input = before
        elif before.op != "VIEW":
            self.add(op.site.reads[0], before)

    def _scaled(self, op: outline.Node) -> Node | None:
        scaled = self._reader(op.weights["weight"], "MUL")
        self.add(op.site.local, scaled and self._biased(op, scaled))
        return scaled

    def _conv(self, op: outline.Node) -> None:
        out = self._reader(op.weights["weight"], "SSM_CONV")
        inputs = out and out.sources[0].behind().sources[-1].behind()  # they follow the state
        if inputs and inputs.op == "MUL":
            self.add(op.site.reads[0], inputs)
        out = out and self._biased(op, out)
        out = self._graph.consumer(out, "SILU") if op.options["silu"] else out
        self.add(op.site.local, out, part=self._params[op.weights["weight"]].part)

    def _scan(self, op: outline.Node) -> None:
        """Its time steps and decays are inside llama.cpp's op, and its skip term comes after."""
        (role,) = op.weights.values()
        self.add(op.site.local, self._graph.consumer(self._reader(role, "MUL"), "ADD"))

    def _delta_rule(self, op: outline.Node) -> None:
        """It scales its queries itself, so those are left out. Its state follows its output."""
        _, k, v, decay, beta = op.site.reads[:5]
        rule = self._graph.consumer(self.node(v), "GATED_DELTA_NET")
        if rule is None:
            return
        self.add(op.site.local, rule, leading=True)
        for name, source in ((k, 1), (decay, 3), (beta, 4)):
            self.add(name, rule.sources[source].values())
        if (product := rule.sources[3].values()).op == "MUL":
            self.add(self._outlined[decay].site.reads[0], product.sources[0].values())

    def _rope(self, op: outline.Node) -> None:
        if (before := self._found.get(op.site.reads[0])) is None:
            return
        offset = 4 * before.part[1] if before.part else 0
        turns = self._graph.consumers(before.node, "ROPE")
        rope = next((each for each in turns if each.sources[0].view_offset == offset), None)
        if op.rotary and op.rotary.growth:  # llama.cpp applies it in an op of its own
            rope = self._graph.consumer(rope, "MUL")
        self.add(op.site.local, rope, paired=before.paired)

    def _normalize(self, op: outline.Node) -> None:
        if op.site.holds == "values":
            norms = self._graph.consumers(self.node(op.site.reads[0]), "RMS_NORM")
            self.add(op.site.local, next((n for n in norms if n.start is not None), None))

    def _gate(self, op: outline.Node) -> None:
        """Attention's is found from its output, and a shared expert's from its input."""
        if len(op.site.reads) < 2:
            return
        name, gated = op.site.local, op.site.reads[1]
        self.add(name, self._graph.consumer(self.node(gated), "MUL"))
        if (out := self.node(name)) and out.op == "MUL" and out.sources[1].op == "SIGMOID":
            self.add(gated, out.sources[0].values())

    def _expert_sum(self, op: outline.Node) -> None:
        outputs, weights = op.site.reads
        if f"{weights}.weight" in self._params:
            return  # llama.cpp applies each expert's own factor apart from its weight
        if (total := self._graph.consumer(self.node(outputs), "MUL")) is None:
            return
        chosen = total.sources[1]
        self.add(weights, chosen.sources[0] if chosen.op == "RESHAPE" else chosen)
        # It adds the weighted outputs one by one.
        for name in ["ADD"] * (self._outlined[outputs].site.heads - 1) or ["CONT"]:
            total = self._graph.consumer(total, name)
        self.add(op.site.local, total)

    def _sum(self, op: outline.Node) -> None:
        terms = [self.node(name) for name in op.site.reads]
        for total in self._graph.consumers(terms[0], "ADD"):
            if {source.values() for source in total.sources} == set(terms):
                self.add(op.site.local, total)

    def _product(self, op: outline.Node, kind: str) -> Node | None:
        product = self._reader(op.weights["weight"], kind)
        if product:
            self.products[op.site.shown_as] = product
        return product

    def _biased(self, op: outline.Node, node: Node) -> Node | None:
        """After the module's bias, if llama.cpp adds one."""
        name = self._params[op.weights["weight"]].name.removesuffix("weight") + "bias"
        added = self._graph.reader(name, _BIASING.get(node.op, "ADD"))
        if added is None:
            return node
        return added if added.sources[0] is node else None

    def _reader(self, role: str, op: str) -> Node | None:
        param = self._params.get(role)
        return self._graph.reader(param.name, op) if param else None
