import copy
import json
import threading

import numpy as np
import pytest
import torch

import llmlab
from llmlab import LlmlabError, Settings
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.models.program.settings import default_settings
from tests.support import DTYPES, LAYOUTS, edit_weight, tiny

DOWN = "model.layers.2.mlp.down_proj.weight"
VERSION_1 = """{
  "format": "llmlab-settings", "version": 1, "blocks": 4,
  "placement": {"embed,0": "t4", "1": "disk->t4", "2-3": "disk", "head": "cpu"},
  "dtypes": {"embed,0-3": "float16", "head": "float32"},
  "kernels": {"attention": {"embed,0-1": "eager", "2-3,head": "sdpa"}, "add": {"*": "eager"}},
  "simulated": {"t4": {"memory": 1000000000, "lacks": ["bfloat16", "softmax:float32"]}}
}"""


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_disk_equals_cpu_bit_for_bit(layout, dtype):
    model = tiny(layout, dtype=dtype)

    def logits():
        return llmlab.trace(model, ["abc", "defgh"], max_new_tokens=3, keep="logits")["logits"]

    expected = logits()
    for where in ({"1-2": "disk"}, "disk"):
        model.place(where)
        assert torch.equal(logits(), expected)


def test_place_reports_what_moved_and_leaves_the_rest(model):
    move = model.place({"2-": "disk", 0: "cpu"})
    block = sum(w.nbytes for name, w in model.weights.items() if ".2." in name)
    assert (move.units, move.bytes) == ([2, 3], 2 * block)
    assert model.placement == {
        "embed": "cpu",
        0: "cpu",
        1: "cpu",
        2: "disk",
        3: "disk",
        "head": "cpu",
    }
    assert model.place({"3": "disk"}).units == []
    with pytest.raises(TypeError):
        model.placement[0] = "disk"


def test_cast_goes_back_up_without_loss(model):
    expected = model("hi")
    model.cast("bfloat16", "1-2")
    dtypes = llmlab.trace(model, "hi").stats.groupby("block").dtype.unique()
    assert dtypes.map(list).tolist() == [["float32"], ["bfloat16"], ["bfloat16"], ["float32"]]
    assert [s for s in model.sites if "transfer" in s] == ["blocks.1.transfer", "blocks.3.transfer"]
    assert not torch.equal(model("hi"), expected)
    model.cast(torch.float32)
    assert torch.equal(model("hi"), expected)


def test_a_change_reads_only_what_differs(model, monkeypatch):
    read, original = [], TensorFile.read
    monkeypatch.setattr(TensorFile, "read", lambda f, name: read.append(name) or original(f, name))
    model.use_kernels("sdpa")
    model.place({"1": "disk"})
    assert read == []
    model.place("cpu")
    assert sorted(read) == sorted(name for name in model.weights if ".1." in name)


def test_settings_are_a_value_that_undoes_changes(model):
    before, expected = model.settings, model("hi")
    model.cast("float16", "2-")
    model.use_kernels("sdpa", blocks=1)
    model.place({"head": "disk"})
    after = model.settings
    assert after != before
    assert Settings.from_json(after.to_json()) == after == copy.deepcopy(after)
    assert len({after, Settings.from_json(after.to_json()), before}) == 2
    model.apply(before)
    assert model.settings == before
    assert torch.equal(model("hi"), expected)


@pytest.mark.parametrize(
    "text",
    [VERSION_1, "\ufeff" + VERSION_1.replace("\n", "\r\n"), VERSION_1.encode("utf-16")],
    ids=["plain", "bom-crlf", "utf-16"],
)
def test_version_1_settings_open(model, text):
    model.apply(Settings.from_json(text))
    assert list(model.placement.values()) == ["t4", "t4", "disk->t4", "disk", "disk", "cpu"]
    assert model.kernels["attention"].tolist() == ["", "eager", "eager", "sdpa", "sdpa", ""]
    assert model("hi").dtype == torch.float32
    assert json.loads(model.settings.to_json())["simulated"] == json.loads(VERSION_1)["simulated"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "newer"),
        ({"format": "other"}, "not llmlab settings"),
        ({"dtype": {}}, "Did you mean 'dtypes'"),
        ({"dtypes": {"0-3": "float16"}}, "nothing for unit 'embed'"),
        ({"placement": []}, "must be a JSON object"),
        ({"blocks": 3}, "past the last block"),
        ({"kernels": {"atention": {"*": "eager"}}}, "Did you mean 'attention'"),
        ({"kernels": {"layer_norm": {"*": "gone"}}}, "Unknown backend 'gone'"),
        ({"simulated": {"t4": 3}}, "must be a JSON object"),
        ({"simulated": {"t4": {"memory": 1, "lacks": 3}}}, "op or dtype"),
    ],
)
def test_bad_saved_settings(model, change, words):
    with pytest.raises(LlmlabError, match=words):
        model.apply(Settings.from_json(json.dumps(json.loads(VERSION_1) | change)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.place("dsk"), "Did you mean 'disk'"),
        (lambda m: m.place({"0": "disk", "1": "cuda0"}), "Did you mean 'cuda:0'"),
        (lambda m: m.place({"0": "disk", "1": "cuda:63"}), "cuda:63 is not available"),
        (lambda m: m.place({"0": "disk", "haed": "disk"}), "Did you mean 'head'"),
        (lambda m: m.place({"1:3": "disk"}), "Did you mean '1-3'"),
        (lambda m: m.place({"3-1": "disk"}), "Did you mean '1-3'"),
        (lambda m: m.place({"2-4": "disk"}), "past the last block"),
        (lambda m: m.place({-1: "disk"}), "selector"),
        (lambda m: m.place("cuda:0->cpu"), "streamed only"),
        (lambda m: m.place(0), "not a device"),
        (lambda m: m.cast("flaot16"), "Did you mean 'float16'"),
        (lambda m: m.cast(torch.int8), "Unknown dtype"),
        (lambda m: m.cast("half", [1]), "not a selector"),
        (lambda m: m.use_kernels("spda"), "Did you mean 'sdpa'"),
        (lambda m: m.use_kernels("sdpa", op="attn"), "Did you mean 'attention'"),
        (lambda m: m.use_kernels("sdpa", op="linear"), "no linear kernel"),
        (lambda m: m.use_kernels("sdpa", blocks="head"), "no attention op"),
        (lambda m: m.use_kernels("eager", op="layer_norm"), "no layer_norm op"),
        (lambda m: m.apply({}), "takes Settings"),
        (lambda m: m.apply(default_settings(2, torch.half)), "for 2 blocks"),
    ],
)
def test_a_bad_change_leaves_the_model_as_it_was(model, change, words):
    settings, expected = model.settings, model("hi")
    with pytest.raises(LlmlabError, match=words):
        change(model)
    assert model.settings == settings
    assert torch.equal(model("hi"), expected)


