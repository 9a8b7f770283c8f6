"""How byte-level vocabularies split text into words. A GGUF file has only the rule's name."""

from llmlab.models.tokenizer.byte_level import GPT2, GPT2_WORDS, NEOX, QWEN2, Splitting, words

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_THREE_DIGITS = r"\p{N}{1,3}"


def _cased_words(numbers: str, ending: str = "") -> tuple[str]:
    """A word ends where a capital follows a small letter."""
    return (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{numbers}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )


_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3")
_TEKKEN = ("tekken",)
_NAMES: dict[tuple[str, ...], Splitting] = {
    ("gpt-2", "phi-2"): GPT2,
    ("mpt", "olmo"): NEOX,
    ("qwen2", "deepseek-r1-qwen"): QWEN2,
    ("starcoder", "refact", "smollm", "codeshell"): Splitting((r"\p{N}", GPT2_WORDS)),
    ("falcon",): Splitting((r"[\p{P}$+<=>^~|`]+", GPT2_WORDS, "[0-9][0-9][0-9]")),
    ("bloom", "poro-chat", "gpt3-finnish"): Splitting(
        (r" ?[^(\s|.,!?" + "\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+",)
    ),
    ("deepseek-coder",): Splitting(
        (
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            r"\p{N}",
        )
    ),
    ("dbrx", "smaug-bpe"): Splitting((words(_THREE_DIGITS),)),
    _LLAMA3: Splitting((words(_THREE_DIGITS),), whole_words=True),
    _TEKKEN: Splitting(_cased_words(r"\p{N}"), whole_words=True),
    ("gpt-4o",): Splitting(_cased_words(_THREE_DIGITS, "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")),
}

SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names}
WITH_START_TOKEN = (*_LLAMA3, *_TEKKEN)  # unless the file says otherwise
