"""Shards on the hub that are opened from their headers. Each machine is a cache of its own."""

import hashlib
import json
import os
import shutil

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file

from llmlab import CheckpointError
from llmlab.models.checkpoint import copies, matching
from llmlab.models.checkpoint.formats.tensor_file import Stamp
from llmlab.models.checkpoint.opening import open_source
from llmlab.models.checkpoint.quantised.file import is_unused
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.models.checkpoint.mock_hub import TOKEN
from tests.models.checkpoint.quantised.writing import FORMATS, quantised
from tests.models.checkpoint.saving import LFS_POINTER, convert
from tests.support import editing_config, editing_tensors

NAME = "some/model"
UP = "model.layers.0.mlp.up_proj.weight"
EMBED, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SETTINGS = ("g_idx", "weight_shape", "weight_format", "bitsandbytes__nf4", "bitsandbytes__fp4")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "original").mkdir()
    write_checkpoint(folder, CONFIGS["llama"] | {"tie_word_embeddings": False}, seed=0)
    return folder


@pytest.fixture
def shards(hub, folder):
    """The paths of the originals of three published shards."""
    paths = convert(folder, "safetensors", 3)[:-1]
    hub.publish(NAME, folder)
    return paths


def opened(name=NAME, on_demand=True):
    source = open_source(name)
    files = source.tensors(on_demand)
    params = matching.match(files, *source.describe(), source.name, "")
    return files, params, copies.address_of(source, files)


def downloaded(hub):
    return sorted(file for file in hub.downloads if file.endswith((".safetensors", ".bin")))


def header_end(path):
    return 8 + int.from_bytes(path.read_bytes()[:8], "little")


def header_ranges(paths):
    return sorted((path.name, 0, end) for path in paths for end in (8, header_end(path)))


def past_headers(hub):
    """The bytes of tensors that were sent in ranges."""
    return sum(end - start for _, start, end in hub.ranges if start)


def test_only_headers_are_requested_until_a_tensor_is_read(hub, folder, shards):
    files, params, address = opened()
    assert sorted(hub.ranges) == header_ranges(shards)
    local, expected, local_address = opened(folder)
    assert (params, address.indices) == (expected, local_address.indices)

    hub.requests.clear()
    assert copies.stamps(files, files) == {p.name: Stamp(p.stat().st_size) for p in shards}
    copies.require_same(files, {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in shards})
    for file in files.values():
        file.verify()
        file.unmap()
    assert (hub.requests, downloaded(hub)) == ([], [])

    first, second, third = (list(load_file(path)) for path in shards)
    assert all(torch.equal(files[n].read(n), local[n].read(n)) for n in first)
    assert downloaded(hub) == [shards[0].name]
    assert all(torch.equal(files[n].view(n), local[n].read(n)) for n in second)
    assert downloaded(hub) == [shards[0].name, shards[1].name]
    copies.fetch(files, third[:1])
    assert downloaded(hub) == [path.name for path in shards]
    hub.requests.clear()
    assert all(torch.equal(files[n].read(n), local[n].read(n)) for n in files)
    assert hub.requests == []


def test_a_shard_in_the_cache_is_opened_from_there(hub, shards):
    copies.fetch(opened()[0], load_file(shards[0]))
    hub.ranges.clear()
    files = opened()[0]
    assert sorted(hub.ranges) == header_ranges(shards[1:])
    assert [bool(s.inode) for s in copies.stamps(files, files).values()] == [True, False, False]


def test_a_node_downloads_its_own_shard_and_its_damage_is_caught(hub, shards, monkeypatch):
    ours, params, address = opened()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE + " of the node")
    theirs, found = copies.open_copy(address)
    assert (found, downloaded(hub)) == (params, [])
    stamps = copies.stamps(ours, [UP])
    copies.require_same(ours, digests := copies.unproved(theirs, [UP], stamps))
    assert downloaded(hub) == list(digests) == [ours[UP].path.name]
    assert not ours[UP].path.exists()

    path = theirs[UP].path
    status, data = path.stat(), bytearray(path.read_bytes())
    data[-1] ^= 1
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for copy in (theirs, copies.open_copy(address)[0]):
        with pytest.raises(CheckpointError, match=f"copy of {path.name} differs"):
            copies.require_same(ours, copies.unproved(copy, [UP], stamps))
    path.unlink()
    with pytest.raises(CheckpointError, match="changed, replaced or removed"):
        theirs[UP].read(UP)


