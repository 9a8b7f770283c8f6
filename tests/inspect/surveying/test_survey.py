import pytest
import torch

import llmlab
from llmlab.kernels import eager
from tests.support import ALL_LAYOUTS, overflow_qk, tiny


def test_each_kind_of_cell(model, tmp_path):
    @llmlab.kernels.register("rms_norm", "new|one")
    def rms_norm(x, weight, eps):
        if x.dtype == torch.float16:
            raise RuntimeError("\"rsqrt\" not implemented for 'Half'")
        return eager.rms_norm(x, weight, eps * 1e3)

    overflow_qk(model.weights)
    old = llmlab.SimulatedDevice("old", "1GiB", lacks=[("softmax", "float32")])
    result = llmlab.survey(
        [model, tmp_path / "missing", "gpt2"],
        dtypes=["fp32", torch.float16],
        kernels=["eager", "new|one"],
        placements=["cpu", {"2-": old}],
        prompt="hello",
        max_new_tokens=0,
    )
    cells = {(c.source, c.dtype, c.kernels, c.placement): str(c) for c in result.cells}
    assert len(cells) == len(result.table) == 24
    for key, text in {
        ("float32", "eager", "cpu"): "ok, KL 0",
        ("float16", "eager", "cpu"): "non-finite: step 0, blocks.2.attn.qk",
        ("float32", "eager", "2-: old (simulated)"): "not implemented: softmax",
        ("float32", "new|one", "cpu"): "wrong: step 0, blocks.0.ln1",
        ("float16", "new|one", "cpu"): "not implemented: rms_norm",
    }.items():
        assert cells["tiny llama", *key] == text
    assert cells["gpt2", "float32", "new|one", "cpu"] == "not used"
    assert cells[str(tmp_path / "missing"), "float32", "eager", "cpu"] == "error"
    assert (old.used, model.settings.dtypes[0]) == (0, "float32")

    markdown = result.to_markdown(tmp_path / "survey.md")
    assert (tmp_path / "survey.md").read_text() == markdown == str(result)
    assert markdown.startswith("| model | kernels | placement | float32 | float16 |\n| --- |")
    assert r"| gpt2 | new\|one | cpu | not used | not used |" in markdown
    assert markdown.count("does not exist") == 1
    assert result.to_html(tmp_path / "survey.html").count("background") == 24


def test_a_missing_device_spoils_only_its_cells():
    result = llmlab.survey("bloom", dtypes="bf16", kernels="sdpa", placements=["cuda:99", "disk"])
    assert [cell.status for cell in result.cells] == ["error", "ok"]
    assert 0 < result.cells[1].kl < 1e-3


@pytest.mark.parametrize(
    "options", [{"dtypes": ["fp8"]}, {"kernels": ["sdap"]}, {"placements": ["gpu"]}, {"dtypes": []}]
)
def test_a_misspelt_axis_is_refused_at_once(options):
    with pytest.raises(llmlab.LlmlabError):
        llmlab.survey("llama", **options)


@pytest.mark.full
def test_by_default_every_family_works():
    table = llmlab.survey().table
    refused = table[table.status != "ok"]
    assert len(table) == len(ALL_LAYOUTS) * 3 * 2
    assert set(zip(refused.source, refused.kernels, refused.status, strict=True)) == {
        ("gemma2", "sdpa", "not implemented")
    }


def test_predictions_that_are_far_off_are_not_ok():
    model = tiny("gptj")
    model.weights["lm_head.bias"] += 800
    survey = llmlab.survey(model, dtypes=["float32", "bfloat16"], kernels="eager")
    assert [cell.status for cell in survey.cells] == ["ok", "far"]
    assert "It arises in the head" in survey.cells[1].detail


@pytest.mark.parametrize(
    ("layout", "choice", "unused"),
    [
        ("llama", {"softmax": "bad", "attention": "sdpa"}, "softmax"),
        ("llama", {"softmax": "bad", "attention": "own softmax"}, "softmax"),
        ("bloom", {"attention": "eager", "rope": "bad"}, "rope"),
    ],
)
def test_a_chosen_kernel_that_never_ran_is_not_ok(layout, choice, unused):
    llmlab.kernels.register("softmax", "bad")(lambda x: 3 * x.softmax(-1))
    llmlab.kernels.register("rope", "bad")(lambda x, cos, sin: x.clone())

    @llmlab.kernels.register("attention", "own softmax")
    def attention(q, k, v, *, tap, **options):
        def passing(name, x):
            return tap(name, x)

        passing.softmax = lambda x: tap("pattern", x.softmax(-1))
        return eager.attention(q, k, v, tap=passing, **options)

    result = llmlab.survey(layout, dtypes="float32", kernels=choice, max_new_tokens=0)
    assert [cell.status for cell in result.cells] == ["not used"]
    assert f"not checked: 'bad' for {unused}." in result.to_markdown()


def test_a_kernel_that_ran_is_judged_beside_one_that_did_not():
    llmlab.kernels.register("softmax", "bad")(lambda x: 3 * x.softmax(-1))
    llmlab.kernels.register("rms_norm", "mine")(
        lambda x, weight, eps: eager.rms_norm(x, weight, eps)
    )
    llmlab.kernels.register("layer_norm", "mine")(lambda x, weight, bias, eps: x.clone())
    eager_softmax = {"attention": "eager", "softmax": "eager"}
    choices = [eager_softmax | {"softmax": "bad", "layer_norm": "mine"}, "mine", eager_softmax]
    cells = llmlab.survey("llama", dtypes="float32", kernels=choices, max_new_tokens=0).cells
    assert [cell.status for cell in cells] == ["wrong", "ok", "ok"]
    assert cells[1].detail.endswith("not checked: 'mine' for layer_norm.")
    assert not cells[2].detail
