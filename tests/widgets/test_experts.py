"""The views of mixtures and hybrids, with no browser."""

import numpy as np
import pytest
import torch

import llmlab
from llmlab.placement.placement import simulated_of
from llmlab.widgets.words import change_words
from tests.support import BANANA, MIXED_LAYOUTS, edit_weight, plant, tiny
from tests.widgets.deep import wide_mixture
from tests.widgets.page import act, fetch, paused_at, send, settle, verdict_of, wire_size

PROMPT = "hello"


def lab_of(make, model, new_tokens=2):
    """A Lab with a short run, which is not checked."""
    lab = make("Lab", model, PROMPT)
    act(lab._verdict, "check", on=False)
    act(lab._run, "ask", typed={"max_new_tokens": str(new_tokens)}, now=True)
    return lab


def load_of(routing):
    return np.frombuffer(routing["load"], "<u4").reshape(-1, routing["n_experts"])


def cells_of(plane):
    return np.frombuffer(plane["cells"], "<f4").reshape(plane["size"])


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_every_site_of_every_unit_opens_and_the_run_is_checked(layout, make):
    model = tiny(layout, kernels="eager")
    lab = lab_of(make, model)
    for depth, unit in enumerate(model.placement):
        act(lab._map, "open", depth=depth)
        assert lab._map._block["error"] == ""
        names = [row["site"] for row in lab._map._block["sites"]]
        if isinstance(unit, int):
            prefix = f"blocks.{unit}."
            assert [prefix + n for n in names] == [s for s in model.sites if s.startswith(prefix)]
            assert bool(lab._map._block["attention"]) == bool(model.kernels.attention[unit])
        for name in names * (unit in (0, 1)):
            act(lab._map, "site", site=name)
            assert lab._map._block["site"] == name
            assert wire_size(lab._map._block) < 1e5
    rows = [row["name"] for row in lab._kernels._shown["rows"]]
    cache = ["KV cache"] * ("attention" in rows)
    assert rows == ["dtype", "weights", *cache, *model.kernels.columns[:-1]]
    act(lab._verdict, "check", on=True)
    assert verdict_of(lab)["label"] == "Checked"
    assert [view._shown["notice"] for view in lab._views] == [""] * 6


def test_a_dense_model_has_no_view_of_experts(model, make):
    lab = lab_of(make, model)
    assert (lab._map._shown["has_experts"], lab._split._shown["experts"]) == (False, None)
    assert "experts" not in dict(lab._export._shown["pictures"])
    assert "experts" in act(lab._map, "metric", metric="experts")["notice"]
    words = change_words(lab._bench, model.settings, model.settings.with_kernels("auto"))
    assert ("rope" in words, "router" in words) == (True, False)


def test_the_load_and_a_tokens_experts_are_those_of_the_trace(make):
    model = tiny("deepseek_v3", kernels="eager")  # block 0 is dense
    lab = make("Lab", model, PROMPT)
    act(lab._map, "metric", metric="experts")
    act(lab._run, "ask", typed={"max_new_tokens": "4", "prompt": "other"}, now=True)
    routing, table = act(lab._map, "token", token="6")["routing"], lab.trace.routing
    expected = np.zeros((4, 12), int)
    np.add.at(expected, (table.block, table.expert), 1)
    assert (routing["blocks"], routing["routed"]) == ([1, 2, 3], [8] * 3)
    assert np.array_equal(load_of(routing), expected[1:])
    of_token = table[table.token == 6]
    assert np.ravel(routing["token"]["experts"]).tolist() == of_token.expert.tolist()
    assert np.allclose(np.ravel(routing["token"]["weights"]), of_token.weight)
    block, expert = divmod(expected.argmax(), 12)
    assert f"expert {expert} of block {block}, chosen by {expected.max()} of 8" in routing["words"]

    for bad in ("8", "x", -1):
        assert act(lab._map, "token", token=bad)["notice"].startswith("Token must be")
    marked = fetch(lab._export, "picture", name="experts", file_type="png")
    act(lab._run, "ask", typed={"max_new_tokens": "0"}, now=True)  # which has no token 6
    assert lab._map._shown["routing"]["token"] is None
    assert lab._export._shown["on_map"] == "experts"
    plain = fetch(lab._export, "picture", name="experts", file_type="png")
    assert (marked[0], marked[1] != plain[1]) == ("tiny-deepseek_v3-experts.png", True)
    assert "chose each expert" in lab._still()


