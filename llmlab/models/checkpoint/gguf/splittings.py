"""How byte-level vocabularies split text into words. A GGUF file has only the rule's name."""

from llmlab.models.tokenizer.byte_level import (
    GPT2,
    GPT2_WORDS,
    NEOX,
    QWEN2,
    QWEN3_5,
    Splitting,
    words,
)

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_THREE_DIGITS = r"\p{N}{1,3}"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(numbers: str, ending: str = "", *, but: str = "", after_signs: str = "/") -> str:
    """A word ends where a capital follows a small letter. The letters in `but` are in no word."""
    upper, lower = (f"[{case}&&[^{but}]]" if but else case for case in (_UPPER, _LOWER))
    return (
        rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}|{numbers}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{_SPACES}"
    )


# DeepSeek's first vocabulary lists its letters: those that have a case, but for some later ones.
_LISTED_LETTER = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}"
    r"\x{a790}-\x{a7fa}\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]]"
)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_KIMI = r"\p{Han}+|" + _cased_words(_THREE_DIGITS, _CONTRACTION, but=r"\p{Han}", after_signs="")
_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2")
_TEKKEN = ("tekken", "pixtral")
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
            _CJK,
            r"\p{N}",
        )
    ),
    ("deepseek-llm",): Splitting(
        (
            r"[\r\n]",
            rf"\s?{_LISTED_LETTER}+",
            r"\s?[!-/:-~" + "\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _CJK,
            r"\p{N}+",
        )
    ),
    ("dbrx", "smaug-bpe"): Splitting((words(_THREE_DIGITS),)),
    _LLAMA3: Splitting((words(_THREE_DIGITS),), whole_words=True),
    _TEKKEN: Splitting((_cased_words(r"\p{N}"),), whole_words=True),
    ("gpt-4o", "minimax-m2"): Splitting((_cased_words(_THREE_DIGITS, _CONTRACTION),)),
    ("kimi-k2",): Splitting((_KIMI,)),
    ("qwen35",): QWEN3_5,
    ("glm4", "glm5"): Splitting((words(_THREE_DIGITS),), whole_words=True),
    ("deepseek-v3",): Splitting(
        (
            _THREE_DIGITS,
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
}

SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names}
WITH_START_TOKEN = (*_LLAMA3, *_TEKKEN)  # unless the file says otherwise
