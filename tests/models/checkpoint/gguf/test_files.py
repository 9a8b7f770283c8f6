import random
import shutil
import struct
import warnings

import gguf
import pytest
import torch
from huggingface_hub import constants

import llmlab
from llmlab import CheckpointError
from llmlab.models.checkpoint.gguf import parts
from llmlab.models.checkpoint.gguf.file import GgufFile
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.models.checkpoint.test_hub import NAME
from tests.support import load


def same_logits(*sources):
    return torch.equal(*(load(source, kernels="eager")("Hello") for source in sources))


def split(draft, folder):
    folder.mkdir()
    draft.write(folder / "m.gguf", split_max_tensors=15)
    return sorted(folder.iterdir())


def test_the_header_is_read_as_the_package_reads_it(draft, path):
    draft.metadata |= {"general.alignment": 256, "x.flags": [True, False], "x.negative": -3}
    draft.quantise("Q4_0").write(path)
    ours, theirs = GgufFile(path), gguf.GGUFReader(path)
    expected = {k: f.contents() for k, f in theirs.fields.items() if not k.startswith("GGUF.")}
    eps = "llama.attention.layer_norm_rms_epsilon"
    assert expected[eps] != 1e-6  # which would make compare blame the config
    assert ours.metadata == expected | {eps: 1e-6}
    assert {n: (e.start, e.end, e.shape) for n, e in ours.entries.items()} == {
        t.name: (t.data_offset, t.data_offset + t.n_bytes, tuple(t.shape[::-1]))
        for t in theirs.tensors
    }


@pytest.mark.parametrize("name", ["M.GGUF", "sha256-0a1b", "model.bin"])
def test_a_file_is_known_by_its_start_and_stands_alone(original, draft, tmp_path, name):
    other = checkpoint(tmp_path, "gpt2")
    (other / "generation_config.json").write_text("broken")
    assert same_logits(draft.write(other / name), original)


def test_any_part_of_a_split_model_loads_it(original, draft, tmp_path):
    files = split(draft, tmp_path / "parts")
    assert len(files) == 3
    assert same_logits(files[0], original)
    assert same_logits(files[2], original)


def test_a_wrong_set_of_parts_is_named(draft, tmp_path):
    first, second, third = split(draft, tmp_path / "parts")
    with pytest.raises(CheckpointError, match=r"alone\.gguf is one of 3 parts"):
        load(shutil.copy(first, tmp_path / "alone.gguf"))
    shutil.copy(third, second)
    with pytest.raises(CheckpointError, match=rf"{second.name} is not part 2"):
        load(first)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"has no {second.name}"):
        load(first)


def after(data, text, skip, value):
    at = data.index(text.encode()) + len(text) + skip
    return data[:at] + value + data[at + len(value) :]


HUGE, TENSOR = struct.pack("<Q", 2**60), "blk.1.attn_q.weight"
DAMAGE = {
    "is empty": lambda d: b"",
    "Git LFS pointer": lambda d: b"version https://git-lfs.github.com/spec/v1\n",
    "does not start as": lambda d: bytes(len(d)),
    "ends within its header": lambda d: d[:1000],
    "is truncated: it has": lambda d: d[:-100],
    "of version 1": lambda d: after(d, "GGUF", 0, b"\1\0\0\0"),
    "big-endian": lambda d: after(d, "GGUF", 0, b"\0\0\0\3"),
    "tensors, and the limit": lambda d: after(d, "GGUF", 4, HUGE),
    "keys, and the limit": lambda d: after(d, "GGUF", 12, HUGE),
    "would take more than": lambda d: after(d, "GGUF", 20, HUGE),
    "items in tokenizer": lambda d: after(d, "ggml.tokens", 8, HUGE),
    "has the type 9": lambda d: after(d, "ggml.tokens", 4, b"\x09"),
    "is repeated": lambda d: d.replace(b"blk.1.attn_q", b"blk.0.attn_q"),
    "has 9 axes": lambda d: after(d, TENSOR, 0, b"\x09"),
    "overlaps": lambda d: after(d, TENSOR, 12, HUGE),
    "whole number of blocks": lambda d: after(d, TENSOR, 4, b"\x21"),
    "as type 200": lambda d: after(d, TENSOR, 20, b"\xc8"),
    "misaligned": lambda d: after(d, TENSOR, 24, b"\x01"),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_named(draft, path, words):
    path.write_bytes(DAMAGE[words](draft.quantise("Q8_0").write(path).read_bytes()))
    with pytest.raises(CheckpointError, match=rf"a model\.gguf .*{words}"):
        load(path)


@pytest.mark.parametrize("inserted", [1, 3, 32, 1000])
def test_bytes_inserted_before_the_data_are_refused(draft, path, inserted):
    data = draft.quantise("Q8_0").write(path).read_bytes()
    start = min(entry.start for entry in GgufFile(path).entries.values())
    path.write_bytes(data[:start] + bytes(inserted) + data[start:])
    with pytest.raises(CheckpointError, match=f"damaged: .* should have {len(data):,}"):
        load(path)


def test_the_last_tensor_has_all_of_its_padding_or_none(draft, path):
    draft.metadata["general.alignment"] = 4096
    data = draft.write(path).read_bytes()
    entries = GgufFile(path).entries
    end = max(entry.end for entry in entries.values())
    assert len(data) - end > 3
    path.write_bytes(data[:end])
    assert GgufFile(path).entries == entries
    path.write_bytes(data[: end - 10] + data[end - 7 :])
    with pytest.raises(CheckpointError, match="should have"):
        GgufFile(path)


def test_no_damage_to_a_header_gets_past_as_another_exception(tmp_path, path):
    convert(checkpoint(tmp_path, "llama3", num_hidden_layers=1)).quantise("Q4_0").write(path)
    data, pick, refused = path.read_bytes(), random.Random(0), 0
    end = min(entry.start for entry in GgufFile(path).entries.values())
    places = [*range(200), *range(data.index(b"tokenizer.ggml.bos"), end)]
    for at in pick.sample(places, 300):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << pick.randrange(8)]) + data[at + 1 :])
        try:
            with warnings.catch_warnings(action="ignore"):
                load(path, placement="disk", kernels="eager")
        except CheckpointError:
            refused += 1
    assert refused > 200


def test_a_file_that_is_replaced_under_disk_is_noticed(draft, path):
    model = load(draft.quantise("Q8_0").write(path), placement="disk", kernels="eager")
    model("Hello")
    path.write_bytes(b"GGUF")
    with pytest.raises(CheckpointError, match="has been changed"):
        model("Hello")


def test_the_hub_gives_only_what_is_needed(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_PEEKS", (100, 20_000))
    draft = convert(checkpoint(tmp_path, "llama3"))
    files = split(draft, tmp_path / "repository")
    draft.set(pooling_type=1).write(tmp_path / "repository" / "embedder.gguf")
    commit, source = hub.publish(NAME, tmp_path / "repository"), f"{NAME}/{files[0].name}"

    plans = [llmlab.plan(each, memory={"cpu": "1GiB"}) for each in (source, files[0])]
    assert plans[0].usage.equals(plans[1].usage)
    with pytest.raises(CheckpointError, match="for embeddings"):
        load(f"{NAME}/embedder.gguf")
    assert hub.downloads == []

    assert same_logits(source, files[0])
    assert hub.downloads == [file.name for file in files]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run, scope = llmlab.trace(load(source, kernels="eager"), "Hello"), {}
    assert commit in run.to_code()
    exec(run.to_code(), scope)
    assert scope["run"].stats.absmax.equals(run.stats.absmax)
