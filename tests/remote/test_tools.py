"""The tools give, over several nodes, the verdicts and figures that they give in one process."""

import math

import pandas as pd
import pytest
import torch

import llmlab
from llmlab.inspect.comparing import live
from llmlab.inspect.comparing.checking import Checking
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.inspect.tracing.recorder import Recorder
from llmlab.inspect.tracing.trace import trace_record
from llmlab.inspect.tracing.tracing import Tracing
from llmlab.models.engine import chunking
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import start_run
from llmlab.nodes.cluster import link_to
from llmlab.nodes.travel import Left
from llmlab.widgets import DeviceSplit
from tests.remote.splits import ALL_AWAY, KINDS, SPLIT, A, B, as_at_home, both
from tests.support import UP, edit_weight, editing_tensors, overflow_qk, plant, tiny, use

pytestmark = pytest.mark.usefixtures("nodes")
PROMPTS = ["Hello there", "Hi"]


def assert_same_table(away, home, exact=True):
    varying = ["device", "simulated", "seconds", "ms"]
    pd.testing.assert_frame_equal(
        *(x.drop(columns=varying, errors="ignore") for x in (away, home)), check_exact=exact
    )


def slightly_wrong_norm(x, weight, eps):
    return llmlab.kernels.get("rms_norm")(x, weight, eps * 1e4)


@pytest.mark.parametrize("split", [SPLIT, ALL_AWAY])
@pytest.mark.parametrize("family", KINDS)
def test_a_trace_has_the_same_statistics_values_and_routing(family, split):
    options = {"max_new_tokens": 3, "keep": ["*.resid_post", "logits"]}
    away, home = (llmlab.trace(m, PROMPTS, **options) for m in both(family, split, kernels="eager"))
    assert away.onset is None
    assert_same_table(away.stats, home.stats, exact=False)
    assert_same_table(away.routing, home.routing)
    for site in ("blocks.1.resid_post", "blocks.3.resid_post", "logits"):
        assert torch.equal(away[site], home[site])


def test_a_trace_of_the_fused_path_is_saved_drawn_and_reported(tmp_path):
    model = tiny(placement=SPLIT)
    run = llmlab.trace(model, "Hello", max_new_tokens=4, keep="*.resid_post")
    home = llmlab.trace(tiny(), "Hello", max_new_tokens=4, keep="*.resid_post")
    assert torch.equal(run["blocks.2.resid_post"], home["blocks.2.resid_post"])
    run.save(tmp_path / "run.safetensors")
    assert_same_table(llmlab.load_trace(tmp_path / "run.safetensors").stats, run.stats)
    for kind in ("time", "memory"):
        assert run.plot(kind).axes
    run.report(tmp_path / "report.html")
    assert "ray.init" in (tmp_path / "report.html").read_text()


