"""Runs a transformers model greedily through its own `generate`, and returns the run as a dump."""

import inspect
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from llmlab.dtypes import dtype_name
from llmlab.errors import LlmlabError
from llmlab.inspect.engines.arithmetic import Arithmetic
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.engines.transformers import bitsandbytes
from llmlab.inspect.engines.transformers.adapters import base_layer
from llmlab.inspect.engines.transformers.recording import Recorder, overriding
from llmlab.inspect.engines.transformers.structure import Structure, causal_model, describe_module
from llmlab.inspect.engines.transformers.weights import ModuleParameters
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec
from llmlab.models.generation.prompts import Prompt, read_prompt

__all__ = ["capture_module", "describe_module"]

# All that is kept of the generation config. The rest chooses tokens, or stops early.
_CACHE_OPTIONS = ("cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size")


def capture_module(
    module: nn.Module,
    prompt: Prompt,
    max_new_tokens: int,
    layout_of: tuple[Spec, Layout] | None = None,
) -> Dump:
    """Every site that the module shows. The last new token is never fed back, so it is left out.

    The module runs as it is, in training mode too: dropout that was left on is a real fault.
    """
    model = causal_model(module)
    spec, layout = layout_of or describe_module(module)
    # Rotary goes on past the config's context. A table of positions does not, nor does llmlab's
    # stand-in for sparse attention.
    limits = spec if spec.learned_positions or spec.context_reason else replace(spec, context=None)
    read_prompt(prompt.padded(), limits, None, max_new_tokens)
    structure = Structure(model, spec, layout)
    steps = max(max_new_tokens, 1)
    columns = torch.arange(prompt.length + steps - 1, device="cpu")
    mask = columns >= torch.tensor(prompt.pads, device="cpu")[:, None]
    engine = "transformers"
    if dropout := _active_dropout(model):
        engine += " in training mode"
        warnings.warn(
            f"This module is in training mode, so {dropout} drops activations at random. Call "
            "its .eval() first, unless that is the run to be judged.",
            stacklevel=2,
        )
    recorder = Recorder(structure, *mask.shape)
    with recorder.attached():
        ids = _generate(module, model, prompt.padded(), mask[:, : prompt.length], steps)
    sites = recorder.sites()
    return Dump(
        engine=engine,
        token_ids=ids[:, :-1].to("cpu", copy=True),
        sites=sites,
        attention_mask=None if mask.all() else mask,
        prompt_length=max(prompt.length, recorder.prefilled),
        arithmetic=_arithmetic(structure, sites),
        parameters=ModuleParameters(structure),
    )


def _generate(module: Any, model: Any, ids: Tensor, mask: Tensor, steps: int) -> Tensor:
    theirs = module.generation_config
    kept = {key: getattr(theirs, key) for key in _CACHE_OPTIONS if getattr(theirs, key, None)}
    greedy = type(theirs)(max_new_tokens=steps, use_cache=True, disable_compile=True, **kept)
    every_token = "logits_to_keep" in inspect.signature(type(model).forward).parameters
    device = _input_device(model)
    with ExitStack() as stack:
        for owner in {module, model}:
            stack.enter_context(overriding(owner, "generation_config", greedy))
        if module is not model:  # PEFT's generate swaps this, and an interrupt would leave it so
            name, tuner = "prepare_inputs_for_generation", module.base_model
            stack.enter_context(overriding(tuner, name, getattr(tuner, name)))
        out: Tensor = module.generate(
            input_ids=ids.to(device),
            attention_mask=mask.to(device, torch.int64),
            **({"logits_to_keep": 0} if every_token else {}),
        )
    return out


def _input_device(model: Any) -> torch.device:
    """Where the embedding is. accelerate moves the input of an offloaded one itself."""
    device: torch.device = next(model.get_input_embeddings().parameters()).device
    if device.type != "meta":
        return device
    if not any("_hf_hook" in vars(part) for part in model.modules()):
        raise LlmlabError("This module is on the meta device, with no weights. Load them first.")
    return torch.device("cpu")


def _active_dropout(model: Any) -> str | None:
    for path, part in model.named_modules():
        if part.training:
            if isinstance(part, nn.Dropout) and part.p:
                return str(path)
            for name, rate in vars(part).items():  # a rate that is passed to a function
                if "dropout" in name and isinstance(rate, float) and rate:
                    return f"{path}.{name}"
    return None


def _arithmetic(structure: Structure, sites: Mapping[str, Tensor]) -> Arithmetic:
    dtypes = {torch.float32, *(x.dtype for x in sites.values())}
    weights, inputs = {}, {}
    for part in structure.parts.values():
        module = structure.find(part.path)
        if part.site is None or not part.is_layer:
            continue
        layer = None if module is None else base_layer(module)
        if format := bitsandbytes.format_of(layer):
            weights[part.site.name] = format
            dtypes.add(bitsandbytes.compute_dtype(layer) or torch.float32)
        if rounding := bitsandbytes.input_rounding(layer):
            inputs[part.site.name] = rounding
    return Arithmetic(
        dtype=dtype_name(max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)),
        weights=weights,
        inputs=inputs,
    )
