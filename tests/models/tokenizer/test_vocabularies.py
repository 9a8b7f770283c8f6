import json
import shutil
import warnings

import huggingface_hub
import pytest
import sentencepiece
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2

from llmlab import CheckpointError
from llmlab.models.checkpoint.source import Source
from llmlab.models.tokenizer.reading import read_eos_ids, read_tokenizer
from tests.support import GPT2, PYTHIA, SMOLLM, load
from tests.vocabularies import byte_level_json, sentencepiece_model, texts

LLAMA = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
PIECE_TEXTS = texts("<s>", "</s>", "<unk>", "<extra>", "[tool]")
BYTE_TEXTS = texts("<|endoftext|>", "<extra>")
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def write(folder, model_type, **files):
    for name, value in {"config": {"model_type": model_type}, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def write_pieces(folder, **options):
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(**options))
    return len(sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(**options)))


def write_merges(folder):
    inner = tokenizers.Tokenizer.from_str(byte_level_json())
    inner.model.save(str(folder))
    return inner.get_vocab_size()


def ours(folder):
    source = Source("test", folder)
    return read_tokenizer(source, source.config())


def assert_as_transformers(folder, samples):
    mine, theirs = ours(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in samples:
        ids = theirs(text).input_ids
        assert mine.encode(text) == ids, text
        assert mine.decode(ids) == theirs.decode(ids), text


@pytest.mark.parametrize(
    ("model_type", "config", "training"),
    [
        ("llama", LLAMA, {}),
        ("llama", LLAMA | {"legacy": True}, {}),
        ("llama", LLAMA | {"add_prefix_space": False}, {}),
        ("llama", LLAMA | {"add_bos_token": False, "add_eos_token": True}, {}),
        ("llama", LLAMA | {"split_special_tokens": True}, {}),
        ("llama", LLAMA, {"user_defined_symbols": "[tool]"}),
        ("llama", LLAMA, {"remove_extra_whitespaces": True}),
        ("llama", {"add_bos_token": True}, {}),
        ("llama", {"tokenizer_class": "CodeLlamaTokenizer"}, {}),
        ("mistral", LLAMA, {}),
        ("mistral", LLAMA | {"legacy": False}, {"user_defined_symbols": "[tool]"}),
        ("phi3", LLAMA | {"legacy": False}, {}),
        ("llama", {"add_bos_token": True}, {"add_dummy_prefix": False, "byte_fallback": False}),
        (
            "llama",
            {"add_bos_token": True},
            {
                "model_type": "unigram",
                "normalization_rule_name": "nmt_nfkc",
                "remove_extra_whitespaces": True,
            },
        ),
    ],
)
def test_sentencepiece_gives_the_ids_of_transformers(tmp_path, model_type, config, training):
    size = write_pieces(tmp_path, **training)
    added = {size: {"content": "<extra>", "rstrip": True, "special": True, "normalized": False}}
    write(tmp_path, model_type, tokenizer_config=config | {"added_tokens_decoder": added})
    assert_as_transformers(tmp_path, PIECE_TEXTS)


def test_gemmas_pieces_give_the_ids_of_sentencepiece(tmp_path):
    training = {
        "add_dummy_prefix": False,
        "user_defined_symbols": "\n,\n\n,▁▁",
        "bos_piece": "<bos>",
    }
    write_pieces(tmp_path, **training)
    write(tmp_path, "gemma2", tokenizer_config={"add_bos_token": True})
    mine = ours(tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(**training))
    for text in texts():
        assert mine.encode(text) == theirs.encode(text, add_bos=True), text


def test_pieces_merge_by_score_and_not_by_id(tmp_path):
    """Llama's runs of spaces have low ids, but merge last."""
    model = sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model())
    for piece in model.pieces:
        piece.score = -1000 - piece.score
    (tmp_path / "tokenizer.model").write_bytes(model.SerializeToString())
    write(tmp_path, "llama", tokenizer_config=LLAMA)
    mine, samples = ours(tmp_path), [text for text in texts() if not text.startswith(" ")]
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
    expected = theirs.encode(samples, add_bos=True)
    assert [mine.encode(text) for text in samples] == expected
    assert transformers.AutoTokenizer.from_pretrained(tmp_path)(samples).input_ids != expected


