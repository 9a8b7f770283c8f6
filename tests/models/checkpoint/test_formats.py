import collections
import os
import pickle
import random
import shutil
import zipfile

import pytest
import torch
import torch.utils.serialization

import llmlab
from llmlab import CheckpointError, LlmlabError
from llmlab.models.checkpoint import matching
from llmlab.models.checkpoint.formats import mapped_file
from llmlab.models.checkpoint.formats.torch_file import TorchFile
from llmlab.models.model import engine_of
from tests.models.checkpoint.saving import FORMATS, convert, save, take_tensors
from tests.support import EVERY_FEATURE, GPT2, PYTHIA, UP, editing_config, load, random_ids, tiny

PICKLED = FORMATS[1:]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_places_casts_and_audits_alike(model, form, shards):
    expected, weights = model("hi"), dict(model.weights)
    model.cast("float16")
    halved = model("hi")
    convert(model.path, form, shards)
    again = load(model.path, kernels="eager")
    assert all(torch.equal(again.weights[name], weights[name]) for name in weights)
    for device in ("cpu", "disk", ("disk", llmlab.SimulatedDevice("t4", "1GiB"))):
        again.place(device)
        again.cast("float16")
        assert torch.equal(again("hi"), halved)
        again.cast("float32")
        assert torch.equal(again("hi"), expected)
    assert (llmlab.audit(model.path).tensors, llmlab.audit(again).problems) == (len(weights), ())


@pytest.mark.parametrize("layout", EVERY_FEATURE)
def test_every_layout_loads_from_a_bin(layout):
    model = tiny(layout, kernels="eager", dtype="float16")
    convert(model.path, "zip")
    again = load(model.path, kernels="eager", dtype="float16", placement={"embed,1,head": "disk"})
    assert torch.equal(again("hi"), model("hi"))


@pytest.mark.parametrize("form", PICKLED)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_views_of_one_storage(family, form):
    model = tiny(family, kernels="eager")
    tensors = take_tensors(model.path)
    flat, offset = torch.full((2 * sum(t.numel() for t in tensors.values()) + 1,), torch.nan), 1
    for name, tensor in tensors.items():  # transposed, with gaps
        strides = (2, 2 * len(tensor))[: tensor.ndim]
        tensors[name] = flat.as_strided(tensor.shape, strides, offset).copy_(tensor)
        offset += 2 * tensor.numel()
    save(model.path, tensors, form)
    for device in ("cpu", "disk"):
        again = load(model.path, kernels="eager", placement=device)
        assert torch.equal(again("hi"), model("hi"))
        assert llmlab.audit(again).problems == ()


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("form", PICKLED)
def test_random_views_read_as_they_were_saved(tmp_path, monkeypatch, form, protocol):
    monkeypatch.setattr(mapped_file, "_WINDOW", mapped_file.mmap.ALLOCATIONGRANULARITY)
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)
    dtypes = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    storages = [torch.randn(9001, generator=generator).to(dtype) for dtype in dtypes]
    tensors = collections.OrderedDict()
    tensors._metadata = {"": {"version": 1}}
    for number in range(200):
        shape = [rng.randint(1, 7) for _ in range(rng.randint(1, 3))]
        strides = [rng.choice([0, 1, 2, 7, 50]) for _ in shape]
        if number % 3 == 0:
            strides = torch.empty(shape).stride()
        tensor = rng.choice(storages).as_strided(shape, strides, rng.randrange(8000))
        tensor = torch.nn.Parameter(tensor) if number % 2 else tensor
        if number % 5 == 0:
            tensor.note = "an attribute changes how it is pickled"
        tensors[f"t{number}"] = tensor
    file = TorchFile(save(tmp_path, tensors, form, pickle_protocol=protocol)[0])
    assert list(file.entries) == list(tensors)
    for name, tensor in tensors.items():
        rows, read = torch.tensor([len(tensor) - 1, 0, 0]), file.read(name)
        assert (read.dtype, read.is_contiguous()) == (tensor.dtype, True)
        assert torch.equal(read, tensor)
        assert torch.equal(file.view(name), tensor)
        assert torch.equal(file.view(name, rows), tensor[rows])


def test_disk_maps_a_bin_and_reads_nothing_ahead(model, monkeypatch):
    convert(model.path, "zip")
    monkeypatch.setattr(TorchFile, "_read", lambda *_: pytest.fail("a tensor was read"))
    on_disk = load(model.path, placement="disk", kernels="eager")
    assert torch.equal(on_disk("hi"), model("hi"))
    store, param = engine_of(on_disk).store, engine_of(on_disk).store.params[1]["mlp_out.weight"]
    first, second = (store.borrow(param, torch.float32) for _ in range(2))
    assert first.data_ptr() == second.data_ptr()


