import json
from pathlib import Path

import huggingface_hub
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from sentencepiece import sentencepiece_model_pb2

from llmlab import CheckpointError, LlmlabError
from llmlab.models.architecture.config import Config
from llmlab.models.checkpoint.gguf import vocabulary
from llmlab.models.checkpoint.gguf.splittings import SPLITTINGS
from llmlab.models.tokenizer import byte_level
from tests.models.checkpoint.gguf.converting import vocabulary_of
from tests.support import GPT2, PYTHIA, SMOLLM, load
from tests.vocabularies import CHATML, byte_level_json, sentencepiece_model, texts


def read(metadata, **changes):
    metadata = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return vocabulary.read(Config(metadata, "m.gguf"), "m.gguf")


def pieces_of(proto):
    pieces = sentencepiece_model_pb2.ModelProto.FromString(proto).pieces
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [piece.piece for piece in pieces],
        "tokenizer.ggml.scores": [piece.score for piece in pieces],
        "tokenizer.ggml.token_type": [piece.type for piece in pieces],
    }


@pytest.mark.parametrize("prefix", [True, False])
def test_pieces_give_the_ids_of_sentencepiece(prefix):
    proto = sentencepiece_model(add_dummy_prefix=prefix)
    ours, ends = read(pieces_of(proto), add_space_prefix=prefix)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=proto)
    assert ends == {2}
    for text in texts():
        assert ours.encode(text) == theirs.encode(text, add_bos=True), text
        assert ours.decode(ours.encode(text)[1:]) == text
    assert ours.encode("a</s>b") == [1, *theirs.encode("a"), 2, *theirs.encode("b")]


def test_gemmas_runs_of_white_space_are_tokens_of_their_own():
    proto = sentencepiece_model(add_dummy_prefix=False, user_defined_symbols="\n,\n\n,▁▁")
    metadata = pieces_of(proto)
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens[tokens.index("▁▁")] = "  "  # as the converter spells it
    ours, _ = read(metadata, add_space_prefix=False)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=proto)
    assert [ours.encode(text) for text in texts()] == theirs.encode(texts(), add_bos=True)


def test_gemmas_html_tag_ends_no_text():
    proto = sentencepiece_model(eos_piece="<eos>", user_defined_symbols="<end_of_turn>,</s>")
    assert read(pieces_of(proto))[1] == {2, 3}


def test_pieces_without_scores_are_flagged():
    metadata = pieces_of(sentencepiece_model())
    size = len(metadata["tokenizer.ggml.tokens"])
    with pytest.warns(UserWarning, match="every piece the same score"):
        read(metadata, scores=[-1000.0] * size, token_type=[1] * size)


def test_phi_3s_markers_swallow_white_space():
    metadata = pieces_of(sentencepiece_model(control_symbols="<|end|>"))
    (plain, ends), (phi, _) = read(metadata), read(metadata | {"general.name": "Phi3"})
    assert ends == {2, 3}
    assert phi.encode("<|end|>\n a<s>\n") == plain.encode("<|end|>a<s>\n")
    assert plain.encode("<|end|>\n a") != plain.encode("<|end|>a")


def test_merges_give_the_ids_of_the_original():
    theirs = tokenizers.Tokenizer.from_str(byte_level_json())
    theirs.add_tokens(["    ", "<think>"])
    metadata = vocabulary_of(theirs.to_str())
    metadata["tokenizer.ggml.tokens"].append("[PAD502]")
    metadata["tokenizer.ggml.token_type"].append(5)
    ours, _ = read(metadata)
    for text in texts("<|endoftext|>", "<think>", "[PAD502]"):
        assert ours.encode(text) == theirs.encode(text).ids, text
        assert ours.decode([*ours.encode(text), 502]) == text


def test_qwens_rule_is_that_of_transformers():
    rules = json.loads(byte_level_json())["model"]
    theirs = transformers.Qwen2Tokenizer(rules["vocab"], list(map(tuple, rules["merges"])))
    ours, _ = read(vocabulary_of(byte_level_json(), "qwen2"))
    assert [ours.encode(text) for text in texts()] == theirs(texts()).input_ids


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("llama-bpe", "It|'S| camelCase|,| | |123|45"),
        ("smollm", "It|'|S| camelCase|,|  |1|2|3|4|5"),
        ("falcon", "It|'|S| camelCase|,| | |123|45"),
        ("bloom", "It'S| camelCase|, | 12345"),
        ("tekken", "It|'S| camel|Case|,| | |1|2|3|4|5"),
        ("gpt-4o", "It'S| camel|Case|,| | |123|45"),
        ("deepseek-llm", "It|'|S| camelCase|,|  |12345"),
        ("deepseek-v3", "It|'S| camelCase|,|  |123|45"),
        ("kimi-k2", "It'S| camel|Case|,| | |123|45"),
        ("qwen35", "It|'S| camelCase|,| | |1|2|3|4|5"),
        ("deepseek-coder", "It|'|S| camelCase|,|  |1|2|3|4|5"),
    ],
)
def test_each_rule_splits_in_its_own_way(rule, words):
    split = byte_level.build({}, [], SPLITTINGS[rule]).pre_tokenizer.pre_tokenize_str
    assert "|".join(word for word, _ in split("It'S camelCase,  12345")).replace("Ġ", " ") == words


