"""What some blocks need besides the residual stream: an input of their own, or another's keys.

Such values, the riders, travel from unit to unit in one tensor with the residual stream, after its
channels. So a unit still depends on nothing but the one before, wherever either of them runs.
"""

from llmlab.models.architecture.decoder.layers import linear, norm
from llmlab.models.architecture.machine import At, Machine, V
from llmlab.models.architecture.spec import LAYER_INPUTS, Block, LayerInputs, Spec


def with_layer_inputs(m: Machine[V], spec: Spec, inputs: LayerInputs, x: V) -> V:
    """The embedding, and then each block's slice of a second one plus a projection of the first."""

    def step(name: str, of: str, heads: int | None = None) -> At:
        return At(f"layer_inputs.{name}", "inner", heads, part_of=of)

    width = inputs.n_blocks * inputs.width
    rows = m.rows("layer_embed.weight", "ids", inputs.vocab_size, width)
    rows = m.run(step("rows", "layer_embed"), "embedding", rows)
    rows = m.run(At("layer_embed"), "scale", rows, m.rounded(inputs.width**0.5))
    projected = linear(m, At("layer_proj", "inner"), x, width)
    at = step("scaled", "layer_proj_norm", inputs.n_blocks)
    projected = m.run(at, "scale", projected, spec.d_model**-0.5)
    projected = m.join_heads(norm(m, spec.norm, At("layer_proj_norm"), projected))
    both = m.run(step("sum", "layer_inputs"), "add", projected, rows)
    both = m.run(At("layer_inputs"), "scale", both, 0.5**0.5)
    return m.run(At("stream", "stream"), "concat", x, both)


def unpacked(m: Machine[V], spec: Spec, block: Block, x: V) -> tuple[V, dict[str, V]]:
    """The residual stream, and the riders by name."""
    at = At("resid_pre", "residual")
    if not block.riders_in:
        return m.show(at, x), {}
    residual, riders, start = m.run(at, "narrow", x, 0, spec.d_model), {}, spec.d_model
    for name, width in block.riders_in:
        at = At(f"rider.{name}", "stream", part_of="resid_pre", words="a value for later blocks")
        riders[name] = m.run(at, "narrow", x, start, width)
        start += width
    return residual, riders


def finished(m: Machine[V], spec: Spec, block: Block, x: V, riders: dict[str, V]) -> V:
    """What follows the sublayers: the block's own input, and then its gain."""
    if spec.layer_inputs:
        width, slices = spec.layer_inputs.width, riders[LAYER_INPUTS]
        own = m.run(At("layer_input", "inner"), "narrow", slices, 0, width)
        if rest := m.width(slices) - width:
            at = At("rider.later_inputs", "stream", part_of="stream", words="later blocks' inputs")
            riders[LAYER_INPUTS] = m.run(at, "narrow", slices, width, rest)
        gate = linear(m, At("layer_input.gate", "inner"), x, width)
        kind = spec.layer_inputs.activation
        own = m.run(At("layer_input.gated"), "activation", gate, own, kind=kind)
        own = linear(m, At("layer_input.out", "update"), own, spec.d_model)
        own = norm(m, spec.norm, At("layer_input.norm"), own)
        last = At("resid_post", "residual")
        at = At("resid_ungained", "residual", part_of=last.name, words="the sum before its gain")
        x = m.run(at if block.output_gain else last, "add", own, x)
    if block.output_gain:
        x = m.run(At("resid_post", "residual"), "gain", x, m.weight("resid_post.weight", 1))
    return x


def packed(m: Machine[V], block: Block, x: V, riders: dict[str, V]) -> V:
    """The block's output, with the riders that a later block needs."""
    for count, (name, _) in enumerate(block.riders_out, 1):
        partial = At(f"stream.with_{name}", "stream", part_of="stream")
        at = At("stream", "stream") if count == len(block.riders_out) else partial
        x = m.run(at, "concat", x, riders[name])
    return x
