import errno
import os
import shutil
import subprocess
import sys
from functools import partial

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

import llmlab
from llmlab import CheckpointError, LlmlabError
from llmlab.models.checkpoint import opening
from llmlab.models.checkpoint.hub.repository import commit_of
from llmlab.models.model import engine_of
from tests.models.checkpoint.mock_hub import TOKEN
from tests.models.checkpoint.quantised.writing import quantised
from tests.models.checkpoint.saving import convert, save, take_tensors
from tests.support import PYTHIA, editing_config, editing_tensors, load, tiny

NAME = "some/model"


def weights_among(downloads):
    return sorted(file for file in downloads if ".bin" in file or ".safetensors" in file)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("forms", [["zip", "safetensors"], ["zip"]])
def test_only_the_files_needed_are_downloaded_and_only_once(hub, model, forms, shards):
    tensors = take_tensors(model.path)
    needed = [save(model.path, tensors, form, shards) for form in forms][-1]
    extras = {"training_args.bin", "consolidated.safetensors", "tf_model.h5", "modeling.py"}
    for extra in extras:
        (model.path / extra).write_text(extra)
    hub.publish(NAME, model.path)
    llmlab.plan(NAME, memory={"cpu": "1GiB"})
    assert hub.downloads == ["config.json"]
    for _ in range(2):
        assert torch.equal(load(NAME, kernels="eager")("hi"), model("hi"))
    assert weights_among(hub.downloads) == sorted(path.name for path in needed)
    assert extras.isdisjoint(hub.downloads)
    assert len(set(hub.downloads)) == len(hub.downloads)


def test_every_kind_of_tokenizer_file_comes_before_the_weights(hub, model):
    kinds = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"}
    kinds |= {"chat_template.json", "chat_template.jinja", "generation_config.json"}
    kinds |= {"merges.txt", "tokenizer.model"}
    for number, kind in enumerate(kinds):
        (model.path / kind).write_text("{}" + " " * number)  # the cache keeps like files once
    hub.publish(NAME, model.path)
    load(NAME)
    assert set(hub.downloads[:-1]) == kinds | {"config.json", "tokenizer.json"}
    assert hub.downloads[-1] == "model.safetensors"