def test_routing_that_is_fed_nan_is_not_counted_as_load(make):
    model = tiny("granitemoe", kernels="eager")
    with model.hook("blocks.2.ln2", plant((0, 3, 0), torch.nan)):
        lab = lab_of(make, model, 0)
        act(lab._map, "metric", metric="experts")
        routing = act(lab._map, "token", token=3)["routing"]
        act(lab._map, "open", depth=3, site=routing["site"])
    assert routing["routed"][:3] == [5, 5, 4]
    assert load_of(routing).sum(1).tolist() == [3 * n for n in routing["routed"]]
    assert [len(experts) for experts in routing["token"]["experts"]] == [3, 3, 0, 0]
    assert "routed on NaN are left out" in routing["words"]
    assert np.isnan(cells_of(lab._map._block["values"])).any(1).tolist() == [0, 0, 0, 1, 0]


def test_a_block_shows_experts_by_number_and_a_state_once_for_each_pass(make):
    model = tiny("qwen3_5_moe", kernels="eager")
    lab = lab_of(make, model, 3)
    run = llmlab.trace(model, PROMPT, max_new_tokens=3, keep="blocks.0.delta.state")
    table = run.routing.query("block == 0")

    act(lab._map, "open", depth=1, site="moe.chosen")
    block = lab._map._block
    (row,) = (row for row in block["sites"] if row["site"] == "moe.chosen")
    assert (row["absmax"], row["words"], block["histogram"]) == (None, "3 of 8 experts", None)
    cells = cells_of(block["values"])
    assert np.allclose(cells[table.token, table.expert], table.weight)
    assert (cells >= 0).sum() == len(table)

    act(lab._map, "site", site="moe.post")
    plane = lab._map._block["values"]
    assert (plane["kind"], np.ravel(plane["chosen"]).tolist()) == ("routed", table.expert.tolist())

    act(lab._map, "site", site="delta.state")
    plane = lab._map._block["values"]
    assert plane["rows"] == [4, 5, 6]
    assert (np.abs(cells_of(plane)).max(1) > 0).all()


def test_the_verdict_and_the_map_name_the_expert_and_repair_mends_it(make):
    model = tiny("granitemoe", kernels="eager")
    expert = int(llmlab.trace(model, PROMPT).routing.query("block == 1").expert.iloc[-1])
    name = "model.layers.1.block_sparse_moe.input_linear.weight"
    edit_weight(model, name, expert, 600 * model.weights[name][expert])
    model.cast("float16")
    lab = lab_of(make, model, 0)
    assert lab._verdict._shown["label"] == "Overflow", lab._verdict._shown
    assert f"expert {expert}" in lab._verdict._shown["sentence"]
    assert lab._map._shown["map"]["onset"]["expert"] == expert
    assert act(lab._verdict, "repair")["fix"]["calls"]
    act(lab._verdict, "apply")
    assert lab.trace.onset is None


def test_flips_are_counted_in_a_green_verdict(make):
    model = tiny("granitemoe", kernels="eager", dtype="bfloat16")
    lab = lab_of(make, model, 0)
    act(lab._run, "ask", typed={"prompt": BANANA}, now=True)
    act(lab._verdict, "check", on=True)
    shown, flips = verdict_of(lab), llmlab.compare(model, BANANA).flips
    assert (shown["label"], flips > 0) == ("Checked", True)
    assert any(f"flipped {flips} of {4 * len(BANANA)} choices" in note for note in shown["notes"])