def test_kimi_keeps_chinese_out_of_other_words():
    split = byte_level.build({}, [], SPLITTINGS["kimi-k2"]).pre_tokenizer.pre_tokenize_str
    assert [span for _, span in split("ab\u4e16\u754ccd")] == [(0, 2), (2, 4), (4, 6)]


def test_gemma_4_merges_pieces_and_falls_back_to_bytes():
    kinds = {"<eos>": 3, "<bos>": 3, "<turn|>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)}
    kinds |= dict.fromkeys(["\u2581", "a", "b", "\n", "ab", "\u2581a", "\n\n"], 1)
    tokens, merges = list(kinds), ["a b", "\u2581 a", "\n \n"]
    ours, ends = read(
        {},
        model="gemma4",
        tokens=tokens,
        token_type=[*kinds.values()],
        merges=merges,
        bos_token_id=1,
    )
    ids = ours.encode(text := "a ab a\n\n\xe9")
    wanted = ["<bos>", "a", "\u2581", "ab", "\u2581a", "\n\n", "<0xC3>", "<0xA9>"]
    assert [tokens[i] for i in ids] == wanted
    assert (ours.decode(ids[1:]), ends) == (text, {0, 2})


def test_the_end_of_a_message_does_not_end_a_reply_of_gpt_oss():
    def ends(*markers):
        return read({}, model="gpt2", pre="gpt-4o", tokens=[*markers], token_type=[3] * 3)[1]

    assert ends("<|end|>", "<|return|>", "<|call|>") == {1, 2}
    assert ends("<|end|>", "<|user|>", "<|system|>") == {0}


def test_start_and_end_tokens():
    metadata = vocabulary_of(byte_level_json())
    (a,) = read(metadata)[0].encode("a")
    assert read(metadata, pre="llama-bpe")[0].encode("a") == [0, a]
    assert read(metadata, pre="llama-bpe", add_bos_token=False)[0].encode("a") == [a]
    assert read(metadata, add_bos_token=True, add_eos_token=True)[0].encode("a") == [0, a, 0]
    assert read(metadata, eot_token_id=7, padding_token_id=2**32 - 1)[1] == {0, 7}


def test_a_model_chats_and_stops(draft, path):
    draft.metadata |= {"tokenizer.chat_template": CHATML, "tokenizer.ggml.add_bos_token": True}
    model, ask = load(draft.write(path), kernels="eager"), [{"role": "user", "content": "Hi"}]
    assert model.tokenizer.encode_chat(ask) == [256, *b"<user>Hi", 256, *b"\n<assistant>"]
    ids = model.generate(ask, max_new_tokens=4).token_ids
    draft.metadata["tokenizer.ggml.eot_token_id"] = ids[0]
    stopped = load(draft.write(path), kernels="eager").generate(ask, max_new_tokens=4)
    assert (len(ids), stopped.token_ids) == (4, ids[:1])


@pytest.mark.parametrize(("key", "value"), [("pre", None), ("pre", "new"), ("model", "rwkv")])
def test_an_unknown_rule_is_not_guessed_at(draft, path, key, value):
    draft.metadata[f"tokenizer.ggml.{key}"] = value
    with pytest.warns(UserWarning, match=rf"tokenizer\.ggml\.{key} .* only ids"):
        model = load(draft.write(path), kernels="eager")
    with pytest.raises(LlmlabError, match="cannot take text"):
        model("Hello")
    assert model(torch.tensor([[1, 2]])).shape == (1, 2, 257)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tokens": [1, 2]}, "must be a list of str"),
        ({"token_type": [1]}, "an entry for each token"),
        ({"merges": None}, "merges = null must be"),
        ({"merges": ["no such"]}, "does not join"),
        ({"add_bos_token": True, "bos_token_id": 999}, "must be a token's id"),
        ({"model": "llama", "scores": [float("nan")] * 500}, "has a NaN"),
    ],
)
def test_nonsense_is_refused(changes, words):
    with pytest.raises(CheckpointError, match=rf"m\.gguf.*{words}"):
        read(vocabulary_of(byte_level_json()), **changes)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rule"), [(GPT2, "gpt-2"), (PYTHIA, "olmo"), (SMOLLM, "smollm")])
def test_published_vocabularies_keep_their_ids(name, rule):
    file = Path(huggingface_hub.hf_hub_download(name, "tokenizer.json"))
    theirs = tokenizers.Tokenizer.from_file(str(file))
    ours, _ = read(vocabulary_of(theirs.to_str(), rule))
    for text in texts("<|endoftext|>", "<|im_end|>"):
        assert ours.encode(text) == theirs.encode(text).ids, text