def test_a_reserved_piece_takes_its_new_name(tmp_path):
    write_pieces(tmp_path, control_symbols="[control_3]")
    added = {3: {"content": "<extra>", "special": True}}
    write(tmp_path, "mistral", tokenizer_config=LLAMA | {"added_tokens_decoder": added})
    assert ours(tmp_path).encode("<extra>") == [1, 3]
    assert_as_transformers(tmp_path, PIECE_TEXTS)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "mixtral"])
@pytest.mark.parametrize("stated", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_tokenizer_json_gives_the_ids_of_transformers(tmp_path, model_type, stated):
    write_pieces(tmp_path)
    write(tmp_path, "llama", tokenizer_config=LLAMA)
    inner = transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer
    n = tokenizers.normalizers  # as it was published
    inner.normalizer, inner.pre_tokenizer = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")]), None
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer.model").write_bytes(LFS)  # it is not needed
    write(tmp_path, model_type, tokenizer_config=LLAMA | stated)
    assert ours(tmp_path).encode("a")[0] == 1
    assert_as_transformers(tmp_path, PIECE_TEXTS)
    if model_type == "llama":
        code_llama = LLAMA | stated | {"tokenizer_class": "CodeLlamaTokenizer"}
        write(tmp_path, model_type, tokenizer_config=code_llama)
        assert_as_transformers(tmp_path, PIECE_TEXTS)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gpt2", {}),
        ("gpt2", {"add_prefix_space": True, "add_bos_token": True}),
        ("gpt_neox", {}),
        ("qwen2", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("qwen3", {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None}),
        ("qwen3_moe", {}),
        ("olmoe", {}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "bos_token": {"content": "<extra>"}}),
    ],
)
def test_merges_give_the_ids_of_transformers(tmp_path, model_type, config):
    size = write_merges(tmp_path)
    if isinstance(config.get("bos_token"), dict):
        config = config | {"bos_token": config["bos_token"] | {"__type": "AddedToken"}}
    write(tmp_path, model_type, tokenizer_config=config, added_tokens={"<extra>": size})
    assert_as_transformers(tmp_path, BYTE_TEXTS)


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer_config": {"add_prefix_space": True}},
        {"tokenizer_config": {"additional_special_tokens": ["<extra>"]}},
        {"tokenizer_config": {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}},
        {"special_tokens_map": {"pad_token": {"content": "<extra>", "lstrip": True}}},
    ],
)
def test_tokenizer_json_takes_what_the_other_files_add(tmp_path, files):
    (tmp_path / "tokenizer.json").write_text(byte_level_json())
    write(tmp_path, "gpt2", **files)
    assert_as_transformers(tmp_path, BYTE_TEXTS)


def test_a_start_token_in_doubt_is_flagged(tmp_path):
    write_pieces(tmp_path)
    write(tmp_path, "llama", tokenizer_config={"tokenizer_class": "LlamaTokenizer"})
    with pytest.warns(UserWarning, match="does not set add_bos_token"):
        assert_as_transformers(tmp_path, ["the fox"])
    (tmp_path / "tokenizer.json").write_text(byte_level_json())
    write(tmp_path, "gpt2", tokenizer_config={"add_bos_token": True})
    with pytest.warns(UserWarning, match="adds no start token, though"):
        assert_as_transformers(tmp_path, ["the fox"])
    write(tmp_path, "gpt2", tokenizer_config={"add_bos_token": False})
    with warnings.catch_warnings(action="error"):
        ours(tmp_path)


def test_an_added_token_that_misses_its_id_is_flagged(tmp_path):
    write_merges(tmp_path)
    write(tmp_path, "gpt2", added_tokens={"<extra>": 9000})
    with pytest.warns(UserWarning, match="'<extra>' is listed as 9000"):
        ours(tmp_path)