def test_experts_move_on_their_own_stay_when_their_block_moves_and_come_back(make):
    model = tiny("deepseek_v3", kernels="eager")
    lab = lab_of(make, model)
    split, ids = lab._split, lab.trace.token_ids
    assert split._shown["experts"] == [None, None, -1, -1, -1, None]
    act(lab._verdict, "pin")
    act(split, "add", name="t4", size="1 GiB")
    act(split, "move", devices=["cpu"] * 6, experts=[None, None, "cpu", "disk", None, None])
    assert lab._verdict._shown["undo"] == "experts of 1-2 → their blocks"
    act(split, "move", devices=["t4"] * 6)
    assert [model.placement[f"{b}.experts"] for b in (1, 2, 3)] == ["cpu", "disk", "t4"]
    assert lab.trace.token_ids == ids
    assert split._sizing.plan.usage.weights["disk"] == split._shown["needs"]["experts"][3] > 0
    before, after = (row["memory"] for row in lab._verdict._shown["against"]["rows"])
    assert before != after

    act(split, "move", devices=["cpu"] * 6, experts=[None, None, "t4", None, None, None])
    assert act(split, "edit", field="@t4", text="1 KiB")["notice"].startswith("Not resized")
    assert act(split, "remove", name="t4")["notice"] == ""
    assert (model.placement["1.experts"], simulated_of(model.placement)) == ("cpu", [])


def test_experts_that_would_overflow_a_device_are_not_moved(make):
    model = tiny("granitemoe")
    split = make("DeviceSplit", model)
    act(split, "edit", field="context", text="8")
    act(split, "add", name="small", size=f"{sum(split._shown['needs']['experts']) // 2} B")
    shown = act(split, "move", devices=["cpu"] * 6, experts=[None, *["small"] * 4, None])
    assert shown["notice"].startswith("Not moved: small (simulated) would need")
    assert not model.placement.parts


def test_experts_move_between_two_tokens_and_the_text_and_the_map_mark_it(make):
    model = tiny("qwen3_5_moe", kernels="eager")
    lab = lab_of(make, model, 6)
    ids = lab.trace.token_ids
    with paused_at(model, 8) as reached:  # the hook starts a run, and then Run another
        settle(lab)
        send(lab._run, "ask", typed={}, now=True)
        assert reached()
        send(lab._split, "move", devices=["cpu"] * 6, experts=[None, *["disk"] * 4, None])
    assert (lab.trace.token_ids, list(lab.trace.changes)) == (ids, [3])
    assert [piece["change"] for piece in lab._run._shown["pieces"]] == ["", "all experts → disk"]
    shown = lab._map._shown["map"]
    labels = [[shown["devices"][i]["label"] for i in each[1:-1]] for each in shown["experts"]]
    assert labels == [["cpu"] * 4, ["disk"] * 4]
    exec(fetch(lab._export, "code")[1], variables := {})
    assert variables["model"].placement == model.placement


def test_a_plans_experts_are_taken_away_as_code_and_as_flags(make):
    model = tiny("granitemoe")
    memory = {"cuda:0": "1GiB", "cpu": "1GiB"}
    split = make("DeviceSplit", llmlab.plan(model.path, memory=memory, context=64))
    act(split, "move", devices=["cuda:0"] * 6, experts=[None, "cpu", "cpu", None, None, None])
    assert split.plan.placement.parts == {"0.experts": "cpu", "1.experts": "cpu"}
    assert b'"0-1.experts": "cpu"' in fetch(split, "copy", kind="code")[1]
    assert b"--n-cpu-moe 2" in fetch(split, "copy", kind="llama.cpp")[1]
    act(split, "auto")
    assert not split.plan.placement.parts


@pytest.mark.slow
@pytest.mark.full
def test_61_blocks_of_384_experts_stay_far_under_1_mb(make, tmp_path):
    lab = lab_of(make, wide_mixture(tmp_path), 0)
    act(lab._run, "ask", typed={"prompt": "word " * 80}, now=True)
    act(lab._map, "metric", metric="experts")
    assert load_of(act(lab._map, "token", token=399)["routing"]).shape == (61, 384)
    for site in ("moe.chosen", "moe.logits", "moe.out"):
        act(lab._map, "open", depth=2, site=site)
        assert lab._map._block["site"] == site
        sizes = [*(wire_size(view._shown) for view in lab._views), wire_size(lab._map._block)]
        assert max(sizes) < 4e5
        assert sum(sizes) < 7e5
