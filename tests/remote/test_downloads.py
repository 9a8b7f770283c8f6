"""Each machine downloads only its own shards, here from a mock of the hub."""

import json

import torch
from safetensors.torch import load_file, save_file

import llmlab
from tests.models.checkpoint.conftest import hub  # noqa: F401
from tests.support import tiny


def shard_of(name):
    block = name.split(".")[2] if ".layers." in name else None
    return {"0": "first", "1": "first", "2": "second", "3": "second"}.get(block, "ends")


def downloaded(home):
    return sorted(path.stem for path in home.glob("hub/*/snapshots/*/*.safetensors"))


def test_no_machine_downloads_anothers_weights(hub, add_node, tmp_path):  # noqa: F811
    home = tiny()
    logits, tensors = home("Hello"), load_file(home.path / "model.safetensors")
    files = {name: f"{shard_of(name)}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, home.path / file)
    (home.path / "model.safetensors").unlink()
    (home.path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    hub.publish("some/model", home.path)

    placement = {}
    for blocks in ("0-1", "2-3"):
        cache = {"HF_HUB_CACHE": str(tmp_path / blocks / "hub"), "HF_HUB_OFFLINE": "0"}
        placement[blocks] = add_node(env={"HF_ENDPOINT": hub.url, **cache})[1]
    model = llmlab.load("some/model", placement=placement)
    assert torch.equal(model("Hello"), logits)
    assert llmlab.compare(model, "Hello", reference="some/model", max_new_tokens=2).passed
    assert llmlab.scan(model, ["Hello"]).passed
    found = [downloaded(tmp_path / machine) for machine in ("", "0-1", "2-3")]
    assert found == [["ends"], ["first"], ["second"]]
    model.place({"2": "cpu"})
    assert downloaded(tmp_path) == ["ends", "second"]
    assert torch.equal(model("Hello"), logits)