def test_a_boundary_is_a_checked_transfer_with_bytes_and_time(monkeypatch):
    model = tiny(placement=SPLIT)
    hops, crossed = [], Recorder.crossed
    monkeypatch.setattr(Recorder, "crossed", lambda *a: hops.append(a[1]) or crossed(*a[:2], 100.0))
    run = llmlab.trace(model, "Hello", keep="embed")
    assert hops == [1, 2, "head"]
    assert list(run.transfers.bytes) == [run["embed"].nbytes] * 3
    assert list(run.transfers.seconds // 100) == [1, 1, 1]
    assert run.costs.transfer_seconds.sum() == pytest.approx(run.transfers.seconds.sum())
    use(model, "copy", lambda source, out: out.copy_(source.flip(-1)), "2")
    onset = llmlab.trace(model, "Hello").onset
    assert (onset.site, onset.cause, onset.device) == ("blocks.2.transfer", "transfer", B)


def test_an_overflow_on_a_node_is_located_there_and_its_call_stays_until_it_is_saved(tmp_path):
    away, home = both(dtype="float16", kernels="eager")
    for model in (away, home):
        overflow_qk(model.weights)
    run, wanted = (llmlab.trace(model, "Hello there") for model in (away, home))
    assert (run.onset.site, run.onset.device, run.onset.cause) == (
        "blocks.2.attn.qk",
        B,
        "overflow",
    )
    assert list(map(as_at_home, run.onsets)) == list(map(str, wanted.onsets))
    assert isinstance(run.onset._case, Left)
    run.onset.save(tmp_path / "call.safetensors")
    assert not llmlab.replay(tmp_path / "call.safetensors", "eager").passed


@pytest.mark.parametrize("site", ["blocks.0.mlp_out", "blocks.1.attn.v", "blocks.2.resid_post"])
def test_a_nan_is_one_onset_however_many_nodes_it_crosses(site):
    found = []
    for model in both():
        with model.hook(site, plant((..., -1, 3), math.nan)):
            found.append(llmlab.trace(model, "Hello", max_new_tokens=2).onsets)
    assert [onset.site for onset in found[0]] == [site]
    assert as_at_home(found[0]) == str(found[1])


def test_a_call_that_the_notebook_holds_stays_there():
    model = tiny(placement=SPLIT, dtype="float16", kernels="eager")
    overflow_qk(model.weights, block=0)
    onset = llmlab.trace(model, "Hello there").onset
    assert (onset.device, type(onset._case).__name__) == ("cpu", "Case")


def test_a_kernel_that_raises_on_a_node_leaves_the_trace_so_far():
    model = tiny(placement=SPLIT)
    use(model, "rope", lambda *_, **__: 1 / 0, "3")
    with pytest.raises(llmlab.KernelError, match=r"node 'b': At blocks.3.attn.rot_q") as caught:
        llmlab.trace(model, "Hello")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    sites = list(caught.value.trace.stats.site)
    assert "blocks.1.resid_post" in sites
    assert sites[-1] == "blocks.3.attn.v"


@pytest.mark.parametrize("split", [SPLIT, ALL_AWAY])
@pytest.mark.parametrize("family", KINDS)
def test_compare_clears_a_sound_model_with_the_same_errors(family, split):
    models = both(family, split, dtype="bfloat16", kernels="eager")
    away, home = (llmlab.compare(model, PROMPTS, max_new_tokens=3) for model in models)
    assert away.passed
    assert (away.kl, away.flips) == (home.kl, home.flips)
    assert_same_table(away.table, home.table)
    assert "the reference ran on the CPU of the unit's own Ray node" in str(away)


@pytest.mark.parametrize("room", [None, 1])
def test_compare_locates_and_explains_a_kernel_on_a_node(room, tmp_path, monkeypatch):
    if room:  # a pass that is too large to log whole
        monkeypatch.setattr(live, "_MOST_BYTES", room)
    models = both()
    for model in models:
        use(model, "rms_norm", slightly_wrong_norm, "3")
    away, home = (llmlab.compare(model, "Hello", max_new_tokens=3) for model in models)
    assert (away.first.site, away.first.device, away.first.cause) == ("blocks.3.ln1", B, "kernel")
    assert away.first.explanation.kind == "eps"
    assert away.first.own == pytest.approx(home.first.own, rel=1e-3)
    assert away.blame.index[0] == 3
    got, right = comparison_record(away).values("blocks.3.ln1", 0, 2)
    assert not torch.allclose(got, right, rtol=1e-3)
    away.first.save(tmp_path / "call.safetensors")
    assert not llmlab.replay(tmp_path / "call.safetensors", "bad").passed
    assert llmlab.replay(tmp_path / "call.safetensors", "eager").passed


def test_compare_finds_a_kernel_that_writes_to_its_weight_on_a_node():
    def writing(x, weight, bias):
        out = torch.nn.functional.linear(x, weight, bias)
        weight.numpy()[0] += 1
        return out

    model = tiny(placement=SPLIT)
    use(model, "linear", writing, "2")
    first = llmlab.compare(model, "Hello").first
    assert first.device == B
    assert "writes to its weight" in str(first)


def test_compare_against_another_checkpoint_reads_it_on_the_node():
    model, other = tiny(placement=SPLIT), tiny()
    with editing_tensors(other.path) as tensors:
        tensors[UP][0] += 1
    result = llmlab.compare(model, "Hello", reference=other.path)
    assert (result.first.site, result.first.cause) == ("blocks.1.mlp.pre_linear", "weights")
    assert result.blame_by("tensor").index[0] == UP


def test_compare_measures_what_formats_cost():
    models = both("granitemoe", kernels="eager")
    for model in models:
        model.quantize("fp8")
        model.cast_cache("fp8")
    away, home = (llmlab.compare(model, "Hello", max_new_tokens=2) for model in models)
    assert away.first is None
    assert len(away.costs) == 2
    assert dict(away.costs) == dict(home.costs)
    assert_same_table(away.blame, home.blame)
    assert_same_table(away.blame_by("tensor", "2"), home.blame_by("tensor", "2"))


def test_compare_against_a_trace_and_against_a_model_on_nodes():
    away, home = tiny("granitemoe", placement=SPLIT), tiny("granitemoe")
    kept = llmlab.trace(home, "Hello", max_new_tokens=3, keep=["*.moe.*", "logits"])
    result = llmlab.compare(away, "Hello", reference=kept)
    assert result.kl == 0
    assert torch.equal(*comparison_record(result).values("blocks.2.moe.out", 0, 5))
    assert llmlab.compare(home, "Hello", reference=away, max_new_tokens=2).passed
    assert llmlab.compare(away, "Hello", reference=away, max_new_tokens=2).passed
    with pytest.raises(
        llmlab.LlmlabError, match=r"block 1 on the Ray node 'a'.*reference has it on"
    ):
        llmlab.compare(away, "Hello", reference=away.settings.with_placement({"1": B}))


def moved_and_checked(model, moves):
    """The trace of a run with one move before each pass, and the Lab's check of it."""
    with start_run(model, "Hello", len(moves), Sampling()) as run:
        tracing = Tracing(model, "Hello", run, None)
        for move in moves:
            model.place(move)
            tracing.advance()
    checking = Checking.of(model, trace_record(tracing.result()), lambda: None)
    while not checking.check.done:
        checking.advance()
    return tracing.result(), checking.check


def test_a_run_that_moved_is_checked_and_zoomed_into():
    model = tiny("qwen3_5_moe", placement=SPLIT)
    run, check = moved_and_checked(model, [{}, {"*": A}, {"*": "cpu"}, ALL_AWAY])
    assert (check.faults, check.differs) == ([], None)
    assert llmlab.zoom(model, run, 3).table.absmax.notna().any()


def test_the_labs_check_names_the_shared_libraries_of_a_node_that_the_run_has_left():
    model = tiny(placement={"1": A})
    _, check = moved_and_checked(model, [{}, "cpu"])
    [note] = check.notes
    assert note.startswith("For 1, the reference ran on the CPU of the unit's own Ray node")


def test_zoom_headroom_and_scan_give_the_same_figures():
    away, home = both("granitemoe", kernels="eager")
    zooms = [llmlab.zoom(m, llmlab.trace(m, "Hello", max_new_tokens=3), 2) for m in (away, home)]
    assert_same_table(zooms[0].table, zooms[1].table, exact=False)
    assert zooms[0].plot("attention").axes
    assert_same_table(*(llmlab.headroom(m, PROMPTS, max_new_tokens=2) for m in (away, home)))
    for model in (away, home):
        model.quantize("fp8")
    scans = [llmlab.scan(model, PROMPTS, max_new_tokens=2) for model in (away, home)]
    assert scans[0].kl == scans[1].kl > 0


def test_repair_mends_an_overflow_on_a_node():
    away, home = both(dtype="float16", kernels="eager")
    for model in (away, home):
        overflow_qk(model.weights)
    fix, wanted = (llmlab.repair(model, "Hello there", max_kl=1.0) for model in (away, home))
    assert fix.changes == wanted.changes != []
    assert fix.extra_bytes == wanted.extra_bytes
    away.apply(fix.settings)
    assert llmlab.trace(away, "Hello there").onset is None


def dump_of(model):
    run = llmlab.trace(model, "Hello", keep=["*.resid_post", "logits"])
    dump = {f"blocks.{b}.resid_post": run[f"blocks.{b}.resid_post"] for b in range(4)}
    return dump | {"token_ids": torch.tensor([list(b"Hello")]), "logits": run["logits"]}


def test_a_fault_in_a_nodes_library_shows_against_a_reference_from_elsewhere(add_node):
    def spoil():
        for owner in (torch, torch.Tensor):
            owner.rsqrt = lambda x, right=owner.rsqrt: right(x) * 1.05

    name, device = add_node()
    model = tiny(placement={"2": device}, kernels="eager")
    link_to(name).call(spoil)
    assert "with that node's libraries" in str(llmlab.compare(model, "Hello"))
    assert llmlab.verify(dump_of(model), model).first.site == "blocks.2.resid_post"
    sound = llmlab.trace(tiny(kernels="eager"), "Hello", keep="*")
    assert not llmlab.compare(model, "Hello", reference=sound).passed


def test_verify_audit_shrink_and_survey_take_a_model_on_nodes():
    model = tiny(placement=SPLIT)
    dump = dump_of(model)
    assert llmlab.verify(dump, model).passed
    dump["blocks.2.resid_post"] = dump["blocks.2.resid_post"] * 1.1
    assert llmlab.verify(dump, model).first.site == "blocks.2.resid_post"
    size = sum(model._engine.held().values()) // 2
    assert llmlab.shrink(model, PROMPTS, size=size).bytes <= size
    table = llmlab.survey(model, dtypes="float32", kernels="eager", placements=[SPLIT]).table
    assert list(table.status) == ["ok"]
    edit_weight(model, UP, (0, 0), math.inf)
    assert llmlab.audit(model).problems


def test_a_long_prompts_scores_are_chunked_on_the_node(monkeypatch):
    monkeypatch.setattr(chunking, "MANY_SCORES", 8)  # in the notebook, which builds the program
    away, home = tiny(placement=SPLIT), tiny()
    assert llmlab.scan(away, PROMPTS).kl == llmlab.scan(home, PROMPTS).kl


def test_a_traced_token_sends_only_small_records():
    model, links = tiny(placement=ALL_AWAY, kernels="eager"), [link_to(node) for node in "ab"]

    def sent(length):
        before = sum(link.n_bytes for link in links)
        llmlab.trace(model, "Hello", max_new_tokens=length, stop_at_eos=False)
        return sum(link.n_bytes for link in links) - before

    sent(2)
    assert (sent(12) - sent(2)) / 10 < 200 * len(model.sites)


def test_the_device_split_moves_blocks_onto_listed_nodes():
    model = tiny()
    llmlab.ray_devices()
    sizing = DeviceSplit(model)._sizing
    assert {A, B} <= {device.name for device in sizing.devices()}
    assert sizing.move(["cpu", "cpu", A, B, B, "cpu"]).startswith("Moved 1-3")
    assert sizing.plan.usage.loc[B, "weights"] > 0
    assert sizing.plan.usage.loc[B, "budget"] > 2**20
    assert torch.equal(model("Hello"), tiny()("Hello"))
