"""Nodes that die, hang, run out of memory or differ. Each is named, and the user goes on."""

import gc
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import llmlab
from llmlab.nodes import here, parcels, travel
from llmlab.nodes.cluster import link_to, live_link
from llmlab.placement.memory import host_available
from tests.remote.cluster import python_path
from tests.remote.splits import SPLIT, A, B
from tests.support import UP, edit_weight, editing_config, editing_tensors, overflow_qk, tiny

pytestmark = pytest.mark.usefixtures("nodes")


def actor_of(node):
    return psutil.Process(link_to(node).call(os.getpid))


def eventually(holds):
    """The limit only keeps a failing test from waiting for ever."""
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return True


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def ids(tokens):
    return [token.token_id for token in tokens]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_a_stream_goes_on_after_its_node_has_died(cluster, add_node, family):
    node, device = add_node()
    model = tiny(family, placement={"0": A, "1-2": device, "3": B})
    options = {"max_new_tokens": 10, "temperature": 1.0, "seed": 3, "stop_at_eos": False}
    stream = model.stream(["Hello there", "Hi"], **options)
    tokens = list(itertools.islice(stream, 8))
    cluster.crash(node)
    for _ in range(2):  # until the blocks are moved
        with pytest.raises(llmlab.NodeError, match=f"'{node}'") as caught:
            next(stream)
        assert caught.value.node == node
    model.place({"1-2": A})
    assert [*tokens, *stream] == list(tiny(family).stream(["Hello there", "Hi"], **options))


def test_a_stream_is_rebuilt_under_the_hooks_edits_and_settings_that_each_pass_had(add_node):
    node, device = add_node()

    def run(model, fail):
        stream = model.stream("Hello", max_new_tokens=12, temperature=1.0, seed=1)
        with model.hook("blocks.0.resid_post", lambda x, site: x.flip(-1)):
            tokens = [next(stream), next(stream)]
        edit_weight(model, UP, 0, 3.0)
        model.cast("bfloat16", "1")
        tokens += [next(stream), next(stream)]
        del model.weights[UP]
        model.cast("float32")
        fail(model)
        return [*tokens, *stream]

    def fail(model):
        actor_of(node).kill()
        model.place("cpu")

    assert run(tiny(placement={"1-2": device}), fail) == run(tiny(), lambda model: None)


def test_blocks_are_moved_off_a_node_that_died_unnoticed(cluster, add_node):
    node, device = add_node()
    model = tiny(placement={"1-": device})
    stream = model.stream("Hello", max_new_tokens=8)
    tokens = ids(itertools.islice(stream, 4))
    cluster.crash(node)
    model.place("cpu")
    assert tokens + ids(stream) == tiny().generate("Hello", max_new_tokens=8).token_ids


def test_a_trace_keeps_what_came_before_the_death_and_is_no_all_clear(add_node):
    node, device = add_node()
    model, calls = tiny(placement={"0-1": A, "2-": device}), []

    def dying(x, site):
        calls.append(site)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    with (
        model.hook("blocks.3.ln1", dying),
        pytest.warns(UserWarning, match="runs on a copy"),
        pytest.raises(llmlab.NodeError, match=f"'{node}' has died") as caught,
    ):
        llmlab.trace(model, "Hello", max_new_tokens=8, keep="*.resid_post")
    run = caught.value.trace
    last = run.stats[run.stats.step == 2]
    assert list(last.site)[-1] == "blocks.1.resid_post"
    assert run["blocks.1.resid_post"].shape[1] == 7
    assert "Cut short" in str(run)
    assert run.plot().axes
    assert torch.equal(model("Hello"), tiny()("Hello"))  # the node is up, so a new actor loads


@pytest.mark.parametrize("place", ["first", "last"])
def test_a_frozen_node_is_named(add_node, monkeypatch, place):
    node, device = add_node()
    ends = (device, A) if place == "first" else (A, device)
    model = tiny(placement=dict(zip(("0-1", "2-"), ends, strict=True)), kernels="eager")
    stream = model.stream("Hello", max_new_tokens=4)
    tokens, actor = [next(stream)], actor_of(node)
    monkeypatch.setenv("LLMLAB_RAY_TIMEOUT", "5")
    actor.suspend()
    with pytest.raises(llmlab.NodeError, match=f"'{node}' hangs: it has not answered for 5 s"):
        next(stream)
    monkeypatch.delenv("LLMLAB_RAY_TIMEOUT")
    model.place({"0-": B})
    wanted = tiny(kernels="eager").generate("Hello", max_new_tokens=4)
    assert ids([*tokens, *stream]) == wanted.token_ids
    assert eventually(lambda: is_gone(actor))


