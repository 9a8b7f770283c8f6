"""Reads the many prompts that `scan` and `shrink` take: a list, a JSON Lines file or a text."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from llmlab.errors import LlmlabError, whole_number
from llmlab.kernels.contract.plain import not_plain
from llmlab.models.files import as_path
from llmlab.models.generation.prompts import read_prompt
from llmlab.models.model import Model, engine_of

_KEYS = ("prompt", "text", "messages", "token_ids")  # under which a line's object has its prompt


class Entry(NamedTuple):
    prompt: Any  # as it was given, or the ids of a piece of text
    ids: list[int]


def read_corpus(model: Model, prompts: object, context: object, new_tokens: int) -> list[Entry]:
    """Every prompt is checked now, so that a bad one does not end a long run half way."""
    length, spec = whole_number("context", context, 2), engine_of(model).spec
    if isinstance(prompts, str | os.PathLike):
        path = as_path(prompts)
        if path.suffix.lower() == ".jsonl":
            named = list(_lines(path))
        else:
            room = spec.context - max(new_tokens - 1, 0) if spec.context else length
            pieces = _pieces(model, path, max(2, min(length, room)))
            named = [(f"Piece {index} of {path}", piece) for index, piece in enumerate(pieces)]
    elif (
        isinstance(prompts, list | tuple | Tensor | np.ndarray) and getattr(prompts, "ndim", 1) > 0
    ):
        if isinstance(prompts, Tensor) and (what := not_plain(prompts)):
            raise LlmlabError(
                f"prompts is {what}. Give an ordinary tensor of token ids, or a list."
            )
        rows = prompts if isinstance(prompts, list | tuple) else prompts.tolist()
        named = [(f"Prompt {index}", prompt) for index, prompt in enumerate(rows)]
    else:
        raise LlmlabError(f"prompts is a list, a .jsonl file or a text file, not {prompts!r:.80}.")
    if not named:
        raise LlmlabError(f"There are no prompts in {prompts!s:.80}. Give at least one.")

    entries = []
    for name, prompt in named:
        try:
            found = read_prompt(prompt, spec, model.tokenizer, new_tokens).rows
        except LlmlabError as error:
            raise LlmlabError(f"{name}: {error}") from None
        if len(found) > 1:
            raise LlmlabError(f"{name} is itself a batch of {len(found)}. List them one by one.")
        entries.append(Entry(prompt, found[0]))
    return entries


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise LlmlabError(
            f"Cannot read {path!s:.200}: {error.strerror}. To give a text itself, put it in a list."
        ) from None
    except UnicodeDecodeError as error:
        raise LlmlabError(
            f"{path} is not UTF-8 text, from byte {error.start:,}. Save it as UTF-8."
        ) from None


def _lines(path: Path) -> Iterator[tuple[str, object]]:
    # Not `splitlines`, which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(_text(path).split("\n"), 1):
        if not line.strip():
            continue
        name = f"Line {number} of {path}"
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise LlmlabError(f"{name} is not valid JSON: {error}.") from None
        if isinstance(value, Mapping):
            if len(keys := [key for key in _KEYS if key in value]) != 1:
                raise LlmlabError(f"{name} must have exactly one of the keys {', '.join(_KEYS)}.")
            value = value[keys[0]]
        yield name, value


def _pieces(model: Model, path: Path, length: int) -> list[list[int]]:
    """If the tokenizer starts a text with a special token, each piece starts with it too."""
    text = _text(path)
    if model.tokenizer is None:
        raise LlmlabError(
            f"This checkpoint has no tokenizer that llmlab can read, so it cannot take {path}. "
            "Give a list of lists of token ids."
        )
    if not text.strip():
        return []
    ids, around = model.tokenizer.encode(text), model.tokenizer.encode("")
    start = ids[:1] if ids[:1] == around[:1] else []
    step = length - len(start)
    return [start + ids[at : at + step] for at in range(len(start), len(ids), step)]
