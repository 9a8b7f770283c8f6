"""The tokenizer in a GGUF file's metadata."""

import math
import warnings
from dataclasses import replace
from typing import Any

import tokenizers
from tokenizers import AddedToken

from llmlab.models.architecture.config import Config
from llmlab.models.checkpoint.gguf.splittings import SPLITTINGS, WITH_START_TOKEN
from llmlab.models.tokenizer import Tokenizer, byte_level, pieces
from llmlab.models.tokenizer.chat import ChatTemplate
from llmlab.models.tokenizer.pieces import Kind, Piece
from llmlab.models.tokenizer.special import set_ends

_KEY = "tokenizer.ggml."
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SPECIAL = (Kind.CONTROL, Kind.UNKNOWN)
# GGUF has keys for only three end tokens, so llama.cpp also recognises these by their text.
_ENDS = frozenset(
    {
        *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
        *("<end_of_turn>", "<eos>", "<EOT>", "<turn|>", "<|tool_response>", "[EOT]", "[e~["),
        *("[EOS]", "<|return|>", "<|call|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    }
)


def read(metadata: Config, path: str) -> tuple[Tokenizer | None, frozenset[int]]:
    """The tokenizer, and the ids that end a text."""
    own = {k.removeprefix(_KEY): v for k, v in metadata.values.items() if k.startswith(_KEY)}
    stated = Config(own, path, _KEY)
    model, rule = own.get("model"), own.get("pre")
    if model in (None, "none", "no_vocab"):
        return None, frozenset()
    texts = _listed(stated, "tokens", str)
    kinds = _listed(stated, "token_type", int, [Kind.NORMAL.value] * len(texts))
    defaults = {"bos": 1, "eos": 2, "unknown": 0} if model == "llama" and len(texts) > 2 else {}
    ids = {
        name: stated.size(f"{name}_token_id", default=defaults.get(name, -1), least=0, most=2**32)
        for name in (*_NAMED, "eot", "eom")
    }
    # Some files write -1 for a token that they do not have.
    ids = {name: i for name, i in ids.items() if 0 <= i < len(texts)}
    ends = {ids[name] for name in ("eos", "eot", "eom") if name in ids}
    ends |= {i for i, text in enumerate(texts) if text in _ENDS and kinds[i] != Kind.NORMAL}
    # Only as a control token: in Gemma's vocabulary, "</s>" is the HTML tag.
    ends |= {i for i, text in enumerate(texts) if text == "</s>" and kinds[i] == Kind.CONTROL}
    if {"<|return|>", "<|call|>"} <= {texts[i] for i in ends}:  # gpt-oss's reply has many messages
        ends -= {i for i in ends if texts[i] == "<|end|>"}

    if model == "gemma4":
        inner = _from_merged_pieces(stated, texts, kinds, path)
    elif model == "llama":
        inner = _from_pieces(stated, texts, kinds, path)
        if any(
            name in str(metadata.values.get("general.name")).lower() for name in ("phi-3", "phi3")
        ):
            _strip_after_special(inner)
    elif model == "gpt2" and isinstance(rule, str) and rule in SPLITTINGS:
        inner = _from_merges(stated, texts, kinds, SPLITTINGS[rule], path)
    else:
        key = "pre" if model == "gpt2" else "model"
        problem = stated.error(key, "does not tell llmlab how to split text")
        warnings.warn(f"{problem} The model takes only ids.", stacklevel=4)
        return None, frozenset(ends)

    named = {token: texts[ids[name]] for name, token in _NAMED.items() if name in ids}
    usual = {"bos": model in ("llama", "gemma4") or rule in WITH_START_TOKEN, "eos": False}
    added = []
    for name, default in usual.items():
        wanted, text = stated.flag(f"add_{name}_token", default=default), named.get(_NAMED[name])
        if wanted and (not text or inner.token_to_id(text) is None):
            raise stated.error(
                f"{name}_token_id", "must be a token's id, since texts are to get it"
            )
        added.append(text if wanted else None)
    set_ends(inner, *added)

    text = metadata.values.get("tokenizer.chat_template")
    if text is not None and not isinstance(text, str):
        raise metadata.error("tokenizer.chat_template", "must be a template")
    return Tokenizer(inner, ChatTemplate(text, path, named) if text else None), frozenset(ends)


def _from_pieces(
    stated: Config, texts: list[str], kinds: list[int], path: str
) -> tokenizers.Tokenizer:
    scores = _listed(stated, "scores", float, [0.0] * len(texts))
    if any(map(math.isnan, scores)):
        raise stated.error("scores", "has a NaN. Download the file again")
    ranked = [s for s, kind in zip(scores, kinds, strict=True) if kind == Kind.NORMAL]
    if len(ranked) > 256 and min(ranked) == max(ranked):
        warnings.warn(
            f"{path} gives every piece the same score, as the converter does without a "
            "tokenizer.model. llmlab merges them in the order of their ids, so prompts may get "
            "other ids than in llama.cpp or the original. To be sure of them, pass token ids.",
            stacklevel=5,
        )
    prefixed = stated.flag("add_space_prefix", default=True)
    vocabulary = pieces.Pieces(
        list(map(Piece, texts, scores, kinds)),
        "regardless" if prefixed else "never",
        split_defined=False,
    )
    return pieces.build(vocabulary, path)


def _strip_after_special(inner: tokenizers.Tokenizer) -> None:
    """Phi-3's special tokens absorb the white space after them. GGUF does not record that."""
    tokens = inner.get_added_tokens_decoder().values()
    inner.add_tokens(
        [
            AddedToken(token.content, rstrip=True, normalized=False, special=token.special)
            for token in tokens
            if token.content not in ("<unk>", "<s>", "<|endoftext|>")
        ]
    )


def _from_merges(
    stated: Config, texts: list[str], kinds: list[int], splitting: byte_level.Splitting, path: str
) -> tokenizers.Tokenizer:
    ids = {text: i for i, text in enumerate(texts) if kinds[i] != Kind.UNUSED}
    only_bytes = "merges" not in stated.values and kinds.count(Kind.NORMAL) <= 256
    merges = [] if only_bytes else byte_level.pairs(_listed(stated, "merges", str), ids, path)
    splitting = replace(splitting, nfc=stated.flag("normalizer.nfc", default=splitting.nfc))
    prefixed = stated.flag("add_space_prefix", default=False)
    inner = byte_level.build(ids, merges, splitting, prefix_space=prefixed)
    _add_whole_tokens(inner, texts, kinds)
    return inner


def _from_merged_pieces(
    stated: Config, texts: list[str], kinds: list[int], path: str
) -> tokenizers.Tokenizer:
    """Gemma 4 has SentencePiece's spaces and bytes, and a list of merges in place of scores."""
    ids = {text: i for i, text in enumerate(texts)}
    merges = byte_level.pairs(_listed(stated, "merges", str), ids, path)
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    pieces.set_spaces(inner, "never")
    _add_whole_tokens(inner, texts, kinds)
    return inner


def _add_whole_tokens(inner: tokenizers.Tokenizer, texts: list[str], kinds: list[int]) -> None:
    inner.add_tokens(
        [
            AddedToken(text, special=kind in _SPECIAL, normalized=False)
            for text, kind in zip(texts, kinds, strict=True)
            if kind in (*_SPECIAL, Kind.USER_DEFINED)
        ]
    )


def _listed(stated: Config, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
    """The list under `key`. With a `default`, it must have the same length as that."""
    values = stated.values.get(key, default)
    if type(values) is not list or not all(type(value) is kind for value in values):
        raise stated.error(key, f"must be a list of {kind.__name__}. Convert the model again")
    if default is not None and len(values) != len(default):
        raise stated.error(key, "must have an entry for each token. Convert the model again")
    return values
