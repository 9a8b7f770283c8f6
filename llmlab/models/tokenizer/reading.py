"""A checkpoint folder's tokenizer and end tokens."""

import json
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers

from llmlab.errors import CheckpointError
from llmlab.models.architecture.config import Config
from llmlab.models.files import read_json, read_text
from llmlab.models.tokenizer import byte_level, pieces
from llmlab.models.tokenizer.chat import ChatTemplate
from llmlab.models.tokenizer.files import Files, read_ids, read_merges, read_tokenizer_json
from llmlab.models.tokenizer.options import CONFIG, Options, read_options
from llmlab.models.tokenizer.special import add_tokens, set_ends, start_ids
from llmlab.models.tokenizer.text import Tokenizer

_SPLITTINGS = {
    **dict.fromkeys(("", "GPT2", "CodeGen"), byte_level.GPT2),
    "GPTNeoX": byte_level.NEOX,
    "Qwen2": byte_level.QWEN2,
    "Qwen3_5": byte_level.QWEN3_5,
}
_UNREAD = ("tiktoken.model", "tekken.json")  # Kimi's vocabulary, and Mistral's own format


def read_tokenizer(source: Files, config: Config) -> Tokenizer | None:
    """Built from tokenizer.json, or else tokenizer.model, or else vocab.json and merges.txt."""
    path = (
        source.find("tokenizer.json") or source.find("tokenizer.model") or source.find("vocab.json")
    )
    if path is None:
        if source.unreachable:
            _warn(
                f"The hub cannot be reached, and no tokenizer of {source.name} has been "
                "downloaded. The model takes only ids, and may miss end-of-text ids from "
                "generation_config.json."
            )
        elif unread := [name for name in _UNREAD if name in source.listing()]:
            _warn(
                f"{source.name} has its vocabulary only as {unread[0]}, which llmlab does not "
                "read. The model takes only ids: make them with the checkpoint's own tokenizer, "
                "or put a tokenizer.json beside the weights."
            )
        return None
    options = read_options(source, config)
    defaults = options.default_tokens()
    if path.name == "tokenizer.json":
        inner = _from_json(path, options)
    elif path.name == "tokenizer.model":
        inner, own = _from_pieces(path, options)
        defaults = own | defaults
    elif options.kind in _SPLITTINGS:
        inner = _from_merges(path, source.find("merges.txt"), options)
    else:
        _warn(
            f"{source.name} has no tokenizer.json, and llmlab does not know how its class, "
            f"{options.kind}Tokenizer, splits text. The model takes only ids."
        )
        return None

    named = {
        name: AddedToken(text, special=True, normalized=False)
        for name, text in defaults.items()
        if inner.token_to_id(text) is not None
    } | dict(options.named)
    if moved := add_tokens(inner, options.added, [*named.values(), *options.unnamed]):
        _warn(
            f"The tokenizer files of {source.name} contradict each other: {moved[0]}. A prompt "
            "that holds this token may not get the id that the model was trained with."
        )
    inner.encode_special_tokens = bool(options.stated("split_special_tokens"))
    texts = {name: token.content for name, token in named.items()}
    _start_and_end(inner, path, options, texts)
    return Tokenizer(inner, _chat_template(source, options.config, texts))


def read_eos_ids(source: Files, config: Config) -> frozenset[int]:
    """The ids that end a text, from generation_config.json or else from the model's config."""
    sections = [config, config.section("text_config")]
    if path := source.find("generation_config.json"):
        sections.insert(0, Config(read_json(path), str(path)))
    for section in sections:
        if (value := section.values.get("eos_token_id")) is not None:
            ids = value if isinstance(value, list) else [value]
            if not all(type(token_id) is int for token_id in ids):
                raise section.error("eos_token_id", "must be a token id or a list of them")
            return frozenset(ids)
    return frozenset()


def _from_json(path: Path, options: Options) -> tokenizers.Tokenizer:
    """Use the file's rules, except that tokenizer_config.json decides on a prefix space."""
    inner = read_tokenizer_json(path)
    wanted = options.stated("add_prefix_space")
    if options.kind == "Llama" and (prefixed := _plain_prefix(inner)) is not None:
        pieces.set_spaces(inner, _llama_prefix(options, prefixed if wanted is None else wanted))
    elif options.kind in ("GPT2", "GPTNeoX", "Qwen2", "Qwen3_5") and wanted is not None:
        split: Any = inner.pre_tokenizer  # the stubs do not know that a Sequence is iterable
        several = isinstance(split, pre_tokenizers.Sequence)
        for step in split if several else [split]:
            if isinstance(step, pre_tokenizers.ByteLevel):
                step.add_prefix_space = wanted
    return inner


