"""`llmlab.load`."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping

import torch

from llmlab.errors import LlmlabError
from llmlab.models.checkpoint.matching import match
from llmlab.models.checkpoint.opening import open_source
from llmlab.models.checkpoint.source import Source
from llmlab.models.config import Config
from llmlab.models.engine import Engine
from llmlab.models.json_files import read_json
from llmlab.models.layout import module_paths, parameters
from llmlab.models.model import Model, choose_kernels
from llmlab.models.planning import place
from llmlab.models.program import Program
from llmlab.models.settings import default_settings
from llmlab.models.store import WeightStore
from llmlab.models.tokenizer import Tokenizer
from llmlab.placement.plan import Plan


def load(
    source: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype = "auto",
    placement: object = "auto",
    kernels: str | Mapping[str, str] = "auto",
    revision: str | None = None,
) -> Model:
    """Load a checkpoint from a hub id, a folder or a file in one.

        model = llmlab.load("EleutherAI/pythia-160m", dtype="float16", kernels="eager")

    `dtype="auto"` is the plan's or the config's, else float32. `placement` is whatever
    `model.place` takes; units that it does not name go on the CPU. `kernels` is a backend, or a
    mapping of op to backend.
    """
    files = open_source(source, revision)
    config = files.config()
    spec, layout = files.describe()

    if not isinstance(kernels, str | Mapping):
        raise LlmlabError(f"kernels is a backend or a mapping of op to backend, not {kernels!r}.")
    if isinstance(placement, Plan) and dtype == "auto":
        dtype = placement.dtype
    settings = default_settings(spec.n_blocks, config.dtype(dtype))
    for op, backend in [(None, kernels)] if isinstance(kernels, str) else kernels.items():
        settings = choose_kernels(settings, spec, backend, op, "*")
    automatic = isinstance(placement, str) and placement == "auto"
    if not automatic:  # refuse bad settings before any weights are downloaded
        settings = place(settings, placement, spec, parameters(spec, layout), Counter())
        Program(spec, settings)

    tensors = files.tensors()
    params = match(tensors, spec, layout, files.name)
    if automatic:
        settings = place(settings, placement, spec, params, Counter())
    tokenizer_file = files.find("tokenizer.json")
    if tokenizer_file is None and files.unreachable:
        warnings.warn(
            f"The hub cannot be reached, and no tokenizer of {files.name} has been downloaded. The "
            "model takes only ids, and may miss end-of-text ids from generation_config.json.",
            stacklevel=2,
        )
    tokenizer = Tokenizer(tokenizer_file) if tokenizer_file else None
    eos_ids = _eos_ids(files, config)
    engine = Engine(spec, WeightStore(tensors, params), settings)
    return Model(files.name, files.folder, engine, tokenizer, eos_ids, module_paths(spec, layout))


def _eos_ids(files: Source, config: Config) -> frozenset[int]:
    if path := files.find("generation_config.json"):
        generation = Config(read_json(path), str(path))
        if generation.values.get("eos_token_id") is not None:
            config = generation
    value = config.values.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise config.error("eos_token_id", "must be a token id or a list of them")
    return frozenset(ids)
