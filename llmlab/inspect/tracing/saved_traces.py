"""A trace as a file. Each version is fixed: fields are listed here, not taken from the classes.

Version 2 added routing, the experts' share of each unit's bytes, an onset's `expert`, and what a
site `holds` and whether it is `routed` or `wide`. In version 1, `options` may be absent too.
"""

import json
from collections.abc import Hashable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from llmlab.inspect import archive
from llmlab.inspect.onsets.onset import Onset, sentence_of
from llmlab.inspect.records.record import Origin, SiteRecord, StepRecord, UnitBytes, UnitTimes
from llmlab.inspect.records.routing import is_routing
from llmlab.inspect.tracing.trace_record import TraceRecord
from llmlab.models.architecture.sites import Holds, Site
from llmlab.models.generation.run import Generation
from llmlab.models.program.settings import Settings

K = TypeVar("K", bound=Hashable)

_SITE = (
    *("name", "local", "unit", "op", "reads", "width", "axes", "heads", "hidden", "part_of"),
    *("holds", "routed", "wide"),
)
# Version 1 does not say what a site holds. Tables and plots need that only for these.
_HOLDS: dict[str, Holds] = {
    "attn.qk": "qk",
    "attn.scores": "scores",
    "attn.pattern": "pattern",
    "attn.z": "z",
}
_ONSET = (
    *("step", "block", "site", "op", "backend", "device", "dtype", "kind", "row", "token"),
    *("head", "channel", "count", "absorbed", "cause", "value"),
)


def write_trace(trace: TraceRecord, path: archive.PathLike) -> None:
    # Most steps share their settings and their list of sites, so each is written once.
    settings: dict[str, int] = {}
    layouts: dict[tuple[tuple[str, str | None, str], ...], int] = {}
    steps, tensors = [], dict[str, Tensor]()
    for index, step in enumerate(trace.steps):
        records = step.sites.values()
        layout = tuple((name, r.backend, r.dtype) for name, r in step.sites.items())
        steps.append(
            {
                "settings": _number(settings, step.settings.to_json()),
                "layout": _number(layouts, layout),
                "kept": list(step.kept),
            }
        )
        times = [[t.compute, t.transfer, t.read] for t in step.times.values()]
        parts = {
            "ids": step.ids,
            "idle": step.idle,
            "measurements": torch.from_numpy(np.array([r.measurement for r in records])),
            "seconds": torch.tensor(
                [r.seconds for r in records], dtype=torch.float64, device="cpu"
            ),
            "bytes": torch.tensor([r.nbytes for r in records], dtype=torch.int64, device="cpu"),
            "times": torch.tensor(times, dtype=torch.float64, device="cpu"),
            "routing": _joined([step.routed[r.site.name] for r in records if is_routing(r.site)]),
            **{f"kept/{name}": value for name, value in step.kept.items()},
        }
        tensors |= {f"{index}/{name}": part for name, part in parts.items() if part is not None}

    document = {
        "name": trace.name,
        "prompt": trace.origin.prompt,
        "checkpoint": trace.origin.checkpoint,
        "versions": trace.origin.versions,
        "options": trace.origin.options,
        "seed": trace.seed,
        "complete": trace.complete,
        "settings": [json.loads(text) for text in settings],
        "layouts": list(layouts),
        "steps": steps,
        "sites": [_fields(site, _SITE) for site in trace.sites.values()],
        "onsets": [
            _fields(o, (*_ONSET, "expert")) | {"sentence": sentence_of(o)} for o in trace.onsets
        ],
        "generations": [[g.text, g.token_ids, g.seed] for g in trace.generations],
        "token_texts": list(trace.token_texts.items()),
        "sizes": [
            [unit, size.weights, size.cache, size.experts] for unit, size in trace.sizes.items()
        ],
    }
    archive.write(path, "trace", document, tensors)


def read_trace(path: archive.PathLike) -> TraceRecord:
    with archive.reading(path, "trace") as (document, tensors):
        sites = {entry["name"]: _site(entry) for entry in document["sites"]}
        settings = [Settings.from_json(json.dumps(entry)) for entry in document["settings"]]
        steps = []
        for index, entry in enumerate(document["steps"]):
            step = StepRecord(
                settings[entry["settings"]], tensors[f"{index}/ids"], tensors.get(f"{index}/idle")
            )
            for (name, backend, dtype), seconds, n_bytes, measurement in zip(
                document["layouts"][entry["layout"]],
                tensors[f"{index}/seconds"].tolist(),
                tensors[f"{index}/bytes"].tolist(),
                tensors[f"{index}/measurements"].numpy(),
                strict=True,
            ):
                record = SiteRecord(sites[name], backend, dtype, seconds, n_bytes, measurement)
                step.sites[name] = record
            times = zip(step.settings.dtypes, tensors[f"{index}/times"].tolist(), strict=True)
            step.times = {unit: UnitTimes(*seconds) for unit, seconds in times}
            step.kept = {name: tensors[f"{index}/kept/{name}"] for name in entry["kept"]}
            if routing := [r.site for r in step.sites.values() if is_routing(r.site)]:
                values = tensors[f"{index}/routing"].split([site.width for site in routing], 2)
                step.routed = {site.name: x for site, x in zip(routing, values, strict=True)}
            steps.append(step)
        if not steps:
            raise ValueError("it has no steps")
        return TraceRecord(
            name=document["name"],
            origin=Origin(
                document["prompt"],
                document["checkpoint"],
                document["versions"],
                document.get("options"),
            ),
            steps=steps,
            sites=sites,
            onsets=[
                Onset(
                    **{name: entry[name] for name in _ONSET},
                    expert=entry.get("expert"),
                    _sentence=entry["sentence"],
                )
                for entry in document["onsets"]
            ],
            generations=[Generation(*entry) for entry in document["generations"]],
            seed=document["seed"],
            token_texts=dict(document["token_texts"]),
            sizes={unit: UnitBytes(*sizes) for unit, *sizes in document["sizes"]},
            complete=document["complete"],
        )


def _site(entry: dict[str, Any]) -> Site:
    fields: dict[str, Any] = {"holds": _HOLDS.get(entry["local"])} | entry
    fields["reads"] = tuple(entry["reads"])
    return Site(**fields)


def _joined(values: list[Tensor]) -> Tensor | None:
    """A step's routing sites side by side, in execution order."""
    return torch.cat(values, 2) if values else None


def _number(seen: dict[K, int], value: K) -> int:
    return seen.setdefault(value, len(seen))


def _fields(record: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}
