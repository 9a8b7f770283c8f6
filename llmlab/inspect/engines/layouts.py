"""Brings a dump's arrays into our layouts. A shape that could mean two things is refused."""

from torch import Tensor

from llmlab.errors import LlmlabError
from llmlab.kernels.contract.op import Shape
from llmlab.models.architecture.sites import Site

VOCABULARY_PADDING = 128  # engines pad the logits to a round width, or cut the checkpoint's padding

Layout = tuple[str, ...]
# Ours comes first.
_LAYOUTS: dict[str, tuple[Layout, ...]] = {
    "channels": (("tokens", "width"),),
    "heads": (("heads", "tokens", "d"), ("tokens", "heads", "d"), ("tokens", "heads × d")),
    "scores": (("heads", "tokens", "keys"),),
}


def arranged(
    array: Tensor,
    label: str,
    site: Site,
    batch: int,
    tokens: int,
    carried: Shape = (),
    *,
    ours: bool,
) -> Tensor:
    """`array` with a batch axis, in the site's layout. With `ours` it must be so already.

    `carried` is the shape of one row's state, at a site that holds one.
    """
    width = site.width
    if site.axes == "state":
        return _state(array, label, site, batch, carried)
    if site.name == "logits" and abs(array.shape[-1] - width) <= VOCABULARY_PADDING:
        width = array.shape[-1]
    sizes = {"batch": batch, "tokens": tokens, "keys": tokens, "heads": site.heads}
    sizes |= {"width": width, "d": width, "heads × d": site.heads * width}
    layouts = [("batch", *layout) for layout in _LAYOUTS[site.axes][: 1 if ours else None]]
    if batch == 1 and not ours:
        layouts += [layout[1:] for layout in layouts]
    fits = [layout for layout in layouts if array.shape == tuple(sizes[axis] for axis in layout)]
    if not fits:
        shapes = [_described(layout, sizes) for layout in layouts if "batch" in layout]
        shapes = [each.replace("heads", "k") if site.routed else each for each in shapes]
        optional = " The batch axis may be left out." if batch == 1 and not ours else ""
        raise LlmlabError(
            f"{label} has the shape {list(array.shape)}, which fits no layout. For this model and "
            f"these token_ids it must be {' or '.join(shapes)}.{optional}"
        )
    tokens_first = {"heads" not in layout or layout[-2] == "heads" for layout in fits}
    if len(tokens_first) > 1 and min(tokens, site.heads) > 1:
        axis, what = ("k", "chosen experts") if site.routed else ("heads", "heads")
        raise LlmlabError(
            f"{label} has the shape {list(array.shape)}, which fits two layouts: with as many "
            f"tokens as {what}, it may be [{axis}, tokens, d] or [tokens, {axis}, d]. Save it as "
            f"[tokens, {axis} × d], or dump one token more."
        )
    if site.axes == "heads" and True in tokens_first:
        return array.reshape(batch, tokens, site.heads, width).transpose(1, 2).contiguous()
    return array.reshape([sizes[axis] for axis in layouts[0]])


def _state(array: Tensor, label: str, site: Site, batch: int, carried: Shape) -> Tensor:
    """Each head's matrix may be flat, or transposed if its sides differ."""
    heads, n, m = carried
    given = array[None] if batch == 1 and array.ndim == 3 else array
    if given.shape not in [(batch, heads, *each) for each in ((1, n * m), (n, m), (m, n))]:
        raise LlmlabError(
            f"{label} has the shape {list(array.shape)}, which fits no layout. It must be the "
            f"state after the last token, [batch, heads, keys, values] = {[batch, *carried]}."
        )
    given = given.mT if given.shape[2:] == (m, n) != (n, m) else given
    return given.reshape(batch, heads, 1, site.width)


def last_logits(
    logits: Tensor, label: str, ids: Tensor, prompt_length: int | None, *, ours: bool
) -> Tensor:
    """Logits with a token axis, whose length leaves no doubt that they are the last positions'."""
    batch, tokens = ids.shape
    if not ours and logits.ndim == (1 if batch == 1 else 2) and (batch in (1, len(logits))):
        logits = logits.unsqueeze(-2)
    if logits.ndim < 2:
        raise LlmlabError(f"{label} has the shape {list(logits.shape)}, which fits no layout.")
    count, decoded = logits.shape[-2], tokens - (prompt_length or tokens)
    if count in (1, decoded + 1, tokens) or (ours and 0 < count < tokens):
        return logits
    partial = (
        f"the {decoded + 1} from the prompt's last on"
        if decoded
        else "with prompt_length, those from the prompt's last on"
    )
    raise LlmlabError(
        f"{label} has the shape {list(logits.shape)}, so {count} positions, and token_ids has "
        f"{tokens}. Give the logits of all positions, of the last alone, or {partial}. Leave out "
        "of token_ids a last token that was chosen but never run."
    )


def _described(layout: Layout, sizes: dict[str, int]) -> str:
    return f"[{', '.join(layout)}] = {[sizes[axis] for axis in layout]}"