def test_a_folder_or_a_file_within_a_repository(hub, model, tmp_path):
    other, folder = tiny(seed=1, kernels="eager"), tmp_path / "repository"
    shutil.copytree(model.path, folder / "step 500")
    torch.save(take_tensors(other.path), folder / "step 500" / "other.bin")
    commit = hub.publish(NAME, folder)
    for path, expected in [("", model), ("/config.json", model), ("/other.bin", other)]:
        loaded = load(f"{NAME}/step 500{path}", kernels="eager")
        assert torch.equal(loaded("hi"), expected("hi"))
    assert commit_of(loaded.path) == commit
    assert load(loaded.path, revision=commit).path == loaded.path  # as a trace's code may call it
    for path, words in [
        ("", f"no config.json.*'{NAME}/step 500'"),
        ("/step 5", "no file or folder step 5"),
        ("/step 500/tokenizer.json", "Give its folder"),
        ("/../other", "does not exist"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            load(NAME + path)


def test_one_gguf_file_of_a_repository(hub, tmp_path, monkeypatch):
    folder = tmp_path / "repository"
    (folder / "large").mkdir(parents=True)
    for file in ("m.Q4_K_M.gguf", "m.Q8_0.gguf", "large/m.F16.gguf"):
        (folder / file).write_text(file)
    hub.publish(NAME, folder)
    with pytest.raises(CheckpointError, match=rf"Q4_K_M.*Q8_0.*as in '{NAME}/large/m\.F16\.gguf'"):
        load(NAME)
    with pytest.raises(CheckpointError, match=r"no file or folder m\.Q5\.gguf.*Q4_K_M.*Q8_0"):
        load(f"{NAME}/m.Q5.gguf")
    open_as_text = partial(
        opening.open_source, gguf=lambda _, at, file, **__: at.find(file).read_text()
    )
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for file in ("m.Q8_0.gguf", "large/m.F16.gguf"):
            assert open_as_text(f"{NAME}/{file}") == file
    assert hub.downloads == ["m.Q8_0.gguf", "large/m.F16.gguf"]
    with pytest.raises(CheckpointError, match=r"Q4_K_M\.gguf.*Offline mode"):
        open_as_text(f"{NAME}/m.Q4_K_M.gguf")


def test_a_mistyped_path_or_a_web_address_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    paths = ("runs/7/last", "runs/m.gguf", "model.safetensors", "./runs/7", "my runs/7")
    for path in (*paths, f"{NAME} ", f"{NAME}:Q4_K_M"):
        with pytest.raises(CheckpointError, match=f"{tmp_path}.* does not exist"):
            load(path)
    for page, inside in [("", ""), ("/tree/main", ""), ("/resolve/main/m.gguf?a=b", "/m.gguf")]:
        with pytest.raises(CheckpointError, match=f"Give the hub id, '{NAME}{inside}'"):
            load(f"{hub.url}/{NAME}{page}")
    assert hub.requests == []


def test_revisions(hub, model):
    other = tiny(seed=1, kernels="eager")
    first = hub.publish(NAME, model.path)
    hub.publish(NAME, other.path, "refs/pr/1")
    assert torch.equal(load(NAME, kernels="eager")("hi"), model("hi"))
    assert torch.equal(load(NAME, kernels="eager", revision="refs/pr/1")("hi"), other("hi"))
    hub.publish(NAME, other.path)
    assert torch.equal(load(NAME, kernels="eager")("hi"), other("hi"))
    assert torch.equal(load(NAME, kernels="eager", revision=first)("hi"), model("hi"))
    with pytest.raises(CheckpointError, match="no revision 'v9'"):
        load(NAME, revision="v9")
    with pytest.raises(LlmlabError, match="revision must"):
        load(NAME, revision=143000)


def test_a_push_during_a_load_does_not_mix_two_commits(hub, model):
    other = tiny(seed=1)
    hub.publish(NAME, model.path)

    def push(path):
        if "/resolve/" in path:
            hub.publish(NAME, other.path)

    hub.outage = push
    assert torch.equal(load(NAME, kernels="eager")("hi"), model("hi"))


@pytest.mark.parametrize(
    ("access", "words"), [("gated", "is gated"), ("private", "nor a model on the hub")]
)
def test_the_token(hub, model, monkeypatch, access, words):
    hub.publish(NAME, model.path, access=access)
    with pytest.raises(CheckpointError, match=f"{words}.*hf auth login"):
        load(NAME)
    for token, expected in [("another", f"{words}.*whoami"), ("expired", "rejected your token")]:
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(CheckpointError, match=expected):
            load(NAME)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert torch.equal(load(NAME, kernels="eager")("hi"), model("hi"))


@pytest.mark.parametrize(
    ("outage", "words"),
    [
        (None, "neither a local path nor a model on the hub"),
        ("hang up", "127.0.0.1.* cannot be reached"),
        (b"<html>Log in to this network</html>", "cannot be reached"),
        (b'{"id": "some/model"}', "cannot be reached.*no commit"),
        (503, "busy or down.*503"),
        (429, "busy or down.*429"),
        (403, "answered 403"),
    ],
)
def test_unknown_and_unreachable_are_told_apart(hub, outage, words):
    hub.outage = lambda path: outage
    with pytest.raises(CheckpointError, match=words):
        load(NAME)


def test_a_download_that_fails_names_its_file_and_can_be_taken_up_again(hub, model):
    _, second, _ = convert(model.path, "safetensors", shards=2)
    hub.publish(NAME, model.path)
    for outage in ("hang up", "cut off"):
        hub.outage = lambda path, outage=outage: path.endswith(second.name) and outage
        with pytest.raises(CheckpointError, match=f"{second.name} failed.*cannot be reached"):
            load(NAME)
    hub.outage = lambda path: "hang up"
    with (
        pytest.warns(UserWarning, match="downloaded copy"),
        pytest.raises(CheckpointError, match=f"copy.* has no {second.name}.*cannot be reached"),
    ):
        load(NAME)
    hub.outage = lambda path: None
    assert torch.equal(load(NAME, kernels="eager")("hi"), model("hi"))
    hub.outage = lambda path: 503
    with pytest.warns(UserWarning, match="downloaded copy.*503"):
        assert torch.equal(load(NAME, kernels="eager")("hi"), model("hi"))


def test_a_full_disk_is_not_blamed_on_the_hub(hub, model, monkeypatch):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.publish(NAME, model.path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", full)
    with pytest.raises(CheckpointError, match=r"No space left.*HF_HOME"):
        load(NAME)


@pytest.mark.filterwarnings("error::UserWarning")
def test_offline_mode(hub, model, monkeypatch):
    commit = hub.publish(NAME, model.path)
    hub.publish("only/planned", model.path)
    load(NAME)
    llmlab.plan("only/planned", memory={"cpu": "1GiB"})
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for revision in (None, "main", commit):
        assert torch.equal(load(NAME, kernels="eager", revision=revision)("hi"), model("hi"))
    for name, revision in [("never/seen", None), ("only/planned", None), (NAME, "v2")]:
        with pytest.raises(CheckpointError, match=r"Offline mode is on.*HF_HUB_OFFLINE"):
            load(name, revision=revision)
    assert hub.requests == []


def test_offline_mode_keeps_to_the_last_commit_that_was_loaded(hub, model, monkeypatch):
    other = tiny(seed=1, kernels="eager")
    hub.publish(NAME, model.path)
    load(NAME)
    hub.publish(NAME, other.path)
    for online, expected in [(partial(llmlab.plan, memory={"cpu": "1GiB"}), model), (load, other)]:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        online(NAME)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        loaded = load(NAME, kernels="eager")
        assert torch.equal(loaded("hi"), expected("hi"))
    assert huggingface_hub.hf_hub_download(NAME, "config.json") == str(loaded.path / "config.json")


def test_a_copy_without_its_tokenizer_is_not_mistaken_for_the_whole(hub, model, monkeypatch):
    hub.publish(NAME, model.path)
    (load(NAME).path / "tokenizer.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="no tokenizer"):
        load(NAME)


@pytest.mark.parametrize(
    ("problem", "words"),
    [
        ("config", "HQQ"),
        ("header", "FP8"),
        ("index", "GPTQ"),
        ("adapter", "PEFT adapter"),
        ("shard", "no model-00002"),
        ("no config", r"no config\.json"),
    ],
)
def test_what_cannot_load_is_refused_before_its_weights_are_downloaded(hub, model, problem, words):
    match problem:
        case "config":
            with editing_config(model.path) as config:
                config["quantization_config"] = {"quant_method": "hqq"}
        case "header":
            with editing_tensors(model.path) as tensors:
                tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)
        case "index":
            save(model.path, take_tensors(model.path) | {"a.g_idx": torch.ones(1)}, "zip", shards=2)
        case "shard":
            convert(model.path, "safetensors", shards=2)[1].unlink()
        case "adapter":
            (model.path / "config.json").rename(model.path / "adapter_config.json")
        case "no config":
            (model.path / "config.json").unlink()
    hub.publish(NAME, model.path)
    with pytest.raises(CheckpointError, match=words):
        load(NAME)
    assert all(file.endswith(".json") for file in hub.downloads)


def test_modelopts_own_config_is_downloaded_for_a_plan_and_for_a_load(hub, tmp_path):
    widened = quantised(tmp_path / "packed", "nvfp4")
    hub.publish(NAME, tmp_path / "packed")
    plan = llmlab.plan(NAME, memory={"cpu": "1GiB"})
    assert sorted(hub.downloads) == ["config.json", "hf_quant_config.json"]
    with pytest.warns(UserWarning, match="quantised activations"):
        model = load(NAME)
    assert engine_of(model).held().total() == plan.usage.weights["cpu"]
    assert all(torch.equal(model.weights[name], weight) for name, weight in widened.items())


def run(code, **variables):
    done = subprocess.run(
        [sys.executable, "-c", f"import llmlab; {code}"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_a_new_process_follows_the_variables_and_shows_progress(hub, model):
    hub.publish(NAME, model.path, access="gated")
    code = f"print(llmlab.load({NAME!r}, kernels='eager').generate('hi').token_ids)"
    expected = f"{model.generate('hi').token_ids}\n"
    online = run(code, HF_TOKEN=TOKEN, TQDM_POSITION="-1")  # which shows bars without a terminal
    assert online.stdout == expected
    assert "model.safetensors" in online.stderr
    assert "100%" in online.stderr
    hub.requests.clear()
    assert (run(code, HF_HUB_OFFLINE="1").stdout, hub.requests) == (expected, [])


@pytest.mark.slow
def test_a_published_model_loads_offline():
    load(PYTHIA, placement="disk")
    code = f"print(llmlab.load({PYTHIA!r}, placement='disk').tokenizer.encode('Hello'))"
    assert run(code, HF_HUB_OFFLINE="1").stdout == "[12092]\n"
