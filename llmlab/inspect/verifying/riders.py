"""Traces a value that travels with the residual stream back to the site that made it.

Otherwise a block would seem to depend on everything that is packed beside what it reads.
"""

from collections.abc import Container
from typing import NamedTuple

from llmlab.models.program.program import Program


class Source(NamedTuple):
    site: str
    start: int  # the first of its channels, with its heads side by side


def sources(program: Program, recorded: Container[str]) -> dict[str, Source]:
    """For each site that is cut out of a stream, where its channels come from."""
    found = {}
    for site in program.sites.values():
        if site.op == "narrow" and program.sites[site.reads[0]].holds == "stream":
            start = int(program.units[site.unit].outline.nodes[site.local].numbers["start"])
            source = Source(site.reads[0], start)
            found[site.name] = traced(program, recorded, source, site.heads * site.width)
    return found


def traced(program: Program, recorded: Container[str], source: Source, width: int) -> Source:
    """The site before any packing that has these channels, or a stream that was recorded."""
    name, start = source
    while name not in recorded and (site := program.sites[name]).holds == "stream":
        node = program.units[site.unit].outline.nodes[site.local]
        first = node.shapes[0][-1]
        if site.op == "narrow":
            name, start = site.reads[0], start + int(node.numbers["start"])
        elif start + width <= first:
            name = site.reads[0]
        else:
            name, start = site.reads[1], start - first
    return Source(name, start)
