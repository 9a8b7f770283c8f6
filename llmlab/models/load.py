"""`llmlab.load`."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import torch

from llmlab.dtypes import is_auto
from llmlab.errors import LlmlabError
from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.numba.packed.layout import is_native
from llmlab.models.architecture.layout import TABLES
from llmlab.models.architecture.param import Params, stored_shapes
from llmlab.models.checkpoint import copies
from llmlab.models.checkpoint.matching import match
from llmlab.models.checkpoint.opening import open_source
from llmlab.models.engine.engine import Engine
from llmlab.models.model import Model
from llmlab.models.planning.plan import place
from llmlab.models.program.choices import choose_kernels
from llmlab.models.program.program import Program
from llmlab.models.program.settings import default_settings, mixtures_of
from llmlab.models.weights.sharing import Checkpoint
from llmlab.models.weights.store import WeightStore
from llmlab.nodes.cluster import Tenancy
from llmlab.placement.placement import devices_of, nodes_of
from llmlab.placement.plan import Plan


def load(
    source: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype = "auto",
    placement: object = "auto",
    kernels: str | Mapping[str, str] = "auto",
    revision: str | None = None,
) -> Model:
    """Load a checkpoint from a hub id, a folder or a file in one, or a GGUF file.

        model = llmlab.load("EleutherAI/pythia-160m", dtype="float16", kernels="eager")

    `dtype="auto"` is the plan's or the config's, else float32. `placement` is whatever
    `model.place` takes; units that it does not name go on the CPU. `kernels` is a backend, or a
    mapping of op to backend.
    """
    return _load(source, dtype, placement, kernels, revision, lazily=False)


def load_reference(source: str | os.PathLike[str], beside: Model) -> Model:
    """It holds no weights. If `beside` is on Ray nodes, files are downloaded only where needed."""
    return _load(source, "float32", "disk", "auto", None, lazily=bool(nodes_of(beside.placement)))


def _load(
    source: str | os.PathLike[str],
    dtype: str | torch.dtype,
    placement: object,
    kernels: str | Mapping[str, str],
    revision: str | None,
    *,
    lazily: bool,
) -> Model:
    files = open_source(source, revision)
    config = files.config()
    spec, layout = files.describe()

    if not isinstance(kernels, str | Mapping):
        raise LlmlabError(f"kernels is a backend or a mapping of op to backend, not {kernels!r}.")
    if isinstance(placement, Plan) and is_auto(dtype):
        dtype = placement.dtype
    settings = default_settings(spec.n_blocks, config.dtype(dtype), mixtures_of(spec))
    for op, backend in [(None, kernels)] if isinstance(kernels, str) else kernels.items():
        settings = choose_kernels(settings, spec, backend, op, "*")
    automatic, tenancy = is_auto(placement), Tenancy()  # until the engine has its own
    if not automatic:  # refuse bad settings before any weights are downloaded
        settings = place(settings, placement, spec, files.parameters(), Counter())
        tenancy.include(nodes_of(settings.placement))
        Program(spec, settings)

    tensors = files.tensors(on_demand=lazily or bool(tenancy.names))
    params = match(tensors, spec, layout, files.name, files.mismatch_advice)
    if tenancy.names:  # each node downloads its own
        own = {
            u: params[u] for u, device in devices_of(settings.placement).items() if not device.node
        }
        copies.fetch(tensors, stored_shapes(own))
    if automatic:
        settings = place(settings, placement, spec, params, Counter())
    elif isinstance(placement, Plan):
        _check_planned_formats(files.name, files.parameters(), params, config.dtype(dtype))
    _warn_of_slow_formats(files.name, params)
    tokenizer, eos_ids = files.vocabulary()
    details = files.modules(), files.weights_file, files.generation_config()
    engine = Engine(spec, WeightStore(Checkpoint(tensors, params, files)), settings)
    return Model(files.name, files.folder, engine, tokenizer, eos_ids, *details, notes=files.notes)


def _warn_of_slow_formats(name: str, params: Params) -> None:
    slow = {
        format.name
        for own in params.values()
        for role, param in own.items()
        if isinstance(format := param.kept_format, Blocks)
        and role not in TABLES
        and not is_native(format, param.shape[-1])
    }
    if slow:
        warnings.warn(
            f"{name} has weights in {', '.join(sorted(slow))}, which are widened again for every "
            'token, so decoding is slow. model.quantize("q8_0") is fast, at the cost of more '
            "memory and one more rounding.",
            stacklevel=3,
        )


def _check_planned_formats(name: str, planned: Params, found: Params, dtype: torch.dtype) -> None:
    """A plan goes by the configs, which may not list every module that was left unquantised."""

    def size(params: Params) -> int:
        every = {param for own in params.values() for param in own.values()}
        return sum(replace(param, format=param.kept_format).nbytes(dtype) for param in every)

    quantised = any(param.stored_format for own in planned.values() for param in own.values())
    if quantised and size(found) > 1.01 * size(planned):
        warnings.warn(
            f"The weights of {name} take {size(found):,} bytes, and its plan counts "
            f"{size(planned):,}, since its config does not describe them exactly. If they do not "
            'fit, use placement="auto", which goes by the tensors.',
            stacklevel=3,
        )
