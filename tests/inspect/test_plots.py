import pytest
import torch

import llmlab
from llmlab.inspect.grid import grid_of
from tests.inspect.pictures import marks, texts
from tests.support import plant, random_ids, tiny


def test_the_overview_marks_the_onset_in_its_row(half):
    half.place({"2-": "disk", "0": llmlab.SimulatedDevice("t4", "1GiB")})
    with half.hook("blocks.2.mlp_out", plant((1, 3, 0), -torch.inf)):
        run = llmlab.trace(half, ["hello", "abc"])
    figure = run.plot()
    assert marks(figure, "o") == [(3, 3)]  # the embedding is the first row
    assert (3, 3) in marks(figure, "v")
    assert (3, 5) in marks(figure, "X")
    for words in (
        "tiny llama, float16",
        "-inf at blocks.2.mlp_out",
        "(pad)",
        "disk",
        "t4 (simulated)",
    ):
        assert words in texts(figure)
    assert marks(run.plot(row=0), "o") == marks(run.plot(row=0), "X") == []
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error")
def test_any_text_can_be_drawn_and_displayed(model):
    model.name = "$x_$ 香蕉 <script>"
    run = llmlab.trace(model, "$x_$\n\t🍌", max_new_tokens=3)
    assert "$x_$ \\u9999" in texts(run.plot())
    model.tokenizer.decode = lambda ids: "<script>" * len(ids)
    with model.hook("embed", plant((0, 0, 0), torch.nan)):
        assert "<script>" not in llmlab.trace(model, "a")._repr_html_()


def test_a_long_run_loses_neither_an_outlier_nor_a_nan():
    model = tiny()
    with model.hook("logits", plant((0, [777, 1203], 0), torch.tensor([1e9, torch.nan]))):
        run = llmlab.trace(model, random_ids(1, 2000))
    grid = grid_of(run._steps, 0, 160)
    assert grid.values[-1, 777 // grid.stride] == 1e9
    assert [axis.tolist() for axis in grid.kinds.nonzero()] == [[5], [1203 // grid.stride]]
    assert "worst of 13" in texts(run.plot())


def test_a_run_that_is_nan_throughout_can_be_drawn(model):
    with model.hook("embed", lambda x, site: x * torch.nan):
        assert len(marks(llmlab.trace(model, "a").plot(), "X")) == 6


def test_the_memory_plots_show_every_device(model):
    device = llmlab.SimulatedDevice("t4", "64MiB")
    model.place({"0": device, "1": "disk"})
    shown = texts(llmlab.trace(model, "hi", max_new_tokens=2).plot("memory"))
    assert all(
        words in shown for words in ("t4 (simulated)", "cpu", "disk", "of 64.00 MiB", "KV cache")
    )
    plan = llmlab.plan(model.path, memory=[device], context=16)
    assert "working memory" in texts(plan.plot())
