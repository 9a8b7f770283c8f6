"""Headroom in experts and recurrent mixers."""

import pytest
import torch

import llmlab
from tests.support import MIXED_LAYOUTS, tiny

PROMPTS = ["hello there", "hi"]


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_each_site_has_its_largest_value_against_the_dtype_that_holds_it(layout):
    model = tiny(layout, kernels="eager")
    room = llmlab.headroom(model, PROMPTS, max_new_tokens=3).set_index("site")
    largest = llmlab.trace(model, PROMPTS, max_new_tokens=3).stats.groupby("site").absmax.max()
    held = {}
    model.cast("float16")
    with model.hook("*", lambda x, site: held.update({site: torch.finfo(x.dtype).max})):
        model("hi")
    assert set(room.index) == {s for s in held if not s.endswith(("moe.chosen", "stream"))}
    for site, row in room.iterrows():
        assert row.absmax >= largest[site] * (1 - 1e-5)  # a step on the way to it counts too
        assert row.used == pytest.approx(row.absmax / held[site])


def test_it_foretells_an_overflow_in_an_expert_and_only_in_one_that_is_chosen():
    model = tiny("qwen3_moe", kernels="eager")
    chosen = set(llmlab.trace(model, "a").routing.query("block == 2").expert)
    for expert, overflows in ((min(set(range(8)) - chosen), False), (min(chosen), True)):
        for part in ("gate", "up"):
            model.weights[f"model.layers.2.mlp.experts.{expert}.{part}_proj.weight"] *= 1000
        room = llmlab.headroom(model, "a")
        assert list(room[room.used > 1].site[:1]) == ["blocks.2.moe.post"] * overflows
    model.cast("float16")
    assert llmlab.trace(model, "a").onset.site == "blocks.2.moe.post"
