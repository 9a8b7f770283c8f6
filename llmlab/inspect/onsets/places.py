"""What a cell of a site stands for: a token, and a head, a channel or an expert."""

from typing import NamedTuple

from torch import Tensor

from llmlab.inspect.onsets.onset import Cell
from llmlab.inspect.wording import listed
from llmlab.models.architecture.sites import Site
from llmlab.models.program.events import Call

_MOST_EXPERTS = 4  # that a sentence lists


class Place(NamedTuple):
    """Where within a token. `words` follow the token's name."""

    words: str
    head: int | None = None
    channel: int | None = None
    expert: int | None = None


def place_of(call: Call, cell: Cell, chosen: Tensor | None) -> Place:
    """`chosen` is the block's choice of experts, if it has made one."""
    site, column = call.site, cell.column
    if (experts := _experts_by_cell(site, chosen)) is not None:
        if site.routed:
            expert = int(experts[cell.row, cell.head, cell.token, 0])
            return Place(f", expert {expert}, channel {column}", None, column, expert)
        expert = int(experts[cell.row, 0, cell.token, column])
        return Place(f", expert {expert}", None, column, expert)
    if site.holds == "choice":
        return Place("")
    if site.holds == "router logits":
        return Place(f", the logit of expert {column}", channel=column)
    if site.axes == "state" and site.part_of:  # a convolution's, which has each channel by token
        channel = column % call.args[0].shape[-1]
        return Place(f", channel {channel} of {site.words}", channel=channel)
    if site.axes == "channels":
        return Place(f", channel {column}", channel=column)
    return Place(f", head {cell.head}", head=cell.head)


def other_experts(site: Site, bad: Tensor, chosen: Tensor | None, named: int | None) -> str:
    """A remark on the experts that have bad cells too, or nothing."""
    if (experts := _experts_by_cell(site, chosen)) is None:
        return ""
    marked = bad.any(3, keepdim=True) if site.routed else bad
    others = [str(int(e)) for e in experts.to(bad.device)[marked].unique().tolist() if e != named]
    if len(others) > _MOST_EXPERTS:
        return f"; {len(others)} other experts fail here too"
    if len(others) > 1:
        return f"; experts {listed(others)} fail here too"
    return f"; expert {others[0]} fails here too" if others else ""


def _experts_by_cell(site: Site, chosen: Tensor | None) -> Tensor | None:
    """Their numbers, which broadcast to the cells of a site whose every cell is one expert's."""
    if chosen is None or not (site.routed or site.holds == "router weights"):
        return None
    return chosen.mT[..., None] if site.routed else chosen[:, None]
