"""Small trained vocabularies, and awkward text to try them on."""

import io
import random
from functools import cache

import sentencepiece
import tokenizers

_LINES = [
    "The quick brown fox jumps over the lazy dog, and it's not the first time.",
    "In 2024 there were 1234567 bananas;  they'll cost $3.50 (or 350 cents)!",
    "def f(x):\n    return x ** 2  # the square\n\n\tprint(f(10))",
    "Caf\u00e9 na\u00efve \u9999\u8549 THE END... IT'S over",
]
_BITS = [
    *" ".join(_LINES).split(" "),
    *[" ", " ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "\u00a0"],
    *["e\u0301", "\ufb01", "\U0001f34c", "7", "007", "\u0663", "'", "?!"],
]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def texts(*special, count=150):
    pick = random.Random(0)
    bits = [*_BITS, *special * 6]
    return _LINES + [
        pick.choice(["", " "]).join(pick.choices(bits, k=pick.randint(1, 9))) for _ in range(count)
    ]


@cache
def sentencepiece_model(**options):
    """The bytes of a tokenizer.model, by default of Llama's kind."""
    file = io.BytesIO()
    llama = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_LINES * 3),
        model_writer=file,
        vocab_size=420,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **llama | options,
    )
    return file.getvalue()


@cache
def byte_level_json():
    """A tokenizer.json. It has merges across words, so a wrong splitting rule gives other ids."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>"],
        show_progress=False,
    )
    inner.train_from_iterator(texts(), trainer)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return inner.to_str()