@pytest.mark.parametrize("form", PICKLED)
def test_a_bad_weight_in_a_bin_is_found_by_name_and_index(model, form):
    tensors = take_tensors(model.path)
    tensors[UP] = tensors[UP].T.contiguous().T
    tensors[UP][5, 7] = torch.nan
    save(model.path, tensors, form)
    assert [(p.name, p.index) for p in llmlab.audit(model.path).problems] == [(UP, (5, 7))]
    onset = llmlab.trace(load(model.path, placement="disk"), "hi").onset
    assert onset.cause == "weights"
    assert f"{UP}[5, 7]" in str(onset)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("form", PICKLED)
def test_a_pickle_that_asks_for_code_is_refused_and_not_run(model, tmp_path, form, protocol):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save(model.path, take_tensors(model.path) | {"extra": Call()}, form, pickle_protocol=protocol)
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin.*mkdir.*runs no code"):
        load(model.path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", PICKLED)
@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (lambda: torch.nn.Linear(2, 2), "Linear"),
        (lambda: {"model": {"w": torch.ones(1)}, "step": 3}, "'model' is not a named tensor"),
        (lambda: [torch.ones(1)], "no mapping"),
        (lambda: {"w": torch.ones(1, device="meta")}, "meta"),
        (lambda: {"w": torch.ones(2)._neg_view()}, "negated"),
        (lambda: {"w": torch.ones(2).to_sparse()}, "(sparse|layout)"),
    ],
)
def test_a_file_that_is_not_a_state_dict(tmp_path, form, saved, words):
    with pytest.raises(CheckpointError, match=f"not plain weights.*{words}.*save_pretrained"):
        TorchFile(save(tmp_path, saved(), form)[0])


@pytest.mark.parametrize(
    ("changes", "compression", "words"),
    [
        ({}, zipfile.ZIP_DEFLATED, "compressed"),
        ({"byteorder": b"big"}, zipfile.ZIP_STORED, "little-endian"),
        ({"0": b"\0" * 4}, zipfile.ZIP_STORED, "wrong size"),
        ({"data.pkl": pickle.dumps({(1, 2): 3}, 2)}, zipfile.ZIP_STORED, "is not a named tensor"),
    ],
)
def test_a_zip_that_was_repacked(tmp_path, changes, compression, words):
    (path,) = save(tmp_path, {"w": torch.ones(3)}, "zip")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "b", "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name.rpartition("/")[2], old.read(name)))
    with pytest.raises(CheckpointError, match=words):
        TorchFile(tmp_path / "b")


def test_a_repacked_zip_is_not_read_at_the_offsets_that_torch_calculates(tmp_path):
    (path,) = save(
        tmp_path, {"a": torch.ones(99), "b": torch.zeros(99), "c": torch.ones(99)}, "zip"
    )
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "b", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with pytest.raises(CheckpointError, match="zipped again: 'b'"):
        TorchFile(tmp_path / "b")


def test_a_zip_is_read_whatever_the_defaults_of_torch_are(tmp_path):
    (path,) = save(tmp_path, {"none": torch.ones(0), "w": torch.arange(3.0)}, "zip")
    with torch.utils.serialization.config.patch({"load.mmap": True}), torch.device("meta"):
        assert TorchFile(path).read("w").tolist() == [0, 1, 2]


def test_a_zip_without_checksums(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        (path,) = save(tmp_path, {"w": torch.arange(3.0)}, "zip")
    assert TorchFile(path).read("w").tolist() == [0, 1, 2]


@pytest.mark.parametrize("form", FORMATS)
def test_junk_buffers_and_a_missing_prefix(form):
    model = tiny("gpt2")
    tensors = {n.removeprefix("transformer."): t for n, t in take_tensors(model.path).items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.bool)
    tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)
    save(model.path, tensors, form)
    assert torch.equal(load(model.path)("hi"), model("hi"))
    del tensors["h.0.attn.c_attn.bias"]  # its name ends like the junk's
    save(model.path, tensors, form)
    with pytest.raises(CheckpointError, match=r"h\.0\.attn\.c_attn\.bias"):
        load(model.path)