@pytest.mark.filterwarnings("ignore:.*also asks for")
@pytest.mark.parametrize("format", FORMATS)
def test_of_a_quantised_checkpoint_only_the_settings_are_requested(hub, tmp_path, format):
    quantised(folder := tmp_path / "packed", format)
    paths = convert(folder, "safetensors", 7)[:-1]
    stored = {name: tensor for path in paths for name, tensor in load_file(path).items()}
    hub.publish(NAME, folder)
    files, params, _ = opened()
    local, expected, _ = opened(folder)
    assert (params, downloaded(hub)) == (expected, [])
    assert past_headers(hub) == sum(t.nbytes for n, t in stored.items() if n.endswith(SETTINGS))
    assert torch.equal(files[UP].read(UP), local[UP].read(UP))
    copies.fetch(files, [UP])  # a read has no need of a shard that holds only settings
    members = {n for n in stored if n.startswith(UP.removesuffix("weight")) and not is_unused(n)}
    assert downloaded(hub) == [path.name for path in paths if members & load_file(path).keys()]


def test_a_peek_requests_no_large_tensor_beside_its_own(hub, folder):
    with editing_tensors(folder) as tensors:
        small = sum(tensor.nbytes for tensor in tensors.values() if tensor.nbytes <= 2**18)
        tensors["large.weight"] = torch.ones(2**18)
        expected = tensors[UP].clone()
    hub.publish(NAME, folder)
    assert torch.equal(open_source(NAME).tensors(on_demand=True)[UP].peek(UP), expected)
    assert (past_headers(hub), downloaded(hub)) == (small, [])


def test_neighbouring_settings_share_a_request(hub, tmp_path):
    quantised(tmp_path / "packed", "ct int4")
    hub.publish(NAME, tmp_path / "packed")
    opened()
    assert past_headers(hub) == 14 * 16  # two sizes for each of seven matrices in two blocks
    assert len(hub.ranges) == 3


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_gptqs_padding_is_recognised_without_a_download(hub, tmp_path, value):
    rows = len(quantised(tmp_path / "packed", "gptq")[UP])
    with editing_tensors(tmp_path / "packed") as tensors:
        tensors[UP.replace("weight", "bias")] = torch.full((rows,), value)
    hub.publish(NAME, tmp_path / "packed")
    if value:
        with pytest.raises(CheckpointError, match=r"Unexpected: .*up_proj\.bias"):
            opened()
    else:
        opened()
    assert downloaded(hub) == []


@pytest.mark.parametrize("changed_row", [None, 0, -1])
def test_a_tied_head_is_compared_in_ranges(hub, folder, monkeypatch, recwarn, changed_row):
    with editing_config(folder) as config, editing_tensors(folder) as tensors:
        config["tie_word_embeddings"] = True
        head = tensors[HEAD] = tensors[EMBED].clone()
        if changed_row is not None:
            head[changed_row, -1] += 1
    n_rows = len(head) // 3 + 1  # the last piece is short
    monkeypatch.setattr(matching, "_CHUNK", head[:n_rows].numel())
    hub.publish(NAME, folder)
    params = opened()[1]
    assert params["head"]["logits.weight"].name == (EMBED if changed_row is None else HEAD)
    assert any("ties the head" in str(w.message) for w in recwarn) == (changed_row is not None)
    assert past_headers(hub) == 2 * (head[:n_rows] if changed_row == 0 else head).nbytes
    assert downloaded(hub) == []


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda data: data.replace(b"up_proj", b"UP_proj"), "does not have the header"),
        (lambda data: data + b"0", r"has [\d,]+ bytes, and [\d,]+ on the hub"),
    ],
)
def test_a_download_must_be_the_file_that_was_opened(hub, folder, edit, words):
    commit = hub.publish(NAME, folder)
    served = hub.repositories[NAME].commits[commit]
    files = opened()[0]
    served["model.safetensors"] = edit(served["model.safetensors"])
    for _ in range(2):
        with pytest.raises(CheckpointError, match=f"{words}.*Delete .*blobs"):
            files[UP].read(UP)


