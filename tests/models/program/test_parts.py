"""Experts in selectors, placements and saved settings."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import llmlab
from llmlab import LlmlabError, Settings, SimulatedDevice
from llmlab.models.tiny_configs import CONFIGS
from tests.support import load_config, tiny

DATA = Path(__file__).parents[2] / "data"


@pytest.fixture
def mixture(tmp_path):
    """Blocks 0, 2 and 3 have experts."""
    return load_config(tmp_path, CONFIGS["qwen3_moe"] | {"mlp_only_layers": [1]})


def experts(model):
    return [model.placement[f"{block}.experts"] for block in (0, 2, 3)]


def test_experts_follow_their_block_unless_they_were_placed(mixture):
    assert mixture.place({"2-": "disk"}).units == [2, 3]
    assert (experts(mixture), mixture.placement.parts) == (["cpu", "disk", "disk"], {})
    assert mixture.place({"0-2.experts": "disk"}).units == ["0.experts"]
    assert mixture.place("cpu").units == [2, 3]
    assert experts(mixture) == ["disk", "disk", "cpu"]
    assert repr(mixture.placement) == "{'*': 'cpu', '0-2.experts': 'disk'}"
    assert "0-2.experts" in mixture.placement._repr_html_()
    assert "0-2.experts" in mixture._repr_html_()
    assert list(mixture.placement) == ["embed", 0, 1, 2, 3, "head"]
    assert "1.experts" not in mixture.placement

    mixture.place({"*.experts": "cpu", "head, 3.Experts": "disk", "0.experts": None})
    assert mixture.placement.parts == {"2.experts": "cpu", "3.experts": "disk"}
    assert mixture.placement["head"] == "disk"


def test_parts_count_when_settings_are_compared_and_applied(mixture):
    before, expected = mixture.settings, mixture("hi")
    after = before.with_placement({"2.experts": SimulatedDevice("t4", "1GiB")})
    assert after != before
    assert after.placement != before.placement
    assert pickle.loads(pickle.dumps(after)) == after
    assert len({before, after, Settings.from_json(after.to_json())}) == 2
    mixture.apply(after)
    assert experts(mixture) == ["cpu", "t4", "cpu"]
    assert torch.equal(mixture("hi"), expected)
    mixture.place(before.placement)
    assert mixture.settings == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.place({"1.experts": "disk"}), "'1.experts' names no experts.* 0,2-3"),
        (lambda m: m.place({"head.experts": "disk"}), "names no experts"),
        (lambda m: m.place({"2-4.experts": "disk"}), "past the last block"),
        (lambda m: m.place({"2.expert": "disk"}), "Did you mean 'experts'"),
        (lambda m: m.place({"experts": "disk"}), r"Did you mean '\*\.experts'"),
        (lambda m: m.place({".experts": "disk"}), "selector"),
        (lambda m: m.place({"2,3.experts": None}), "None is not a device"),
        (lambda m: m.place({"0": "disk", "2.experts": "cuda:63"}), "cuda:63 is not available"),
        (lambda m: m.cast("float16", "2.experts"), "only `place` takes those"),
        (lambda m: m.use_kernels("eager", blocks="*.experts"), "only `place` takes those"),
        (lambda m: m.placement["1.experts"], "not a part.* 0,2-3"),
    ],
)
def test_a_bad_part_changes_nothing(mixture, change, words):
    before = mixture.settings
    with pytest.raises(LlmlabError, match=words):
        change(mixture)
    assert mixture.settings == before


def test_a_dense_model_has_no_experts_to_place(model, mixture):
    with pytest.raises(LlmlabError, match="this model has none"):
        llmlab.load(model.path, placement={"*.experts": "disk"})
    model.apply(mixture.settings)
    assert "0.experts" not in model.placement
    with pytest.raises(LlmlabError, match="this model has none"):
        model.apply(mixture.settings.with_placement({"*.experts": "disk"}))


def test_settings_that_need_nothing_new_are_written_as_version_1():
    model, text = tiny(), (DATA / "settings-v1.json").read_text()
    model.apply(Settings.from_json(text))
    assert model.placement[1] == "disk->t4"
    assert json.loads(model.settings.to_json()) == json.loads(text)
    for chosen, version in (
        (model.settings.with_kernels("eager", blocks="1-").with_kernels("sdpa"), 1),
        (model.settings.with_kernels("eager", op="add"), 1),
        (model.settings.with_kernels("eager", op="delta_rule"), 2),
        (model.settings.with_kernels("eager").with_kernels("auto", op="delta_rule"), 2),
    ):
        assert Settings.from_json(chosen.to_json()) == chosen != model.settings
        document = json.loads(chosen.to_json())
        assert document["version"] == version
        assert version == 2 or document["kernels"].keys() == json.loads(text)["kernels"].keys()


def test_version_2_settings_open(mixture):
    mixture.apply(Settings.from_json((DATA / "settings-v2.json").read_text()))
    assert experts(mixture) == ["disk", "disk", "t4"]
    assert mixture.settings.kernels["expert_linear"][3] == "eager"
    assert mixture("hi").isfinite().all()


def test_version_1_settings_suit_a_mixture(mixture):
    mixture.apply(Settings.from_json((DATA / "settings-v1.json").read_text()))
    assert experts(mixture) == ["t4", "disk", "disk"]
