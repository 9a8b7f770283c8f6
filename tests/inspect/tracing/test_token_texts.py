"""Tokens that hold only part of a character."""

import pandas as pd
import pytest
import tokenizers
import torch

import llmlab
from llmlab.inspect.tracing.trace import trace_record
from llmlab.models.tokenizer import Tokenizer
from llmlab.models.tokenizer.partial import in_context, join_tokens, spell_piece
from tests.support import plant, use


def test_the_verdict_the_map_and_the_table_show_the_character(model, tmp_path):
    with model.hook("blocks.1.ln1", plant((0, 2, 0), torch.nan)):
        llmlab.trace(model, "a😀香").save(tmp_path / "run")
    run = llmlab.load_trace(tmp_path / "run")
    assert 'token 2 "😀[2/4]"' in str(run.onset)
    labels = trace_record(run).token_labels(0)
    assert " ".join(labels) == "a 😀[1/4] 😀[2/4] 😀[3/4] 😀[4/4] 香[1/3] 香[2/3] 香[3/3]"
    run.to_csv(tmp_path / "stats.csv")
    assert set(pd.read_csv(tmp_path / "stats.csv").text) == {"a😀香"}


def test_a_comparison_shows_the_character_or_the_bytes(model):
    use(model, "add", lambda a, b: a + 2 * b, 0)
    result = llmlab.compare(model, "香")
    assert 'token 0 "香[1/3]"' in str(result.first)
    assert result.positions.text.tolist() == ["<0xE9>", "<0xA6>", "<0x99>"]


@pytest.mark.parametrize(
    ("texts", "labels", "joined"),
    [
        ([" <0xF0><0x9F>", "<0x98><0x80>!"], [" 😀[1/2]", "😀[2/2]!"], " 😀!"),
        (
            ["<0xE9>", "<0xA6><0x99><0xE8>", "<0x95><0x89>"],
            ["香[1/2]", "香[2/2]蕉[1/2]", "蕉[2/2]"],
            "香蕉",
        ),
        (["<0xE9>", "a", "", "<0xA6>"], ["<0xE9>", "a", "", "<0xA6>"], "<0xE9>a<0xA6>"),
        (["\ufffd", "<0x41>"], ["\ufffd", "<0x41>"], "\ufffd<0x41>"),
    ],
)
def test_bytes_become_a_character_only_where_it_is_whole(texts, labels, joined):
    assert (in_context(texts), join_tokens(texts)) == (labels, joined)


def test_any_cut_through_a_byte_level_text_keeps_its_bytes():
    text = "".join(map(chr, range(0x100))) + "香😀"
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((piece, _),) = split.pre_tokenize_str(text)
    for cut in range(len(piece)):
        assert join_tokens([spell_piece(piece[:cut]), spell_piece(piece[cut:])]) == text


def test_a_vocabulary_that_falls_back_on_bytes():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    inner.decoder = tokenizers.decoders.ByteFallback()
    tokenizer = Tokenizer(inner)
    texts = list(map(tokenizer.token_text, tokenizer.encode("aé")))
    assert (texts, in_context(texts)) == (["a", "<0xC3>", "<0xA9>"], ["a", "é[1/2]", "é[2/2]"])
