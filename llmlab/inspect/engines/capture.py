"""`llmlab.capture`."""

import os
from typing import TypeGuard

from torch import nn

from llmlab.errors import LlmlabError, whole_number
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.engines.llamacpp.capturing import capture_llamacpp
from llmlab.inspect.engines.llamacpp.engine import LlamaCpp
from llmlab.inspect.engines.transformers.capturing import capture_module, describe_module
from llmlab.models.architecture.spec import Spec
from llmlab.models.checkpoint.opening import open_source
from llmlab.models.generation.prompts import Prompt, PromptLike, is_text, read_prompt
from llmlab.models.tokenizer import Tokenizer

Engine = nn.Module | LlamaCpp


def capture(engine: Engine, prompt: PromptLike, *, max_new_tokens: int = 0) -> Dump:
    """Run a transformers model or a `LlamaCpp` greedily, and keep its sites for `llmlab.verify`.

        llmlab.capture(module, "Hello", max_new_tokens=4).save("run.safetensors")

    Text is tokenised as the engine's own checkpoint says.
    """
    if not is_engine(engine):
        raise LlmlabError(
            f"capture runs a transformers model or a llmlab.LlamaCpp, not {engine!r:.80}. For a "
            "llmlab model, use llmlab.trace."
        )
    max_new_tokens = whole_number("max_new_tokens", max_new_tokens, 0)
    if isinstance(engine, LlamaCpp):
        spec, _ = open_source(engine.path).describe()
    else:
        spec, _ = describe_module(engine)
    tokenizer = own_tokenizer(engine) if is_text(prompt) else None
    return run_engine(engine, checked(prompt, spec, tokenizer, max_new_tokens), max_new_tokens)


def is_engine(value: object) -> TypeGuard[Engine]:
    return isinstance(value, Engine)


def checked(prompt: object, spec: Spec, tokenizer: Tokenizer | None, max_new_tokens: int) -> Prompt:
    if prompt is None:
        raise LlmlabError("An engine needs a prompt to run. Give text or token ids.")
    return read_prompt(prompt, spec, tokenizer, max_new_tokens)


def run_engine(engine: Engine, prompt: Prompt, max_new_tokens: int) -> Dump:
    if isinstance(engine, LlamaCpp):
        return capture_llamacpp(engine, prompt, max_new_tokens)
    return capture_module(engine, prompt, max_new_tokens)


def own_tokenizer(engine: Engine) -> Tokenizer | None:
    """That of the GGUF file, or of the checkpoint from which a module was loaded."""
    source = engine.path if isinstance(engine, LlamaCpp) else getattr(engine, "name_or_path", "")
    if not isinstance(source, str | os.PathLike) or not source:
        return None
    return open_source(source).vocabulary()[0]
