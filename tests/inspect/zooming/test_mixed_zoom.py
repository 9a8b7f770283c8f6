"""Zooming into experts, recurrent mixers, and blocks whose input is wider than the stream."""

import numpy as np
import pytest
import torch

import llmlab
from llmlab.inspect.zooming.result import zoom_record
from tests.inspect.pictures import texts
from tests.support import MIXED_LAYOUTS, tiny

PROMPTS = ["hello there", "hi"]


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
@pytest.mark.parametrize("keep", [(), "*"])
def test_every_unit_repeats_its_trace(layout, keep):
    model = tiny(layout)
    run = llmlab.trace(model, PROMPTS, max_new_tokens=3, keep=keep or None)
    for unit in ("embed", 0, 1, 2, 3, "head"):
        zoom = llmlab.zoom(model, run, unit, row=1)
        assert zoom.differs is None
        if isinstance(unit, int):
            own = [name.split(".", 2)[2] for name in model.sites if f"blocks.{unit}." in name]
            assert list(zoom.table.index) == [name for name in own if name != "moe.chosen"]


def test_an_experts_site_names_the_experts_of_each_token():
    model = tiny("granitemoe")
    run = llmlab.trace(model, "hello", max_new_tokens=2, keep="blocks.1.moe.chosen")
    zoom = llmlab.zoom(model, run, 1)
    chosen = run["blocks.1.moe.chosen"][0].long()
    assert np.array_equal(zoom_record(zoom).chosen, chosen)
    figure = zoom.plot("values", site="moe.post")
    assert [int(text.get_text()) for text in figure.axes[0].texts] == chosen.flatten().tolist()
    assert "40 for each of the token's 3 experts" in texts(figure)


def test_a_state_is_shown_at_the_last_token_of_each_pass():
    model = tiny("qwen3_5")
    zoom = llmlab.zoom(model, llmlab.trace(model, "hello", max_new_tokens=3), 0)
    cells = zoom_record(zoom).summaries["delta.state"].cells[0]
    assert cells.any(1).tolist() == [False] * 4 + [True] * 3
    assert "state after each pass" in texts(zoom.plot("values", site="delta.state"))
    with pytest.raises(llmlab.LlmlabError, match="no attention in block 0"):
        zoom.plot("attention")


def test_a_recomputed_pattern_leaves_the_sinks_their_share():
    model = tiny("gpt_oss", kernels="eager")
    expected = llmlab.trace(model, "hello", keep="blocks.1.attn.pattern")["blocks.1.attn.pattern"]
    eager = llmlab.kernels.get("attention")
    llmlab.kernels.register("attention", "fused")(
        lambda q, k, v, *, sinks, **options: eager(q, k, v, sinks=sinks, **options)
    )
    model.use_kernels("fused")
    zoom = llmlab.zoom(model, llmlab.trace(model, "hello"), 1)
    cells = torch.from_numpy(zoom_record(zoom).summaries["attn.pattern"].cells)
    assert zoom.recomputed
    torch.testing.assert_close(cells, expected[0])
    assert (cells.sum(-1) < 1).all()