def test_a_hook_that_never_returns_is_a_hang_and_many_slow_ones_are_not(add_node, monkeypatch):
    node, device = add_node()
    model = tiny(placement={"0-": device}, kernels="eager")
    monkeypatch.setenv("LLMLAB_RAY_TIMEOUT", "4")
    with model.hook(["*.ln1", "*.ln2"], lambda x, site: time.sleep(0.8)):
        assert model("Hello").isfinite().all()
    hanging = model.hook("blocks.1.ln1", lambda x, site: time.sleep(1000))
    with hanging, pytest.raises(llmlab.NodeError, match=f"'{node}' hangs: one op, hook or read"):
        model("Hello")


def test_a_node_that_runs_out_of_memory_in_a_pass_is_named_and_the_trace_is_kept():
    model = tiny(placement=SPLIT)
    greedy = model.hook("blocks.2.ln1", lambda x, site: torch.empty(2**58))
    with greedy, pytest.raises(llmlab.OutOfMemoryError, match=r"node 'b'.*ran out of") as caught:
        llmlab.trace(model, "Hello")
    assert caught.value.node == "b"
    assert "blocks.1.resid_post" in list(caught.value.trace.stats.site)
    assert torch.equal(model("Hello"), tiny()("Hello"))


def test_a_failed_move_leaves_the_old_placement_and_the_stream_working(add_node):
    node, device = add_node(memory=100_000)
    model = tiny(placement=SPLIT)
    before, stream = model.placement, model.stream("Hello", max_new_tokens=6)
    tokens = [next(stream), next(stream)]
    with pytest.raises(llmlab.OutOfMemoryError, match=f"node '{node}'.*more on {device}"):
        model.place({"0": B, "1-": device, "head": A})
    assert model.placement == before
    assert ids([*tokens, *stream]) == tiny().generate("Hello", max_new_tokens=6).token_ids


def test_a_model_larger_than_any_node_is_planned_over_them(add_node):
    home = tiny()
    budget = sum(home._engine.held().values()) * 3 // 4
    devices = [add_node(memory=budget)[1] for _ in range(2)]
    free = llmlab.ray_devices()
    assert {"ray:head/cpu", A, B, *devices} <= free.keys()
    memory = {device: free[device] for device in devices}
    assert list(memory.values()) == [budget, budget]
    plan = llmlab.plan(home.path, memory=memory, context=16)
    assert set(plan.placement.values()) == set(devices)
    assert "ray.init" in plan.to_code()
    model = llmlab.load(home.path, placement=plan)
    assert model.generate("Hi", max_new_tokens=4) == home.generate("Hi", max_new_tokens=4)
    with pytest.raises(llmlab.OutOfMemoryError, match=devices[0]):
        model.place(devices[0])


@pytest.fixture
def two_copies(tmp_path, monkeypatch, add_node):
    """One path that leads to one folder here, and to another on a node: its working directory's."""
    node, device = add_node()
    for side in ("here", "there"):
        shutil.copytree(tiny().path, tmp_path / side / "model")
    monkeypatch.chdir(tmp_path / "here")
    model = llmlab.load("/proc/self/cwd/model", placement="cpu")
    model._engine.remote.tenancy.link(node).call(os.chdir, tmp_path / "there")
    return model, tmp_path / "there" / "model", node, device


@pytest.mark.parametrize("fault", ["missing", "config", "one value"])
def test_a_checkpoint_that_differs_on_a_node_is_refused_until_it_is_mended(two_copies, fault):
    model, theirs, node, device = two_copies
    if fault == "missing":
        shutil.rmtree(theirs)
    elif fault == "config":
        with editing_config(theirs) as config:
            config["rms_norm_eps"] = 0.5
    else:
        with editing_tensors(theirs) as tensors:
            tensors[UP][0, 0] += 1e-3
    words = {"missing": "does not exist", "config": "rms_norm_eps is 0.5", "one value": "SHA-256"}
    with pytest.raises(llmlab.CheckpointError, match=f"node '{node}'.*{words[fault]}"):
        model.place({"1": device})
    logits = model("Hello")
    shutil.copytree("model", theirs, dirs_exist_ok=True)
    model.place({"1": device})
    assert torch.equal(model("Hello"), logits)


