"""Reads off llama.cpp's graph the roundings that it makes on purpose."""

from collections.abc import Mapping

from llmlab.inspect.engines.arithmetic import Arithmetic
from llmlab.inspect.engines.llamacpp.graph import Graph, Node

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def our_name(ggml_type: str) -> str:
    return _DTYPES.get(ggml_type, ggml_type)


def arithmetic(
    graph: Graph, products: Mapping[str, Node], *, paired: bool, on_gpu: bool
) -> Arithmetic:
    """`products` has each projection's node by site. All blocks have a cache of the same types.

    With `paired`, queries and keys have another order than ours, and so share other scales.
    """
    matrices = {site: product.sources[0] for site, product in products.items()}
    weights = {site: our_name(matrix.type) for site, matrix in matrices.items()}
    inputs = {site: our_name(m.partner) for site, m in matrices.items() if m.partner != "F32"}
    if table := next((n.sources[0] for n in graph.of_op("GET_ROWS") if _embeds(graph, n)), None):
        weights["embed"] = our_name(table.type)

    queries, keys, values, flash = _attention(graph)
    # With a quantised cache, a Hadamard matrix turns queries and keys alike. Another turns the
    # values, and turns the result back.
    turn_keys = _turn(graph, queries.behind("CONT")) + "+paired" * paired
    outputs = (node.sources[1] for site, node in products.items() if site.endswith(".attn_out"))
    turn_values = next((_turn(graph, z.behind()) for z in outputs), "")
    inside = None if flash or values.partner == "F32" else our_name(values.partner)
    return Arithmetic(
        dtype="float16" if on_gpu else "float32",  # its GPU kernels keep parts in float16
        attention_dtype=inside,  # the pattern is the input of a product, and so is rounded too
        weights=weights,
        inputs=inputs,
        queries=_rounding(keys.partner, turn_keys),
        keys=_rounding(keys.type, turn_keys),
        values=_rounding(values.type, turn_values),
        gelu_table=any(graph.of_op("GELU", "GEGLU")),
    )


def _embeds(graph: Graph, node: Node) -> bool:
    return graph.is_weight(node.sources[0]) and node.sources[0].name == "token_embd.weight"


def _attention(graph: Graph) -> tuple[Node, Node, Node, bool]:
    """The first block's queries, keys and values as attention reads them, and if it is fused."""
    if fused := next(graph.of_op("FLASH_ATTN_EXT"), None):
        return fused.sources[0], fused.sources[1], fused.sources[2], True
    pattern = next(graph.of_op("SOFT_MAX"))
    keys, queries = pattern.behind("SOFT_MAX", "SCALE", "TANH").sources
    mixed = next(node for node in graph.of_op("MUL_MAT") if node.sources[1] is pattern)
    return queries, keys, mixed.sources[0], False


def _turn(graph: Graph, node: Node) -> str:
    """A rotation is a product with a matrix that is not from the file."""
    if node.op != "MUL_MAT" or graph.is_weight(matrix := node.sources[0]) or matrix.op != "NONE":
        return ""
    return f"+hadamard{matrix.width}"


def _rounding(ggml_type: str, turn: str) -> str | None:
    if ggml_type == "F32":
        return None
    by_value = "Q" not in ggml_type and "hadamard" not in turn  # so the order changes nothing
    return our_name(ggml_type) + ("" if by_value else turn)