@pytest.mark.parametrize("wrapper", ["module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_state_dict_of_a_wrapped_model(family, wrapper):
    model = tiny(family, kernels="eager")
    tensors = take_tensors(model.path)
    save(model.path, {wrapper + name: tensor for name, tensor in tensors.items()}, "zip")
    again = load(model.path, kernels="eager")
    assert torch.equal(again("hi"), model("hi"))
    assert set(again.weights) == {wrapper + name for name in tensors}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["gpt_neox", "bloom", "gptj", "gemma3_text"])
def test_the_state_dict_of_transformers_model(layout):
    import transformers

    model = tiny(layout, kernels="eager")
    state = transformers.AutoModelForCausalLM.from_pretrained(model.path).state_dict()
    save(model.path, state, "zip")
    (model.path / "model.safetensors").unlink()
    assert torch.equal(load(model.path, kernels="eager")("hi"), model("hi"))


def test_a_saved_rotary_table_is_junk(model):
    junk = {"model.rotary_emb.inv_freq": torch.ones(8)}
    junk["model.layers.0.self_attn.rotary_emb.cos_cached"] = torch.ones(1, 1, 4, 8)
    save(model.path, take_tensors(model.path) | junk, "zip")
    assert torch.equal(load(model.path, kernels="eager")("hi"), model("hi"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("stored", ["shared", "copied", "as head"])
def test_tied_heads(form, stored):
    model = tiny("gpt2")
    tensors = take_tensors(model.path)
    embedding = tensors["transformer.wte.weight"]
    tensors["lm_head.weight"] = embedding.clone() if stored == "copied" else embedding
    if stored == "as head":
        del tensors["transformer.wte.weight"]
    save(model.path, tensors, form)
    again = load(model.path)
    assert torch.equal(again("hi"), model("hi"))
    assert len(again.weights) == len(model.weights)


@pytest.mark.parametrize("form", FORMATS)
def test_a_stored_head_that_differs_wins_over_the_flag(form, monkeypatch):
    monkeypatch.setattr(matching, "_CHUNK", 1000)
    model = tiny("gpt2")
    tensors = take_tensors(model.path)
    both = torch.stack([tensors["transformer.wte.weight"]] * 2)
    both[1, -1] *= 2  # only the last token's row
    tensors["transformer.wte.weight"], tensors["lm_head.weight"] = both
    save(model.path, tensors, form)
    with pytest.warns(UserWarning, match=r"lm_head\.weight differs"):
        again = load(model.path)
    expected = model("hi").clone()
    expected[..., -1] *= 2
    assert torch.equal(again("hi"), expected)


@pytest.mark.parametrize(("form", "shards"), [("safetensors", 1), ("safetensors", 2), ("zip", 2)])
def test_ways_to_name_a_checkpoint(model, tmp_path, monkeypatch, form, shards):
    folder = shutil.copytree(model.path, tmp_path / "my modèles [v1.5]")
    files = convert(folder, form, shards)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(folder)
    for source in (f"{folder}/", f"~/{folder.name}", ".", "config.json", *files):
        assert torch.equal(load(source, kernels="eager")("hi"), model("hi"))


def test_which_weights_are_chosen(model):
    tensors = take_tensors(model.path)
    save(model.path, tensors, "safetensors")
    first_shard, *_ = save(model.path, tensors | {UP: tensors[UP] * 2}, "zip", shards=2)
    torch.save(tensors | {UP: tensors[UP] * 4}, model.path / "other.pt")
    for source, factor in [(model.path, 1), (first_shard, 2), (model.path / "other.pt", 4)]:
        assert torch.equal(load(source).weights[UP], tensors[UP] * factor)
    with editing_config(model.path) as config:
        config["transformers_weights"] = "pytorch_model.bin.index.json"
    assert torch.equal(load(model.path).weights[UP], tensors[UP] * 2)


def test_a_source_that_is_not_a_checkpoint(model, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    os.mkfifo(tmp_path / "pipe.bin")
    (model.path / "model.safetensors").rename(model.path / "model.fp16.safetensors")
    for source, words in [
        (tmp_path / "nothing", "does not exist"),
        (tmp_path, r"no config\.json"),
        (tmp_path / "notes.txt", "Give its folder"),
        (tmp_path / "pipe.bin", "not an ordinary file"),
        (model.path, r"only model\.fp16\.safetensors"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            load(source)
    with pytest.raises(LlmlabError, match="not a checkpoint"):
        load(None)
    with pytest.raises(LlmlabError, match="revision"):
        load(model.path, revision="main")


def test_a_folder_that_is_near_a_checkpoint_says_what_to_give(tmp_path):
    for folder, file, words in [
        ("run", "checkpoint-500/config.json", "as in '.*run/checkpoint-500'"),
        ("cache", "snapshots/abc/config.json", "as in '.*cache/snapshots/abc'"),
        ("quants", "m.Q4_0.gguf", r"as in '.*quants/m\.Q4_0\.gguf'"),
        ("original", "params.json", "Meta's"),
    ]:
        (tmp_path / folder / file).parent.mkdir(parents=True)
        (tmp_path / folder / file).write_text("{}")
        with pytest.raises(CheckpointError, match=words):
            load(tmp_path / folder)


@pytest.mark.slow
@pytest.mark.parametrize(("source", "form"), [(GPT2, "stream"), (PYTHIA, "zip")])
def test_published_weights_as_transformers_holds_them(tmp_path, source, form):
    import transformers

    model, ids = load(source, dtype="float32", kernels="eager"), random_ids(1, 9)
    state = transformers.AutoModelForCausalLM.from_pretrained(source).state_dict()
    shutil.copy(model.path / "config.json", tmp_path)
    save(tmp_path, state, form)
    for device in ("cpu", "disk"):
        again = load(tmp_path, dtype="float32", kernels="eager", placement=device)
        assert torch.equal(again(ids), model(ids))
