import json
import os
import random
import re

import pytest
import torch

import llmlab
from llmlab import CheckpointError
from llmlab.models.checkpoint.formats.mapped_file import MappedFile
from llmlab.models.checkpoint.formats.safetensors_file import SafetensorsFile
from llmlab.models.checkpoint.formats.torch_file import TorchFile
from tests.models.checkpoint.saving import FORMATS, LFS_POINTER, convert, save
from tests.support import load

PLACEHOLDERS = [
    (b"", "is empty"),
    (LFS_POINTER, "Git LFS pointer.*git lfs pull"),
    (b"\n<!DOCTYPE html><html></html>", "web page"),
]


def nested(levels):
    return b'{"model_type": ' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"


def refused(source, path, words):
    with pytest.raises(CheckpointError, match=f"{re.escape(path.name)}.*{words}"):
        load(source)


@pytest.mark.parametrize("form", FORMATS)
def test_a_damaged_weights_file_is_named_before_any_tensor_is_read(model, monkeypatch, form):
    _, path, _ = convert(model.path, form, shards=2)
    data = path.read_bytes()
    monkeypatch.setattr(MappedFile, "_read", lambda *_: pytest.fail("a tensor was read"))
    cut = [(data[:n], "truncated") for n in (3, 100, len(data) // 2, len(data) - 1)]
    for content, words in [*PLACEHOLDERS, *cut, (bytes(len(data)), "not a")]:
        path.write_bytes(content)
        refused(model.path, path, words)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:8] + b"[" + data[9:], "not valid JSON"),
        (lambda data: data.replace(b'"shape"', b'"shope"', 1), "malformed"),
        (lambda data: data.replace(b"[257,96]", b"[257,95]", 1), "does not match its shape"),
        (lambda data: data.replace(b"[0,98688]", b"[4,98692]", 1), "does not start where"),
        (lambda data: (2**60).to_bytes(8, "little") + data[8:], "truncated"),
    ],
)
def test_a_damaged_safetensors_header(model, damage, words):
    path = model.path / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    refused(model.path, path, words)


@pytest.mark.parametrize("form", FORMATS)
def test_a_download_that_resumed_at_the_wrong_place(model, form):
    (path,) = convert(model.path, form)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + data[len(data) // 2 - 1000 :])
    refused(model.path, path, "damaged")


@pytest.mark.parametrize("form", FORMATS)
def test_any_changed_byte_gives_a_clear_error_or_tensors_that_can_be_read(tmp_path, form):
    rng, reader = random.Random(0), SafetensorsFile if form == "safetensors" else TorchFile
    (path,) = save(tmp_path, {"a": torch.ones(2, 3).T, "b": torch.ones(2).half()}, form)
    data, messages = path.read_bytes(), []
    for index in range(len(data)):
        with path.open("r+b") as writer:
            writer.write(data[:index] + bytes([rng.randrange(256)]) + data[index + 1 :])
        try:
            file = reader(path)
        except CheckpointError as error:
            messages.append(str(error))
            continue
        for name, entry in file.entries.items():
            assert not entry.dtype or file.read(name).shape == entry.shape
    assert len(messages) > 50
    assert all(path.name in message for message in messages)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_a_damaged_json_file(model, name):
    convert(model.path, "safetensors", shards=2)
    path = model.path / name
    cut = (path.read_bytes()[:-9], "not valid JSON")
    latin = ('{"_name_or_path": "modèle"}'.encode("cp1252"), "not UTF-8")
    deep = [(nested(levels), "nested more than 64") for levels in (65, 900, 10**5)]
    for content, words in [*PLACEHOLDERS, cut, latin, *deep, (b"[]", "object")]:
        path.write_bytes(content)
        refused(model.path, path, words)
    os.truncate(path, 10**9)
    refused(model.path, path, "JSON may have 100,000,000")


@pytest.mark.parametrize("form", FORMATS[:2])
def test_a_missing_shard_or_index(model, form):
    first, second, index = convert(model.path, form, shards=2)
    second.unlink()
    refused(model.path, second, f"which {index.name} lists")
    second.symlink_to("../blobs/1234")
    refused(model.path, second, "link to ../blobs/1234, which does not exist")
    index.unlink()
    for source in (model.path, first):
        with pytest.raises(CheckpointError, match=rf"no index.*{first.name}"):
            load(source)


def test_an_index_that_points_elsewhere(model, tmp_path):
    first, _, index = convert(model.path, "safetensors", shards=2)
    outside = ("../b.safetensors", str(tmp_path / "b.bin"), "a/../../b.bin", "..\\b.bin", "C:b.bin")
    for shard, words in [
        *((shard, "outside its folder") for shard in outside),
        *((shard, "not a weights file") for shard in ("", "config.json", "a" * 300 + ".bin")),
        (7, "no weight_map"),
    ]:
        index.write_text(json.dumps({"weight_map": {"x": first.name, "y": shard}}))
        refused(model.path, index, words)


def test_shards_of_different_saves(model):
    first, second, _ = convert(model.path, "zip", shards=2)
    second.write_bytes(first.read_bytes())
    refused(model.path, second, "different saves")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("change", ["replaced", "rewritten", "truncated", "removed"])
def test_a_file_that_changes_while_a_block_is_on_disk(model, form, change):
    (path,) = convert(model.path, form)
    os.utime(path, (1, 1))
    on_disk, other = load(model.path, placement={"2": "disk"}), path.with_name("other")
    on_disk("hi")
    match change:
        case "replaced":  # with the same size and time
            other.write_bytes(path.read_bytes())
            os.utime(other, (1, 1))
            other.replace(path)
        case "rewritten":
            path.write_bytes(path.read_bytes())
        case "truncated":
            os.truncate(path, 10)
        case "removed":
            path.unlink()
    for action in (
        lambda: on_disk("hi"),
        lambda: on_disk.cast("half"),
        lambda: llmlab.audit(on_disk),
    ):
        with pytest.raises(CheckpointError, match=f"{path.name} has been changed"):
            action()


def test_damaged_settings(model):
    saved = json.loads(model.settings.to_json())
    for text, words in [
        (json.dumps(saved | {"simulated": {"t4": {"memory": 1, "lacks": [[[]]]}}}), "op or dtype"),
        (model.settings.to_json()[:-9], "not valid JSON"),
        ("// mine\n{}", "line 1 .* near '// mine"),
        (nested(64), "not llmlab settings"),
        (nested(65), "nested more than 64"),
        (bytes(10**8 + 1), "JSON may have"),
        ("my settings.json", "Read the file first"),
    ]:
        with pytest.raises(llmlab.LlmlabError, match=words):
            llmlab.Settings.from_json(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(model, encoding):
    convert(model.path, "safetensors", shards=2)
    settings = model.settings.with_dtype("float16", "1").with_placement({"2": "disk"})
    saved = model.path / "settings.json"
    saved.write_text(settings.to_json())
    for path in (saved, model.path / "config.json", model.path / "model.safetensors.index.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert torch.equal(load(model.path, kernels="eager")("hi"), model("hi"))
    assert llmlab.Settings.from_json(saved.read_bytes()) == settings
    as_text = saved.read_text(encoding.removesuffix("-sig"))  # which keeps UTF-8's mark
    assert llmlab.Settings.from_json(as_text) == settings