@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_5"])
def test_only_qwen3_5_keeps_a_combining_mark_in_its_word(tmp_path, model_type):
    inner = tokenizers.Tokenizer.from_str(byte_level_json())
    [(word, _)] = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str("q̃")
    ids = inner.get_vocab(with_added_tokens=False)
    write(tmp_path, model_type, vocab=ids | {word[:2]: len(ids)})
    inner.model.save(str(tmp_path), "old")
    merges = (tmp_path / "old-merges.txt").read_text()
    (tmp_path / "merges.txt").write_text(f"{merges}{word[0]} {word[1]}\n")
    assert (len(ids) in ours(tmp_path).encode("q̃")) == (model_type == "qwen3_5")
    named = (
        transformers.Qwen3_5Tokenizer if model_type == "qwen3_5" else transformers.Qwen2Tokenizer
    )
    vocab, merges = tokenizers.models.BPE.read_file(
        str(tmp_path / "vocab.json"), str(tmp_path / "merges.txt")
    )
    text = "q̃ हिन्दी.̃ it's 12"
    assert ours(tmp_path).encode(text) == named(vocab=vocab, merges=merges)(text).input_ids


@pytest.mark.parametrize("file", ["tiktoken.model", "tekken.json"])
def test_a_vocabulary_that_is_not_read_is_named(tmp_path, file):
    write(tmp_path, "kimi_k2")
    (tmp_path / file).write_text("IQ== 0\n")
    with pytest.warns(UserWarning, match=f"only as {file}.*takes only ids"):
        assert ours(tmp_path) is None


def test_an_unknown_class_is_not_guessed_at(tmp_path):
    write_merges(tmp_path)
    write(tmp_path, "llama", tokenizer_config={"tokenizer_class": "CLIPTokenizer"})
    with pytest.warns(UserWarning, match="CLIPTokenizer"):
        assert ours(tmp_path) is None


def test_files_saved_on_windows_load_as_the_clean_ones_do(tmp_path):
    write(tmp_path, "gpt2", added_tokens={"<extra>": write_merges(tmp_path)}, tokenizer_config={})
    expected = [ours(tmp_path).encode(text) for text in BYTE_TEXTS[:5]]
    for path in tmp_path.iterdir():
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert [ours(tmp_path).encode(text) for text in BYTE_TEXTS[:5]] == expected
    (tmp_path / "tokenizer.json").write_text(byte_level_json(), encoding="utf-8-sig")
    assert [ours(tmp_path).encode(text) for text in BYTE_TEXTS[:5]] == expected


@pytest.mark.parametrize("name", ["tokenizer.json", "merges.txt", "chat_template.jinja"])
def test_text_in_another_encoding_is_refused_with_the_remedy(tmp_path, name):
    write_merges(tmp_path)
    write(tmp_path, "gpt2", tokenizer_config={})
    (tmp_path / name).write_text("{}", encoding="utf-16")
    with pytest.raises(CheckpointError, match=f"{name} is not UTF-8.*Save it as UTF-8"):
        ours(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tokenizer_config.json"],
)
@pytest.mark.parametrize("damage", ["LFS", "empty", "cut", "noise"])
def test_a_damaged_file_is_named(tmp_path, name, damage):
    write_merges(tmp_path)
    write(tmp_path, "gpt2", tokenizer_config={"add_bos_token": False})
    path = tmp_path / name
    whole = {"tokenizer.json": byte_level_json().encode(), "tokenizer.model": sentencepiece_model()}
    data = whole.get(name) or path.read_bytes()
    cut = data[: data.rfind(b"\n", 0, len(data) // 2) + 1 or len(data) // 2]
    path.write_bytes({"LFS": LFS, "empty": b"", "cut": cut, "noise": b"\x80\xff\x07" * 9}[damage])
    with pytest.raises(CheckpointError, match=name) as caught:
        ours(tmp_path)
    assert damage not in ("LFS", "empty") or damage in str(caught.value).split(name)[-1]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"vocab": {"a": "1"}}, "no token id"),
        ({"vocab": {"a": 0}}, "merge 1, .* does not join"),
        ({"tokenizer_config": {"bos_token": 1}}, "bos_token = 1 must be a token"),
        ({"tokenizer_config": {"add_bos_token": "yes"}}, "true or false"),
        ({"tokenizer_config": {"added_tokens_decoder": {"x": "y"}}}, "under a token id"),
        ({"tokenizer_config": {"chat_template": 3}}, "must be a template"),
    ],
)
def test_nonsense_is_refused(tmp_path, files, words):
    write_merges(tmp_path)
    write(tmp_path, "gpt2", **files)
    with pytest.raises(CheckpointError, match=words):
        ours(tmp_path)


