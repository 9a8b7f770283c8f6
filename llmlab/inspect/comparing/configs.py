"""Finds the keys of two configs that make a site's op differ.

No table says which key feeds which op. Each differing key is given the reference's value in turn,
and counts if the op then changes.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from llmlab.errors import LlmlabError
from llmlab.inspect.wording import listed
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.outline import outline_of
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Spec

Values = Mapping[str, Any]
Feature = Callable[[Spec], object]  # the part of a model that is in question
_ABSENT = object()
_MOST_KEYS, _LONGEST = 3, 120


def op_at(site: Site) -> Feature:
    """All that the config says about one site's op."""

    def feature(spec: Spec) -> object:
        node = outline_of(spec, site.unit).nodes.get(site.local)
        return node and (node.site.op, node.numbers, node.options, node.rotary)

    return feature


def differing_keys(ours: Spec, theirs: Spec, feature: Feature) -> str:
    """A clause with the keys and both values. It is empty if the configs do not account for it."""

    def of(values: Values) -> object:
        try:
            return feature(families.describe(Config(values, ""))[0])
        except (LlmlabError, IndexError):  # that key alone does not make a whole model
            return _ABSENT

    here, there = of(ours.config), of(theirs.config)
    if here == there:
        return ""
    # Both directions, as one config may spell an option in a way that overrides the other's.
    enough, relevant = [], []
    for path in _differences(ours.config, theirs.config):
        forth = of(_with(ours.config, path, _at(theirs.config, path)))
        back = of(_with(theirs.config, path, _at(ours.config, path)))
        if forth == there or back == here:
            enough.append(path)
        elif forth not in (here, _ABSENT) or back not in (there, _ABSENT):
            relevant.append(path)
    paths = enough or relevant
    innermost = [p for p in paths if not any(q[: len(p)] == p != q for q in paths)]
    clauses = [
        f"{'.'.join(path)} is {_shown(ours.config, path)} here and {_shown(theirs.config, path)} "
        "in the reference"
        for path in innermost[:_MOST_KEYS]
    ]
    return f"the config's {listed(clauses)}" if clauses else ""


def _differences(a: Values, b: Values) -> Iterator[tuple[str, ...]]:
    """The path of each key that differs, and of those within it."""
    for key in dict.fromkeys([*a, *b]):
        x, y = a.get(key, _ABSENT), b.get(key, _ABSENT)
        if x != y:
            yield (key,)
            if isinstance(x, dict) and isinstance(y, dict):
                yield from ((key, *path) for path in _differences(x, y))


def _at(values: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        values = values.get(key, _ABSENT)
    return values


def _with(values: Values, path: tuple[str, ...], value: Any) -> Values:
    key, *rest = path
    changed = {**values, key: _with(values[key], tuple(rest), value) if rest else value}
    return {name: each for name, each in changed.items() if each is not _ABSENT}


def _shown(values: Values, path: tuple[str, ...]) -> str:
    value = _at(values, path)
    text = "absent" if value is _ABSENT else json.dumps(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}…"