def test_a_push_after_the_opening_changes_nothing(hub, folder):
    hub.publish(NAME, folder)
    files = opened()[0]
    with editing_tensors(folder) as tensors:
        before, tensors[UP] = tensors[UP].clone(), tensors[UP] + 1
    hub.publish(NAME, folder)
    assert torch.equal(files[UP].read(UP), before)


def test_a_later_download_says_why_it_fails_and_can_be_tried_again(hub, shards, monkeypatch):
    files = opened()[0]
    file = files[UP].path.name
    hub.outage = lambda path: "hang up"
    with pytest.raises(CheckpointError, match=f"Downloading {file} failed.*cannot be reached"):
        files[UP].read(UP)
    hub.outage = lambda path: None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=f"Downloading {file} failed.*Offline mode"):
        copies.fetch(files, [UP])
    with pytest.raises(CheckpointError, match=f"has no .*{file}.*Offline mode"):
        opened()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    files[UP].read(UP)
    assert downloaded(hub) == [file]


@pytest.mark.parametrize("after", [0, 1, 2])  # the metadata, the header's length, the header
@pytest.mark.parametrize(("outage", "words"), [("hang up", "be reached"), (503, "busy or down")])
def test_a_header_that_cannot_be_had_is_an_error_and_no_download(hub, folder, after, outage, words):
    hub.publish(NAME, folder)
    hub.outage = lambda p: p.endswith(".safetensors") and hub.requests.count(p) > after and outage
    with pytest.raises(CheckpointError, match=rf"Reading model\.safetensors .* failed.*{words}"):
        opened()
    assert downloaded(hub) == []


def test_a_range_that_is_cut_off_is_an_error(hub, folder):
    hub.publish(NAME, folder)
    hub.outage = lambda path: path.endswith(".safetensors") and "cut off"
    with pytest.raises(CheckpointError, match=r"Reading model\.safetensors on the hub failed"):
        opened()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "truncated or not a safetensors"),
        (lambda data: LFS_POINTER, "truncated or not a safetensors"),
        (lambda data: data[:-1], "is truncated"),
    ],
)
def test_a_damaged_shard_is_refused_from_its_header(hub, shards, folder, edit, words):
    shards[1].write_bytes(edit(shards[1].read_bytes()))
    hub.publish(NAME, folder)
    with pytest.raises(CheckpointError, match=f"{shards[1].name}.*{words}"):
        opened()
    assert downloaded(hub) == []


def test_a_hub_without_ranges_or_digests_is_named(hub, folder, tmp_path):
    hub.lfs = hub.serves_ranges = False
    hub.publish(NAME, folder)
    with pytest.raises(CheckpointError, match=r"no SHA-256 for model\.safetensors.*hf download"):
        opened()[0][UP].sha256()
    quantised(tmp_path / "packed", "gptq")
    hub.publish(NAME, tmp_path / "packed")
    with pytest.raises(CheckpointError, match=r"ignores range requests.*hf download"):
        opened()


def test_a_partial_copy_does_not_hide_a_complete_one_offline(hub, folder, monkeypatch):
    def offline_commit():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return opened(on_demand=False)[2].revision

    old = hub.publish(NAME, folder)
    opened(on_demand=False)
    convert(folder, "safetensors", 2)
    new = hub.publish(NAME, folder)
    files = opened()[0]
    copies.fetch(files, [UP])
    assert offline_commit() == old
    copies.fetch(files, files)
    opened()
    assert offline_commit() == new


def test_a_folder_within_a_gated_repository(hub, folder, tmp_path, monkeypatch):
    convert(folder, "safetensors", 2)
    shutil.copytree(folder, tmp_path / "repository" / "step 500")
    hub.publish(NAME, tmp_path / "repository", access="gated")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    files = opened(f"{NAME}/step 500")[0]
    shard = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][UP]
    assert torch.equal(files[UP].read(UP), load_file(folder / shard)[UP])
    assert downloaded(hub) == [f"step 500/{shard}"]


def test_pytorchs_files_are_downloaded_whole(hub, folder):
    paths = convert(folder, "zip", 2)[:-1]
    hub.publish(NAME, folder)
    opened()
    assert downloaded(hub) == [path.name for path in paths]
