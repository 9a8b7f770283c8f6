"""A node's copy is at the same path as the notebook's, so these tests swap one for the other."""

import hashlib
import os
import pickle
import shutil
from dataclasses import replace

import pytest
import torch

from llmlab import CheckpointError
from llmlab.models.checkpoint import copies
from llmlab.models.checkpoint.matching import match
from llmlab.models.checkpoint.opening import open_source
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.models.checkpoint.gguf import converting
from tests.models.checkpoint.quantised.writing import quantised, state
from tests.models.checkpoint.saving import convert, save, take_tensors
from tests.support import editing_config, editing_tensors

UP, NORM = "model.layers.0.mlp.up_proj.weight", "model.norm.weight"


def written(folder, form="safetensors", shards=1, **config):
    """What to load."""
    folder.mkdir()
    if form == "gguf":
        (scratch := folder.parent / "scratch").mkdir()
        draft = converting.convert(converting.checkpoint(scratch))
        draft.write(folder / "m.gguf", **({"split_max_tensors": 15} if shards > 1 else {}))
        return max(folder.iterdir())
    if form in ("safetensors", "zip"):
        write_checkpoint(folder, CONFIGS["llama"] | config, seed=0)
    else:
        quantised(folder, form)
    convert(folder, "zip" if form == "zip" else "safetensors", shards)
    return folder


def loaded(path, on_demand=False):
    source = open_source(path)
    files = source.tensors(on_demand)
    params = match(files, *source.describe(), source.name, "")
    return files, params, pickle.loads(pickle.dumps(copies.address_of(source, files)))


def elsewhere(address, folder):
    """The address of a copy of the folder."""
    copy = shutil.copytree(folder, folder.with_name("copy"))
    return replace(address, source=address.source.replace(str(folder), str(copy))), copy


def prove(ours, theirs, names):
    digests = copies.unproved(theirs, names, pickle.loads(pickle.dumps(copies.stamps(ours, names))))
    copies.require_same(ours, digests)
    return digests


