"""Where a site's values are in a node of llama.cpp's graph, and how to put them in our order."""

from typing import NamedTuple

from torch import Tensor

from llmlab.inspect.engines.llamacpp.graph import Node
from llmlab.models.architecture.sites import Site


class Found(NamedTuple):
    """A recorded node, which is `[tokens, width]` unless a field says otherwise."""

    node: Node
    site: Site
    part: tuple[int, int, int] | None = None  # groups of channels, and the start and size in each
    paired: bool = False  # in each head, the two channels that rotate together are neighbours
    order: Tensor | None = None  # where each of our heads is among llama.cpp's
    heads_first: bool = False  # it is [heads, tokens, width]
    leading: bool = False  # other values follow those of the last token

    def ours(self, flat: Tensor, n_tokens: int) -> Tensor | None:
        """As `[tokens, width]` or `[heads, tokens, width]`. None if it is not of that size."""
        heads = self.site.heads if self.site.axes == "heads" else 1
        width = heads * self.site.width
        if self.leading:
            flat = flat[: n_tokens * width]
        groups, start, size = self.part or (1, 0, None)
        if len(flat) % (n_tokens * groups):
            return None
        x = flat.view(n_tokens * groups, -1)[:, start:][:, :size]
        if x.numel() != n_tokens * width:
            return None
        if self.heads_first:
            return x.reshape(heads, n_tokens, -1)
        if self.order is not None:
            x = x.reshape(n_tokens, len(self.order), -1)[:, self.order]
        if self.paired:  # channels 2i and 2i + 1 are our i and i + half
            x = x.reshape(n_tokens, heads, -1, 2).mT
        x = x.reshape(n_tokens, heads, -1).transpose(0, 1)
        return x if self.site.axes == "heads" else x[0]
