"""What each view shows and does, with no browser."""

import csv
import io

import numpy as np
import pytest
import torch

import llmlab
from llmlab import LlmlabError, SimulatedDevice
from llmlab.sizes import format_size
from tests.support import LAYOUTS, editing_config, plant, tiny
from tests.widgets.deep import deep_model
from tests.widgets.page import act, fetch, paused_at, send, verdict_of, wire_size

LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def row_of(grid, name):
    (row,) = (row for row in grid._shown["rows"] if row["name"] == name)
    return [grid._shown["kinds"][index]["text"] for index in row["cells"]]


def cells_of(view, name, dtype):
    shown = view._shown["map"]
    return np.frombuffer(shown[name], dtype).reshape(-1, shown["columns"])


def test_a_move_onto_an_added_device_and_an_overflow_that_is_refused(model, make):
    split = make("DeviceSplit", model)
    act(split, "edit", field="context", text="8")
    act(split, "add", name="small", size=str(sum(split._shown["needs"]["weights"]) * 3 // 4) + " B")
    shown = act(split, "move", devices=["small"] * 6)
    assert shown["notice"].startswith("Not moved: small (simulated) would need")
    assert set(model.placement.values()) == {"cpu"}
    shown = act(split, "move", devices=["small"] * 2 + ["cpu"] * 3 + ["disk->small"])
    assert (shown["notice"], model.placement[0], model.placement["head"]) == (
        "",
        "small",
        "disk->small",
    )
    assert shown["outcome"].startswith("Moved embed,0,head")
    assert "already" in act(split, "add", name="small", size="1GiB")["notice"]
    assert "not a size" in act(split, "add", name="other", size="lots")["notice"]


def test_auto_is_the_planner_and_an_emptied_device_stays_on_offer(model, make):
    device = SimulatedDevice("t4", sum(t.nbytes for t in model.weights.values()) * 3 // 4)
    model.place({0: device})
    split = make("DeviceSplit", model)
    model.place("cpu")
    act(split, "edit", field="context", text="8")
    act(split, "auto")
    plan = llmlab.plan(model.path, memory={device: device.memory, "cpu": "1GiB"}, context=8)
    assert model.placement == plan.placement
    assert set(model.placement.values()) == {"t4", "cpu"}
    assert device.used > 0


def test_a_70b_model_is_sized_from_its_config_alone(model, make, tmp_path):
    (tmp_path / "config.json").write_bytes((model.path / "config.json").read_bytes())
    with editing_config(tmp_path) as config:
        config.update(LLAMA_70B)
    memory = {"cuda:0": "80GiB", "cpu": "64GiB"}
    split = make("DeviceSplit", llmlab.plan(tmp_path, memory=memory, dtype="bfloat16"))
    assert "cuda:0 would need" in act(split, "move", devices=["cuda:0"] * 82)["notice"]
    act(split, "add", name="cuda:1", size="80 GiB")
    act(split, "edit", field="attention", text="fused")
    act(split, "edit", field="context", text="8,192")
    act(split, "edit", field="@cuda:0", text="40GiB")
    act(split, "auto")
    memory = {"cuda:0": "40GiB", "cuda:1": "80GiB", "cpu": "64GiB"}
    expected = llmlab.plan(
        tmp_path, memory=memory, dtype="bfloat16", context=8192, attention="sdpa"
    )
    assert split.plan == expected
    assert split.plan.usage.equals(expected.usage)
    assert "does not fit" in act(split, "edit", field="batch", text="4000")["notice"]
    assert split.plan == expected
    assert fetch(split, "save", file_type="pdf")[1].startswith(b"%PDF")
    with pytest.raises(LlmlabError, match=r"model\.placement"):
        _ = make("DeviceSplit", model).plan


def test_the_grid_shows_what_runs_and_changes_a_range(model, make):
    grid = make("KernelGrid", model)
    act(grid, "choose", row="attention", first=0, last=2, name="sdpa")
    act(grid, "choose", row="dtype", first=4, last=5, name="bfloat16")
    assert row_of(grid, "attention") == list(model.kernels.attention)
    assert row_of(grid, "attention") == ["", "sdpa", "sdpa", "eager", "eager", ""]
    assert row_of(grid, "softmax")[1:4] == ["fused into attention"] * 2 + ["eager"]
    assert row_of(grid, "dtype") == ["float32"] * 4 + ["bfloat16"] * 2
    assert row_of(grid, "copy")[3:5] == ["no transfer", "eager"]


def test_a_choice_that_cannot_run_comes_with_its_reason_and_is_refused(half, make):
    half.place({"3": SimulatedDevice("old", "1GiB", lacks=["bfloat16"])})
    grid, before = make("KernelGrid", half), half.settings
    llmlab.kernels.register("add", "mine", dtypes="float32")(lambda a, b: a + b)

    def refusals(row, first, last):
        offer = act(grid, "select", row=row, first=first, last=last)["offer"]
        return {choice["name"]: choice["refusal"] for choice in offer["choices"]}

    assert refusals("add", 0, 5)["mine"] == "runs only in float32"
    assert refusals("dtype", 3, 4)["bfloat16"] == "old (simulated) lacks bfloat16"
    assert not any(refusals("dtype", 0, 3).values())
    assert refusals("rope", 0, 0) == {}
    assert "float32" in act(grid, "choose", row="add", first=0, last=5, name="mine")["notice"]
    assert half.settings == before


def test_a_kernel_replaced_in_a_cell_runs_the_prompt_again(model, make):
    llmlab.kernels.register("add", "mine")(lambda a, b: a + b)
    model.use_kernels("mine")
    lab = make("Lab", model)
    llmlab.kernels.register("add", "mine")(lambda a, b: (a + b) * torch.nan)
    lab._bench._cell(False)
    assert (lab.trace.onset.cause, lab.trace.onset.backend) == ("kernel", "mine")
    llmlab.kernels.register("add", "mine", dtypes="float16")(lambda a, b: a + b)
    lab._bench._cell(False)
    assert lab.trace is None
    assert "runs only in float16" in lab._verdict._shown["sentence"]
    act(lab._kernels, "choose", row="add", first=0, last=5, name="eager")
    assert lab.trace.onset is None


def test_repair_proposes_applies_and_is_undone(overflowing, make):
    lab, before = make("Lab", overflowing, "hello"), overflowing.settings
    (call,) = act(lab._verdict, "repair")["fix"]["calls"]
    assert call == 'model.use_kernels("sdpa", op="attention", blocks="1")'
    assert overflowing.settings == before
    act(lab._verdict, "apply")
    assert verdict_of(lab)["label"] == "Checked"
    assert lab._verdict._shown["undo"] == "attention in 1 → eager"
    shown = act(lab._verdict, "undo")
    assert (overflowing.settings, shown["label"], shown["undo"]) == (before, "Overflow", None)


def test_undo_names_a_resized_device(model, make):
    model.place({0: SimulatedDevice("t4", "1GiB")})
    verdict = make("Verdict", model)
    model.place({0: SimulatedDevice("t4", "2GiB")})
    assert verdict_of(verdict)["undo"] == f"t4 → {format_size(2**30)}"


def test_a_proposal_does_not_outlive_the_settings_that_it_was_made_for(overflowing, make):
    verdict = make("Verdict", overflowing)
    assert act(verdict, "repair")["fix"]
    overflowing.place({"3": "disk"})
    assert "has changed" in act(verdict, "apply")["notice"]
    assert overflowing.placement[3] == "disk"


def test_a_block_of_the_run_before_is_not_exported(overflowing, make):
    lab = make("Lab", overflowing)
    act(lab._map, "open", depth=2)
    with paused_at(overflowing, 2) as reached:
        overflowing.use_kernels("sdpa")
        assert reached()
        send(lab._export, "picture", name="sites", file_type="png")
    assert lab.wait()
    assert "from the run before" in lab._export._shown["notice"]


def test_a_search_can_be_cancelled(overflowing, make):
    verdict = make("Verdict", overflowing)
    act(verdict, "check", on=False)
    with paused_at(overflowing, 1) as reached:
        assert verdict.wait()  # for the run that the new hook starts
        send(verdict, "repair")
        assert reached()
        assert verdict._shown["search"]
        send(verdict, "discard")
    assert verdict.wait()
    assert (verdict._shown["search"], verdict._shown["fix"]) == (None, None)


def test_a_pinned_run_is_the_baseline_for_text_kl_memory_and_the_error_map(model, make):
    lab = make("Lab", model, "hello")
    act(lab._run, "ask", typed={"max_new_tokens": "0"}, now=True)
    assert act(lab._verdict, "pin")["pinned"]
    exact = model("hello").double().log_softmax(-1)
    model.cast("bfloat16", "2-")
    assert lab.wait()
    kl = (exact.exp() * (exact - model("hello").double().log_softmax(-1))).sum(-1).mean()
    against = lab._verdict._shown["against"]
    assert against["kl"].startswith(f"KL {kl:.2g} from the baseline")
    assert against["changes"] == "2-3 → bfloat16"
    assert against["rows"][0]["memory"] != against["rows"][1]["memory"]
    assert act(lab._map, "metric", metric="error")["metric"] == "error"
    errors = cells_of(lab._map, "values", "<f4")
    assert (errors[:3] == 0).all()
    assert (errors[3:] > 0).all()
    assert lab._map._shown["about"].startswith("against the baseline")
    act(lab._verdict, "unpin")
    assert lab._map._shown["about"].startswith("against float32 with eager")


def test_the_map_and_the_open_block_follow_a_swap(overflowing, make):
    view = make("ActivationMap", overflowing, "hello")
    onset = llmlab.trace(overflowing, "hello").onset
    assert view._shown["map"]["onset"]["site"] == onset.site
    kinds = cells_of(view, "kinds", np.int8)
    assert not kinds[:2].any()
    assert kinds[2, onset.token]
    act(view, "open", depth=2)
    assert (view._block["site"], view._block["head"]) == ("attn.qk", onset.head)
    assert view._block["attention"]["note"] == ""
    act(view, "site", site="attn.scores")
    overflowing.use_kernels("sdpa")
    assert view.wait()
    assert "recomputed" in view._block["attention"]["note"]
    assert "attn.scores" not in [row["site"] for row in view._block["sites"]]
    assert not view._shown["block_stale"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_unit_of_every_family_opens(layout, make):
    lab = make("Lab", tiny(layout, kernels="eager"), "hello")
    for depth in (0, 1, 2, len(lab._map._shown["units"]) - 1):
        act(lab._map, "open", depth=depth)
        assert lab._map._block["error"] == ""
        assert lab._map._block["sites"]
    assert [view._shown["notice"] for view in lab._views] == [""] * 6


@pytest.mark.slow
def test_126_blocks_and_2000_tokens_stay_under_1_mb_and_keep_one_nan(make, tmp_path):
    model = deep_model(tmp_path)
    with model.hook("blocks.125.mlp.post", plant((0, 1234, 7), torch.nan)):
        lab = make("Lab", model, "😀" * 500)
        act(lab._map, "open", depth=126)
    assert lab._map._block["site"] == "mlp.post"
    states = [view._shown for view in lab._views] + [lab._map._block]
    assert sum(map(wire_size, states)) < 1e6
    (column,) = np.flatnonzero(cells_of(lab._map, "kinds", np.int8)[126])
    assert cells_of(lab._map, "tokens", "<u4")[126, column] == 1234
    assert np.isnan(np.frombuffer(lab._map._block["values"]["cells"], "<f4")).sum() == 1


def test_a_huge_prompt_is_clipped_on_the_page_and_whole_in_the_code(model, make):
    lab = make("Lab", model, prompt := "\ud83d漢" * 400_000)
    assert lab._run._shown["too_long"]
    assert all(wire_size(view._shown) < 1e6 for view in lab._views)
    assert repr(prompt)[1:-1] in fetch(lab._export, "code")[1].decode()


@pytest.mark.slow
def test_every_picture_downloads(overflowing, make):
    lab = make("Lab", overflowing, "$x_$ 漢😀")
    act(lab._verdict, "pin")
    overflowing.cast("float32", "0")
    act(lab._map, "open", depth=2)
    names = [name for name, _ in lab._export._shown["pictures"]]
    assert len(names) == 12
    starts = {"png": b"\x89PNG", "svg": b"<?xml", "pdf": b"%PDF"}
    for name, file_type in zip(names, [*starts] * 4, strict=True):
        file_name, data = fetch(lab._export, "picture", name=name, file_type=file_type)
        assert file_name == f"tiny-llama-{name}.{file_type}"
        assert data.startswith(starts[file_type])


def test_the_trace_the_table_and_the_code_download(make, tmp_path):
    model = tiny(dtype="float16")
    model.use_kernels("sdpa", blocks="2-")
    model.place({"0": SimulatedDevice("t4", "1GiB")})
    lab = make("Lab", model, "=1+1")
    act(lab._run, "ask", typed={"temperature": "1", "max_new_tokens": "4"}, now=True)
    (tmp_path / "trace").write_bytes(fetch(lab._export, "file", kind="trace")[1])
    assert llmlab.load_trace(tmp_path / "trace").stats.equals(lab.trace.stats)
    table = fetch(lab._export, "file", kind="table")[1].decode("utf-8-sig")
    assert next(csv.DictReader(io.StringIO(table)))["text"] == "'=1+1"
    name, code = fetch(lab._export, "code")
    exec(code, variables := {})
    assert name is None
    assert variables["model"].kernels.equals(model.kernels)
    assert variables["model"].placement == model.placement
    assert variables["run"].token_ids == lab.trace.token_ids
    assert (
        f"llmlab.compare(model, prompt, max_new_tokens=4, temperature=1.0, seed={lab.trace.seed})"
        in code.decode()
    )
