"""`llmlab verify`."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from llmlab.cli import judging, options
from llmlab.dtypes import parse_dtype
from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.comparison import Comparison
from llmlab.inspect.engines.llamacpp.engine import LlamaCpp
from llmlab.inspect.verifying.verify import verify

_ENGINES = ("dump", "llama.cpp", "transformers")


def add_to(add_parser: Callable[..., ArgumentParser]) -> None:
    about = "find the first wrong op in another engine's run"
    parser = add_parser("verify", help=about, epilog=judging.EPILOG)
    add = parser.add_argument
    add("theirs", metavar="THEIRS", help="a dump, a GGUF file or a transformers checkpoint")
    add("against", metavar="AGAINST", help="what is right: a hub id, a folder or a file")
    about = "default: llama.cpp for a .gguf, transformers for a checkpoint's folder, or else dump"
    add("--engine", choices=_ENGINES, help=about)
    about = "the engine's, such as type_k=q8_0 or attn_implementation=eager; may be repeated"
    add("--option", action="append", default=[], metavar="NAME=VALUE", help=about)
    options.add_prompt(parser, new_tokens=0)
    about = "translates a dump's name, or without OURS leaves it out; may be repeated"
    add("--name", action="append", default=[], metavar="THEIRS=[OURS]", help=about)
    add("--dtype", help="the precision that they computed in; transformers loads the model in it")
    judging.add_to(parser, _verify)


def _verify(given: Namespace) -> Comparison:
    engine = given.engine or _engine_of(given.theirs)
    chosen = {name: _value(text) for name, text in _pairs("--option", given.option).items()}
    if engine == "dump":
        if chosen or given.ids or given.prompt is not None or given.max_new_tokens:
            raise LlmlabError(
                f"{given.theirs} is read as a dump, which has its own tokens and runs no engine. "
                "Leave out --prompt, --ids, --max-new-tokens and --option, or choose an --engine."
            )
        names = {theirs: ours or None for theirs, ours in _pairs("--name", given.name).items()}
        return verify(given.theirs, given.against, names=names or None, dtype=given.dtype)
    if given.name:
        raise LlmlabError(f"--name translates a dump's arrays. Leave it out for {engine}.")
    prompt = options.prompt_of(given)
    theirs = (
        LlamaCpp(given.theirs, **chosen)
        if engine == "llama.cpp"
        else _in_transformers(given.theirs, given.dtype, chosen)
    )
    return verify(
        theirs, given.against, prompt, max_new_tokens=given.max_new_tokens, dtype=given.dtype
    )


def _engine_of(theirs: str) -> str:
    """A name that is not on disk may be a misspelt dump's, so it is never taken for a hub id."""
    if theirs.lower().endswith(".gguf"):
        return "llama.cpp"
    if not os.path.exists(path := os.path.expanduser(theirs)):
        raise LlmlabError(f"{theirs} does not exist. For a hub id, add --engine transformers.")
    configs = (Path(path, name) for name in ("config.json", "adapter_config.json"))
    is_checkpoint = any(map(os.path.isfile, configs)) and not any(Path(path).glob("*.npy"))
    return "transformers" if is_checkpoint else "dump"


def _in_transformers(source: str, dtype: str | None, chosen: dict[str, Any]) -> nn.Module:
    if "trust_remote_code" in chosen:
        raise LlmlabError(
            "llmlab never runs a checkpoint's own code. Load the model yourself in Python, and "
            "give it to llmlab.verify."
        )
    chosen = {"dtype": parse_dtype(dtype) if dtype else "auto", **chosen}
    try:
        models = import_module("transformers").AutoModelForCausalLM
    except ImportError as error:
        raise LlmlabError(
            f"Running {source} needs transformers ({error}). Install it: pip install transformers"
        ) from None
    try:
        module: nn.Module = models.from_pretrained(
            os.path.expanduser(source), trust_remote_code=False, **chosen
        )
    except Exception as error:  # it has no common class for what a user can cause
        raise LlmlabError(f"transformers cannot load {source}: {error}") from error
    return module


def _pairs(flag: str, given: Iterable[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for each in given:
        name, sign, value = (part.strip() for part in each.partition("="))
        if not (name and sign):
            raise LlmlabError(f"{flag} takes a name, an equals sign and a value, not {each!r}.")
        if name in pairs:
            raise LlmlabError(f"{flag} has {name} twice. Give it once.")
        pairs[name] = value
    return pairs


def _value(text: str) -> Any:
    """JSON, True or False, or else the text itself."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
