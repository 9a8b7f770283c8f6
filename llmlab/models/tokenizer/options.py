"""What `tokenizer_config.json` and its older companions say about a vocabulary."""

from collections.abc import Mapping
from dataclasses import dataclass

from tokenizers import AddedToken

from llmlab.models.architecture.config import Config
from llmlab.models.files import read_json
from llmlab.models.tokenizer.files import Files, read_ids

CONFIG = "tokenizer_config.json"

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN3_5 = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_CLASSES = {
    **dict.fromkeys(("gpt2", "gptj"), "GPT2"),
    **dict.fromkeys(("gpt_neox", "mpt", "olmoe"), "GPTNeoX"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), "Qwen2"),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), "Qwen2"),
    **dict.fromkeys(_QWEN3_5, "Qwen3_5"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "Gemma"),
}
_MISNAMED = ("qwen2", *_QWEN3_5)  # their checkpoints name wrong classes
# These name LlamaTokenizer, but transformers gives them the generic class.
_NOT_LLAMA = ("mistral", "mixtral", "mistral3", "ministral3", "phi3")
_END = "<|endoftext|>"
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END)
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END)
_DEFAULT_TOKENS = {
    "GPT2": _GPT2_TOKENS,
    "GPTNeoX": _GPT2_TOKENS | {"pad_token": "<|padding|>"},
    "Qwen2": _QWEN_TOKENS,
    "Qwen3_5": _QWEN_TOKENS,
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")},
}


@dataclass(frozen=True)
class Options:
    config: Config  # empty if there is no such file
    kind: str  # the name of transformers' class, without "Tokenizer"; "" for the generic one
    added: Mapping[int, AddedToken]
    named: Mapping[str, AddedToken]  # by "bos_token" and the like
    unnamed: list[AddedToken]  # the other special tokens

    def stated(self, key: str) -> bool | None:
        """A flag's value, or `None` if the file does not set it."""
        return None if self.config.values.get(key) is None else self.config.flag(key, default=False)

    def default_tokens(self) -> dict[str, str]:
        """The class's default special tokens, apart from those that the config sets."""
        defaults = _DEFAULT_TOKENS.get(self.kind, {})
        return {name: text for name, text in defaults.items() if name not in self.config.values}


def read_options(source: Files, model: Config) -> Options:
    path = source.find(CONFIG)
    config = Config(read_json(path) if path else {}, str(path))
    listed = config.section("added_tokens_decoder")
    added = {}
    for key in listed.values:
        if not key.isdecimal() or len(key) > 9:
            raise listed.error(key, "is not listed under a token id")
        added[int(key)] = _token(listed, key, listed.values[key], special=False)

    older = "added_tokens_decoder" not in config.values
    sections = [config]
    if older and (path := source.find("special_tokens_map.json")):
        sections.append(Config(read_json(path), str(path)))
    named, unnamed = {}, []
    for section in sections:
        for key, value in section.values.items():
            if key.endswith("_token") and not key.startswith("add_") and value:
                named[key] = _token(section, key, value, special=True)
            elif key in ("additional_special_tokens", "extra_special_tokens") and value:
                if isinstance(value, dict):
                    named |= {n: _token(section, key, v, special=True) for n, v in value.items()}
                elif isinstance(value, list):
                    unnamed += [_token(section, key, each, special=True) for each in value]
                else:
                    raise section.error(key, "must be a list of tokens")
    if older and (path := source.find("added_tokens.json")):
        special = {token.content for token in (*named.values(), *unnamed)}
        for text, token_id in read_ids(path).items():
            added[token_id] = AddedToken(
                text, special=text in special, normalized=text not in special
            )
    kind = _kind(config, model)
    if kind == "CodeLlama":  # Llama's rules, with other defaults
        kind, config = "Llama", config.defaulting(add_bos_token=True).overriding(legacy=False)
    return Options(config, kind, added, named, unnamed)


def _kind(config: Config, model: Config) -> str:
    model_type = str(model.values.get("model_type"))
    declared = config.values.get("tokenizer_class") or model.values.get("tokenizer_class")
    if declared is None or model_type in _MISNAMED:
        return _CLASSES.get(model_type, "")
    kind = str(declared).removesuffix("Fast").removesuffix("Tokenizer")
    generic = kind in ("PreTrained", "TokenizersBackend")
    return "" if generic or (kind == "Llama" and model_type in _NOT_LLAMA) else kind


def _token(config: Config, key: str, value: object, *, special: bool) -> AddedToken:
    match value:
        case str(text):
            return AddedToken(text, special=special, normalized=not special)
        case {"content": str(text), **rest}:
            flags = {flag: rest[flag] for flag in _FLAGS if rest.get(flag) is not None}
            if all(type(flag) is bool for flag in flags.values()):
                special = special or bool(flags.get("special"))
                return AddedToken(text, **{"normalized": not special, **flags, "special": special})
    raise config.error(key, 'must be a token: a string, or an object with a "content"')
