"""Reads off llama.cpp's graph the roundings that it makes on purpose."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from llmlab.inspect.engines.arithmetic import Arithmetic
from llmlab.inspect.engines.llamacpp.graph import Graph, Node
from llmlab.inspect.engines.llamacpp.parameters import FileParameters, our_name
from llmlab.models.architecture.spec import DeltaRule

_TABLES = {"token_embd.weight": "embed", "per_layer_token_embd.weight": "layer_embed"}


class _Attention(NamedTuple):
    """The nodes that it reads, and its result."""

    queries: Node
    keys: Node
    values: Node
    result: Node


def arithmetic(
    graph: Graph, products: Mapping[str, Node], file: FileParameters, *, on_gpu: bool
) -> Arithmetic:
    """`products` has each projection's node by site."""
    matrices = {site: product.sources[0] for site, product in products.items()}
    weights = {site: our_name(matrix.type) for site, matrix in matrices.items()}
    for table in (node.sources[0] for node in graph.of_op("GET_ROWS")):
        if graph.is_weight(table) and table.name in _TABLES:
            weights[_TABLES[table.name]] = our_name(table.type)
    orders = _head_orders(file)
    inputs = {
        site: rounding
        for site, matrix in matrices.items()
        if (rounding := _rounding(matrix.partner, orders.get(site, "")))
    }
    outside = Arithmetic(
        dtype="float16" if on_gpu else "float32",  # its GPU kernels keep parts in float16
        weights=weights,
        inputs=inputs,
        gelu_table=any(graph.of_op("GELU", "GEGLU")),
    )
    attentions = list(_attentions(graph))
    return _with_cache(outside, graph, attentions, paired=file.paired) if attentions else outside


def _head_orders(file: FileParameters) -> dict[str, str]:
    """By site, where a product's input has its heads in another order, and so other scales."""
    return {
        f"blocks.{index}.attn_out": f"+tiled{rule.n_key_heads}x{rule.n_heads // rule.n_key_heads}"
        for index, block in enumerate(file.spec.blocks)
        if file.tiled and isinstance(rule := block.mixer, DeltaRule)
    }


def _with_cache(
    outside: Arithmetic, graph: Graph, attentions: list[_Attention], *, paired: bool
) -> Arithmetic:
    """All blocks have a cache of the same types.

    With `paired`, queries and keys have another order than ours, and so share other scales.
    """
    _, keys, values, result = attentions[0]
    # With a quantised cache, a Hadamard matrix turns queries and keys alike. Another turns the
    # values, and turns the result back.
    turns = {_turn(graph, each.queries.behind("CONT")) for each in attentions}
    turn_keys = (turns.pop() if len(turns) == 1 else "+hadamard") + "+paired" * paired
    results = (graph.consumer(each.result, "CONT") or each.result for each in attentions)
    turn_values = max(_turn(graph, graph.consumer(each, "MUL_MAT")) for each in results)
    is_exact = result.op == "FLASH_ATTN_EXT" or values.partner == "F32"
    return replace(
        outside,
        # The pattern is the input of a product, and so is rounded too.
        attention_dtype=None if is_exact else our_name(values.partner),
        queries=_rounding(keys.partner, turn_keys),
        keys=_rounding(keys.type, turn_keys),
        values=_rounding(values.type, turn_values),
    )


def _attentions(graph: Graph) -> Iterator[_Attention]:
    for node in graph.of_op("FLASH_ATTN_EXT", "SOFT_MAX"):
        if node.op == "FLASH_ATTN_EXT":
            yield _Attention(node.sources[0], node.sources[1], node.sources[2], node)
        elif mixed := graph.consumer(node, "MUL_MAT"):  # a router's softmax enters no product
            keys, queries = node.behind("SOFT_MAX", "SCALE", "TANH").sources
            yield _Attention(queries, keys, mixed.sources[0], mixed)


def _turn(graph: Graph, node: Node | None) -> str:
    """A rotation is a product with a matrix that is not from the file."""
    if node is None or node.op != "MUL_MAT":
        return ""
    if graph.is_weight(matrix := node.sources[0]) or matrix.op != "NONE":
        return ""
    return f"+hadamard{matrix.width}"


def _rounding(ggml_type: str, turn: str) -> str | None:
    if ggml_type == "F32":
        return None
    by_value = "Q" not in ggml_type and "hadamard" not in turn  # so the order changes nothing
    return our_name(ggml_type) + ("" if by_value else turn)