@pytest.mark.parametrize("device", ["cuda:0", "CUDA", "mps", "disk->cuda:0"])
def test_a_missing_gpu_is_explained(model, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    for action in (lambda: model.place(device), lambda: tiny(placement=device)):
        with pytest.raises(LlmlabError, match=r'not available.*GPU.*Use "cpu"'):
            action()


def test_a_weight_that_was_set_survives_moves_and_casts(model):
    original = model("hi")
    model.weights[DOWN] *= 3
    expected = model("hi")
    assert not torch.equal(expected, original)
    for where in ("disk", llmlab.SimulatedDevice("t4", "1GiB"), {"*": "disk->t4"}, "cpu"):
        model.cast("bfloat16")
        model.place(where)
        model.cast("float32")
        assert torch.equal(model("hi"), expected)
    del model.weights[DOWN]
    assert torch.equal(model("hi"), original)


def test_weights_are_copies_in_the_checkpoints_layout():
    model, name = tiny("gpt2", dtype="float16"), "transformer.h.0.attn.c_attn.weight"
    weight, expected = model.weights[name], model("hi")
    assert (weight.shape, weight.dtype) == ((96, 288), torch.float32)
    model.weights[name] = weight
    weight.zero_()
    model.weights[name].zero_()
    model.place("disk")
    assert torch.equal(model("hi"), expected)


def test_setting_a_tied_weight_sets_both_ends():
    model = tiny("gpt2")
    edit_weight(model, "transformer.wte.weight", 7, 0.0)
    assert model("hi")[0, :, 7].tolist() == [0, 0]


def test_bad_weights(model):
    with pytest.raises(LlmlabError, match=f"Did you mean '{DOWN}'"):
        model.weights[DOWN.removeprefix("model.")]
    with pytest.raises(LlmlabError, match=r"\[96, 136\], not \[3\]"):
        model.weights[DOWN] = torch.ones(3)
    with pytest.raises(LlmlabError, match="floating-point"):
        model.weights[DOWN] = 1.0
    with pytest.raises(LlmlabError, match="has not been set"):
        del model.weights[DOWN]
    assert model.weights.get("other") is None


def test_two_models_do_not_affect_each_other(model):
    other = llmlab.load(model.path, placement="cpu", kernels="eager")
    expected = other("hi")
    model.weights[DOWN] *= 2
    model.cast("float16")
    with model.hook("embed", lambda x, site: x * 0):
        assert torch.equal(other("hi"), expected)


def test_a_change_from_another_thread_waits_for_the_pass(model):
    thread, seen = threading.Thread(target=model.cast, args=["float16"]), []

    def hook(x, site):
        if not seen:
            thread.start()
            thread.join(0.1)
        seen.append((x.dtype, thread.is_alive()))

    with model.hook("blocks.*.resid_post", hook):
        model("hi")
    thread.join()
    assert seen == [(torch.float32, True)] * 4
    assert model("hi").dtype == torch.float16


def test_a_copy_kernel_that_would_block_every_split_is_noticed_when_chosen(model, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    before = model.settings
    with pytest.raises(llmlab.UnsupportedError, match="No device here can run this copy kernel"):
        model.use_kernels("cupy", op="copy")
    assert model.settings == before
    llmlab.kernels.register("copy", "half", dtypes="float16")(llmlab.kernels.get("copy"))
    with pytest.warns(UserWarning, match="starts in 1-2 would be refused"):
        model.use_kernels("half", blocks="1-2")


@pytest.mark.parametrize("odd", [np.array([0, 1]), torch.tensor(1.0), torch.tensor(True)])
def test_an_array_that_is_no_integer_is_refused_as_a_block_or_a_count(model, odd):
    with pytest.raises(llmlab.LlmlabError, match="is not a selector"):
        model.cast("float16", blocks=odd)
    with pytest.raises(llmlab.LlmlabError, match="must be a whole number"):
        model.generate("a", max_new_tokens=odd)
    model.cast("float16", blocks=torch.tensor(1))
    assert model.settings.dtypes[1] == "float16"