@pytest.mark.parametrize(
    "rules",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AA=="}},
        {
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "<unlisted>", "type_id": 0}}],
                "pair": [],
                "special_tokens": {},
            }
        },
    ],
)
def test_rules_that_make_the_library_panic_are_refused(tmp_path, rules):
    write(tmp_path, "gpt2", tokenizer=json.loads(byte_level_json()) | rules)
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is not a valid tokenizer"):
        ours(tmp_path)


def test_a_vocabulary_need_not_have_letters(tmp_path):
    digits = tokenizers.Tokenizer(tokenizers.models.WordLevel({"0": 0, "1": 1, "<s>": 2}))
    digits.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, "llama", tokenizer_config={"bos_token": "<s>", "add_bos_token": False})
    assert ours(tmp_path).encode("1") == [1]


def test_a_vocabulary_needs_its_merges(tmp_path):
    write_merges(tmp_path)
    write(tmp_path, "gpt2")
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(CheckpointError, match=r"no merges\.txt"):
        ours(tmp_path)


def test_end_tokens_come_from_the_first_file_that_has_them(tmp_path):
    source = Source("test", tmp_path)
    write(tmp_path, "", config={"text_config": {"eos_token_id": 1}}, generation_config={})
    assert read_eos_ids(source, source.config()) == {1}
    write(tmp_path, "", config={"eos_token_id": 2}, generation_config={"eos_token_id": [0, 106]})
    assert read_eos_ids(source, source.config()) == {0, 106}


def test_generation_stops_at_any_end_token(model):
    ids = model.generate("Hello", max_new_tokens=8).token_ids
    stop = next(i for i in ids if i != ids[0])
    (model.path / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, stop]}))
    stopped = load(model.path, kernels="eager").generate("Hello", max_new_tokens=8)
    assert stopped.token_ids == ids[: ids.index(stop) + 1]


def download(folder, name, *files):
    for file in files:
        shutil.copy(huggingface_hub.hf_hub_download(name, file), folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "files"),
    [
        (GPT2, ["tokenizer.json"]),
        (GPT2, ["vocab.json", "merges.txt"]),
        (PYTHIA, ["tokenizer.json", "special_tokens_map.json"]),
        (SMOLLM, ["vocab.json", "merges.txt"]),
    ],
)
def test_published_vocabularies_give_the_ids_of_transformers(tmp_path, name, files):
    download(tmp_path, name, "config.json", "tokenizer_config.json", *files)
    assert_as_transformers(tmp_path, texts("<|endoftext|>", "<|im_end|>", "<|padding|>"))


@pytest.mark.slow
def test_a_published_unigram_model_gives_the_ids_of_sentencepiece(tmp_path):
    download(tmp_path, "google-t5/t5-small", "spiece.model")
    path = (tmp_path / "spiece.model").rename(tmp_path / "tokenizer.model")
    write(tmp_path, "llama")
    mine, theirs = ours(tmp_path), sentencepiece.SentencePieceProcessor(model_file=str(path))
    for text in texts():
        assert mine.encode(text) == theirs.encode(text), text


@pytest.mark.slow
def test_smollm_keeps_its_rule_for_digits(tmp_path):
    download(tmp_path, SMOLLM, "config.json", "tokenizer_config.json", "tokenizer.json")
    mine, written = ours(tmp_path), tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for text in texts("<|im_end|>"):
        assert mine.encode(text) == written.encode(text).ids
    assert [mine.decode([i]) for i in mine.encode("a  1")] == ["a", "  ", "1"]