def test_versions_that_differ_are_reported(add_node, tmp_path):
    (info := tmp_path / "numba-0.1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: numba\nVersion: 0.1\n")
    node, device = add_node(env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{python_path()}"})
    words = f"node '{node}' has other versions than the notebook: numba 0.1, not "
    with pytest.warns(UserWarning, match=words):
        model = tiny(placement={"1": device, "2": A})
    assert words in repr(model)
    assert words in str(llmlab.compare(model, "Hello"))
    assert "'a'" not in repr(model)
    llmlab.trace(model, "Hello").report(tmp_path / "report.html")
    assert f"numba on node {node}" in (tmp_path / "report.html").read_text()


def test_data_that_changes_on_its_way_is_an_error(add_node, monkeypatch):
    node, device = add_node()
    model, pack = tiny(placement={"1": device}), parcels.NotebookPacker.pack

    def flipping(self, value):
        parcel = pack(self, value)
        if isinstance(value[0], torch.Tensor):
            data = bytearray(parcel)
            data[len(data) // 2] ^= 1
            return bytes(data)
        return parcel

    monkeypatch.setattr(parcels.NotebookPacker, "pack", flipping)
    with pytest.raises(llmlab.NodeError, match=f"'{node}' exchanged data that changed"):
        model("Hello")


def test_closing_or_dropping_the_last_model_on_a_node_ends_its_actor(add_node):
    node, device = add_node()
    first, second = tiny(placement=device), tiny(placement=device)
    actor = actor_of(node)
    first.close()
    with pytest.raises(llmlab.LlmlabError, match="closed"):
        first("Hello")
    assert second("Hello").isfinite().all()
    second.close()
    assert eventually(lambda: is_gone(actor))
    third = tiny(placement=device)
    actor = actor_of(node)
    del third
    gc.collect()
    assert eventually(lambda: is_gone(actor))
    assert live_link(node) is None


def test_an_onsets_call_outlives_a_dropped_model_and_goes_into_a_pickle(add_node, tmp_path):
    node, device = add_node()
    model = tiny(placement=device, dtype="float16", kernels="eager")
    overflow_qk(model.weights)
    onset, actor = llmlab.trace(model, "Hello there").onset, actor_of(node)
    del model
    gc.collect()
    llmlab.ray_devices()  # it ends the actors that nothing needs
    pickled = pickle.dumps(onset)
    del onset
    assert eventually(lambda: is_gone(actor))
    pickle.loads(pickled).save(tmp_path / "call.safetensors")
    assert not llmlab.replay(tmp_path / "call.safetensors", "eager").passed


def test_long_work_that_never_ends_is_a_hang_too(add_node, monkeypatch):
    node, _ = add_node()
    link = link_to(node)
    link.call(setattr, here, "patiently", lambda: here.clock(1 / 2))
    monkeypatch.setenv("LLMLAB_RAY_TIMEOUT", "2")

    def download():
        with here.patiently():
            time.sleep(1000)

    with pytest.raises(llmlab.NodeError, match="or a download or compilation"):
        link.call(download)


def test_a_node_lets_go_of_all_that_the_notebook_has_let_go_of(add_node):
    node, device = add_node(memory=2**30)
    keeper = tiny(placement={"0": device})
    link = link_to(node)

    def kept():
        gc.collect()
        return link.call(lambda: len(travel.guests)), link.call(host_available)

    before = kept()
    model = tiny("granitemoe", placement=device)
    with model.hook("blocks.1.mlp_out", lambda x, site: x * torch.inf):
        llmlab.trace(model, "Hello", max_new_tokens=2)
    assert len(llmlab.compare(model, "Hello", max_new_tokens=2).blame)
    assert kept()[1] < before[1]
    model.close()
    assert kept()[1] == before[1]
    del model
    assert kept() == before
    keeper.close()


_RECONNECTING = """
import sys, ray, llmlab
ray.init(address=sys.argv[1])
model = llmlab.load(sys.argv[2], placement={"1": "ray:a/cpu"})
stream = model.stream("Hello", max_new_tokens=4)
tokens = [next(stream)]
ray.shutdown()
try:
    next(stream)
except llmlab.NodeError as error:
    print("never starts one" in str(error), ray.is_initialized())
ray.init(address=sys.argv[1])
print([token.token_id for token in (*tokens, *stream)])
"""


def test_a_stream_goes_on_once_the_notebook_has_connected_again(cluster):
    home = tiny()
    command = [sys.executable, "-c", _RECONNECTING, cluster.address, str(home.path)]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines == ["True False", str(home.generate("Hello", max_new_tokens=4).token_ids)]


_NOTEBOOK = """
import os, signal, sys, ray, llmlab
from llmlab.nodes.cluster import link_to
ray.init(address=sys.argv[1])
model = llmlab.load(sys.argv[2], placement="ray:a/cpu")
print(link_to("a").call(os.getpid), flush=True)
sys.stdin.read()
"""


def test_the_notebooks_death_ends_its_actors(cluster):
    command = [sys.executable, "-c", _NOTEBOOK, cluster.address, str(tiny().path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as notebook:
        actor = psutil.Process(int(notebook.stdout.readline()))
        notebook.kill()
    assert eventually(lambda: is_gone(actor))