def _plain_prefix(inner: tokenizers.Tokenizer) -> bool | None:
    """Whether it adds a prefix space. `None` if it has rules beyond SentencePiece's for spaces."""
    steps = []
    for part, key in ((inner.normalizer, "normalizers"), (inner.pre_tokenizer, "pretokenizers")):
        if part is not None:
            state = json.loads(part.__getstate__())
            steps += state.get(key, [state])
    prefixed = spells = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": pieces.SPACE}:
                prefixed = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": pieces.SPACE}:
                spells = True
            case {"type": "Metaspace", "replacement": pieces.SPACE, "split": False}:
                prefixed, spells = prefixed or step["prepend_scheme"] != "never", True
            case _:
                return None
    return prefixed if spells else None


def _llama_prefix(options: Options, prefixed: bool) -> pieces.Prefix:
    return "never" if not prefixed else "always" if options.stated("legacy") else "first"


def _from_pieces(path: Path, options: Options) -> tuple[tokenizers.Tokenizer, dict[str, str]]:
    vocabulary, tokens = pieces.read_model(path)
    # Fine-tuned models rename reserved pieces, by listing an added token under the same id.
    kept = {piece.text for i, piece in enumerate(vocabulary.pieces) if i not in options.added}
    names = {i: token.content for i, token in options.added.items() if token.content not in kept}
    renamed = [p._replace(text=names.get(i, p.text)) for i, p in enumerate(vocabulary.pieces)]
    vocabulary = replace(vocabulary, pieces=renamed)
    prefixed = vocabulary.prefix != "never"
    if options.kind == "Llama" and not vocabulary.unigram:
        wanted = options.stated("add_prefix_space")
        prefix = _llama_prefix(options, prefixed if wanted is None else wanted)
        vocabulary = pieces.Pieces(renamed, prefix, split_defined=False)
    elif prefixed:
        if options.stated("legacy") is False:
            vocabulary = replace(vocabulary, prefix="first")
        for token in options.added.values():  # normalised, it would match only after a space
            token.__setstate__(token.__getstate__() | {"normalized": False})
    return pieces.build(vocabulary, str(path)), tokens


def _from_merges(path: Path, merges_file: Path | None, options: Options) -> tokenizers.Tokenizer:
    if merges_file is None:
        raise CheckpointError(f"{path} has no merges.txt beside it. Download that too.")
    ids = read_ids(path)
    merges = byte_level.pairs(read_merges(merges_file), ids, str(merges_file))
    made = {left + right for left, right in merges}
    unmade = sum(
        any(token[:cut] in ids and token[cut:] in ids for cut in range(1, len(token)))
        for token in ids.keys() - made - {token.content for token in options.added.values()}
    )
    if not ids or unmade > len(ids) // 100:
        raise CheckpointError(
            f"{merges_file} is truncated, or belongs to another vocabulary: no merge makes "
            f"{unmade:,} of the {len(ids):,} tokens in {path.name}. Download both again."
        )
    prefix_space = bool(options.stated("add_prefix_space"))
    return byte_level.build(ids, merges, _SPLITTINGS[options.kind], prefix_space=prefix_space)


def _start_and_end(
    inner: tokenizers.Tokenizer, path: Path, options: Options, texts: dict[str, str]
) -> None:
    start, end = options.stated("add_bos_token"), options.stated("add_eos_token")
    if path.name != "tokenizer.json":
        set_ends(
            inner,
            texts.get("bos_token") if start else None,
            texts.get("eos_token") if end else None,
        )
        if start is None and path.name == "tokenizer.model" and "bos_token" in texts:
            _warn(
                f"{path.with_name(CONFIG)} does not set add_bos_token, so prompts get no start "
                "token, as in transformers 5. Most SentencePiece models need one: set it to true."
            )
    elif start is not None and "bos_token" in texts and start != bool(start_ids(inner)):
        _warn(
            f"{path} adds {'no' if start else 'a'} start token, though {CONFIG} has "
            f"add_bos_token = {json.dumps(start)}. llmlab follows tokenizer.json, as transformers "
            "5 does. To choose for yourself, pass token ids."
        )


def _chat_template(source: Files, config: Config, tokens: dict[str, str]) -> ChatTemplate | None:
    if path := source.find("chat_template.jinja"):
        return ChatTemplate(read_text(path), str(path), tokens)
    path = source.find(CONFIG)
    if not config.values.get("chat_template") and (other := source.find("chat_template.json")):
        path, config = other, Config(read_json(other), str(other))
    text = config.values.get("chat_template")
    if isinstance(text, list) and all(isinstance(each, dict) for each in text):
        text = {str(each.get("name")): each.get("template") for each in text}
    if isinstance(text, dict):
        text = text.get("default")
    if text is not None and not isinstance(text, str):
        raise config.error("chat_template", "must be a template, or a list of named ones")
    return ChatTemplate(text, str(path), tokens) if text else None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