def flip(path, at):
    """One bit, keeping the size, the inode and the time of modification."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # the file system's clock is coarse
        path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "original"


@pytest.fixture
def hashed(monkeypatch):
    names, digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda f, a: names.append(f.name) or digest(f, a))
    return names


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("form", ["safetensors", "zip", "gptq", "gguf"])
def test_a_copy_is_proved_the_same_until_one_bit_differs(folder, hashed, form, shards):
    ours, params, address = loaded(written(folder, form, shards))
    shared, found = copies.open_copy(address)
    assert found == params
    assert prove(ours, shared, ours) == {}
    assert hashed == []

    address, copy = elsewhere(address, folder)
    theirs, _ = copies.open_copy(address)
    digests = prove(ours, theirs, ours)
    assert digests == {f: hashlib.sha256((copy / f).read_bytes()).hexdigest() for f in digests}
    assert prove(ours, theirs, ours) == digests
    assert len(hashed) == len(set(hashed)) == 2 * shards

    for file in digests:
        flip(copy / file, at := (copy / file).stat().st_size // 2)
        with pytest.raises(CheckpointError, match=f"copy of {file} differs.*SHA-256"):
            prove(ours, theirs, ours)
        flip(copy / file, at)


def test_a_weight_is_proved_with_its_scales_and_no_other_shard(folder):
    quantised(folder, "gptq")
    tensors = take_tensors(folder)
    members = [name for name in tensors if name.startswith(UP.removesuffix("weight"))]
    paths = save(folder, dict(sorted(tensors.items())), "safetensors", 6)
    ours, _, address = loaded(folder)
    holding = {paths[sorted(tensors).index(name) % 6].name for name in members}
    assert len(holding) == 4
    theirs, _ = copies.open_copy(elsewhere(address, folder)[0])
    assert copies.stamps(ours, [UP]).keys() == prove(ours, theirs, [UP]).keys() == holding
    assert copies.unproved(theirs, [], copies.stamps(ours, [UP])).keys() == holding
    assert copies.unproved(theirs, [UP], {}).keys() == holding


def test_shards_of_one_name_in_two_folders_are_told_apart(folder):
    index = written(folder, shards=2) / "model.safetensors.index.json"
    for part, path in zip("ab", sorted(folder.glob("*.safetensors")), strict=True):
        (folder / part).mkdir()
        path.rename(folder / part / "w.safetensors")
        index.write_text(index.read_text().replace(path.name, f"{part}/w.safetensors"))
    ours = loaded(folder)[0]
    assert list(copies.stamps(ours, ours)) == ["a/w.safetensors", "b/w.safetensors"]
    with pytest.raises(CheckpointError, match=r"no file w\.safetensors"):
        copies.require_same(ours, {"w.safetensors": ""})


def test_a_file_that_was_replaced_since_the_load_proves_nothing(folder):
    ours, _, address = loaded(written(folder))
    convert(folder, "safetensors")
    os.utime(folder / "model.safetensors", (0, 0))
    with pytest.raises(CheckpointError, match="has been changed"):
        prove(ours, copies.open_copy(address)[0], ours)


def test_the_address_is_absolute_and_keeps_links(folder, monkeypatch):
    monkeypatch.chdir(written(folder).parent)
    os.symlink(folder, "link")
    address = loaded("link/model.safetensors")[2]
    assert (address.source, address.revision) == (os.path.abspath("link/model.safetensors"), None)
    os.unlink("link")
    with pytest.raises(CheckpointError, match=r"does not exist\. Copy or mount"):
        copies.open_copy(address)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: t.update({UP: t[UP].half()}), r"other types \(1 F16, \d+ F32, not \d+ F32\)"),
        (lambda t: t.update({NORM: t[NORM][1:].clone()}), f"other shapes.*{NORM} is"),
        (lambda t: t.pop(NORM), f"other names.*Missing: {NORM}"),
        (lambda t: t.update({"model.rotary_emb.inv_freq": torch.ones(2)}), "other names"),
    ],
)
def test_tensors_that_differ_are_refused(folder, edit, words):
    address = loaded(written(folder))[2]
    with editing_tensors(folder) as tensors:
        edit(tensors)
    with pytest.raises(CheckpointError, match=f"differs in its tensors.*{words}"):
        copies.open_copy(address)


def test_other_files_and_another_config_are_refused(folder):
    address = loaded(written(folder, rms_norm_eps=1e-5))[2]
    convert(folder, "zip")
    with pytest.raises(CheckpointError, match=r"not use model\.safetensors.*pytorch_model\.bin"):
        copies.open_copy(address)
    with editing_config(folder) as config:
        config["rms_norm_eps"] = 1e-6
    with pytest.raises(CheckpointError, match=r"its config.*rms_norm_eps is 1e-06, not 1e-05"):
        copies.open_copy(address)


def test_the_quantisers_own_file_is_compared(folder):
    quantised(folder, "nvfp4")
    with pytest.warns(UserWarning, match="quantised activations"):
        address = loaded(folder)[2]
    state(folder, {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]})
    with pytest.raises(CheckpointError, match="the quantiser's options is"):
        copies.open_copy(address)


def test_a_gguf_header_is_compared(tmp_path):
    draft = converting.convert(converting.checkpoint(tmp_path))
    address = loaded(draft.write(tmp_path / "m.gguf"))[2]
    draft.metadata["llama.rope.freq_base"] = 5.0
    draft.write(tmp_path / "m.gguf")
    with pytest.raises(CheckpointError, match=r"llama\.rope\.freq_base is 5\.0, not"):
        copies.open_copy(address)


def test_a_copy_needs_no_tokenizer_and_repeats_no_warning(folder, recwarn):
    written(folder, tie_word_embeddings=False)
    with editing_config(folder) as config:
        config["tie_word_embeddings"] = True
    (folder / "adapter_config.json").write_text("{}")
    _, params, address = loaded(folder)
    assert len(recwarn) == 2
    (folder / "tokenizer.json").unlink()
    assert copies.open_copy(address)[1] == params
    assert len(recwarn) == 2
