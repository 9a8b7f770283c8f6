"""A block replayed as a CUDA graph must be indistinguishable from one that runs op by op."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import llmlab
from llmlab.models import cache, graph
from llmlab.models.tiny import CONFIGS
from tests.models.replays import assert_same, op_by_op
from tests.support import DOWN, DTYPES, LAYOUTS, LONGROPE, edit_weight, load_config, tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning:llmlab")
CLIPPED = {**CONFIGS["mpt"], "attn_config": {"alibi": True, "clip_qkv": 0.7}}
real = pytest.mark.gpu(), pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def on_a_real_card(test):
    for mark in real:
        test = mark(test)
    return test


@pytest.fixture
def replayed(monkeypatch):
    """The blocks that have been replayed."""
    blocks, run = [], graph.Graph.run
    monkeypatch.setattr(
        graph.Graph, "run", lambda g, *a: blocks.extend(b.unit for b in g.blocks) or run(g, *a)
    )
    return blocks


def assert_replays_alike(model, prompt, new, replayed, steps=None):
    options = {"max_new_tokens": new, "keep": "*", "stop_at_eos": False}
    expected = op_by_op(model, prompt, **options)
    replayed.clear()
    run = llmlab.trace(model, prompt, **options)
    assert replayed == list(range(len(model.placement) - 2)) * (steps or new - 1)
    assert_same(run, expected, model.sites)
    assert (run.stats[run.stats.op == "linear"].seconds > 0).all()
    return run


def short(folder, config, n_blocks=1, **options):
    """Few blocks, since the stand-ins run Triton in its interpreter."""
    depth = {key: n_blocks for key in ("num_hidden_layers", "n_layers") if key in config}
    return load_config(folder, config | depth, **options)


@pytest.mark.parametrize(
    "config", [CONFIGS["gemma2"] | {"sliding_window": 2}, CLIPPED], ids=["window-cap", "alibi-clip"]
)
def test_padded_rows_and_a_growing_cache(
    gpu_pair_with_kernels, config, replayed, tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "_FIRST_CAPACITY", 1)
    model = short(tmp_path, config, placement=gpu_pair_with_kernels[1], dtype="float16")
    assert_replays_alike(model, ["a", "bc"], 4, replayed)


@on_a_real_card
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(layout, dtype, replayed):
    model = tiny(layout, dtype=dtype, placement="cuda:0")
    run = assert_replays_alike(model, ["hi", "hello"], 5, replayed)
    untraced = model.generate(["hi", "hello"], max_new_tokens=5, stop_at_eos=False)
    assert [each.token_ids for each in untraced] == run.token_ids


@on_a_real_card
def test_one_graph_serves_other_prompts_and_long_runs(replayed, tmp_path):
    model = tiny(placement="cuda:0", dtype="bfloat16")
    for prompt, new in (("abc", 270), ("x" * 1500, 3), (["ab", "cd"], 3), ("x", 3)):
        assert_replays_alike(model, prompt, new, replayed)
    model.use_kernels("eager")
    model.use_kernels("triton", op="attention")  # as on a machine without CuPy
    assert_replays_alike(model, "abc", 4, replayed)
    model = load_config(tmp_path, LONGROPE, placement="cuda:0")
    assert_replays_alike(model, "ten tokens", 6, replayed, steps=4)  # one step repeats the prompt


@on_a_real_card
def test_graphs_outlive_each_other(tmp_path):
    """Wide enough for cuBLAS to use its workspace."""
    config = CONFIGS["llama"] | {"hidden_size": 384, "intermediate_size": 16384}
    models = [short(tmp_path, config, placement="cuda:0", dtype="float16")]
    models.append(llmlab.load(tmp_path, placement="cuda:0", dtype="float16"))
    expected = [model.generate(["ab"] * 8, max_new_tokens=8) for model in models]
    del models[0]
    gc.collect()
    torch.cuda.empty_cache()
    others = [torch.ones(2**23, device="cuda") for _ in range(4)]
    assert models[0].generate(["ab"] * 8, max_new_tokens=8) == expected[1]
    assert all(bool((other == 1).all()) for other in others)


@on_a_real_card
def test_threads_and_streams_share_and_capture_graphs():
    models = [tiny(placement="cuda:0", seed=seed) for seed in range(2)]
    jobs = [(model, prompt) for model in models for prompt in ("ab", "other")]

    def run(job):
        with torch.cuda.stream(torch.cuda.Stream()):
            return llmlab.trace(job[0], job[1], max_new_tokens=20, stop_at_eos=False).token_ids

    expected = [op_by_op(*job, max_new_tokens=20, stop_at_eos=False).token_ids for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, jobs)) == expected


@on_a_real_card
def test_graphs_give_their_memory_back():
    def reserved_after_a_round():
        model.use_kernels("auto")  # any change drops the graphs
        llmlab.trace(model, "hi", max_new_tokens=3)
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    model = tiny(placement="cuda:0")
    assert reserved_after_a_round() >= max(reserved_after_a_round() for _ in range(5))


def test_graphs_after_transfers(gpu_pair_with_kernels, replayed, tmp_path):
    first, second = gpu_pair_with_kernels
    where = {"embed": "cpu", "0,head": first, "1": second}
    model = short(tmp_path, CONFIGS["llama"], 2, placement=where, dtype="float16")
    assert_replays_alike(model, "a", 2, replayed)


def test_only_the_blocks_that_need_python_go_op_by_op(gpu_pair_with_kernels, replayed):
    model = tiny(placement=gpu_pair_with_kernels[0], dtype="float16")
    model.use_kernels("sdpa", blocks=0)
    with model.hook("blocks.2.mlp.post", lambda x, site: None):
        model.generate("a", max_new_tokens=2)
    assert replayed == [1, 3]


def test_a_nan_in_a_replay_gets_the_same_verdict(gpu_pair_with_kernels, replayed, tmp_path):
    model = short(tmp_path, CONFIGS["llama"], placement=gpu_pair_with_kernels[0], dtype="float16")
    edit_weight(model, "model.layers.0.input_layernorm.weight", 3, 9_000.0)
    token = model.generate("a", max_new_tokens=1).token_ids[0]
    edit_weight(model, "model.embed_tokens.weight", (token, 3), 65_000.0)
    options = {"max_new_tokens": 3, "keep": "*"}
    run = llmlab.trace(model, "a", **options)
    assert (run.onset.step, run.onset.site, run.onset.cause) == (1, "blocks.0.ln1", "overflow")
    assert replayed == [0, 0]  # once in hope, and once to find that its ops must be looked at
    assert_same(run, op_by_op(model, "a", **options), model.sites)


def test_changes_between_two_tokens_take_effect(gpu_pair_with_kernels, tmp_path):
    first, second = gpu_pair_with_kernels
    model = short(tmp_path, CONFIGS["llama"], 2, placement=first, dtype="float16")
    expected = model.generate("a", max_new_tokens=4, stop_at_eos=False).token_ids
    stream = model.stream("a", stop_at_eos=False)
    ids = [next(stream).token_id for _ in range(2)]
    for where in ({"1": f"cpu->{second}"}, {"1": second}):
        model.place(where)
        ids.append(next(stream).token_id)
    assert ids == expected
    edit_weight(model, DOWN, (0, 0), torch.nan)
    with pytest.raises(llmlab.NonFiniteError):
        next(stream)


def no_room(*_):
    raise torch.OutOfMemoryError


def refused(*_):
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def stale_keys(address, capacity, n_keys, padding):
    return address, capacity, n_keys - 1, padding


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("capture", no_room, "no room"),
        ("capture", refused, "not permitted"),
        ("CacheSlot", stale_keys, "other values"),
    ],
    ids=["no-room", "refused", "wrong"],
)
def test_a_graph_that_cannot_be_used_is_a_warning(
    gpu_pair_with_kernels, tmp_path, monkeypatch, name, fault, words
):
    model = short(tmp_path, CONFIGS["llama"], placement=gpu_pair_with_kernels[0], dtype="float16")
    expected = model.generate("ab", max_new_tokens=3)
    model.use_kernels("auto")
    monkeypatch.setattr(fault, "_fields", graph.CacheSlot._fields, raising=False)
    monkeypatch.setattr(graph, name, fault)
    with pytest.warns(UserWarning, match=f"without a CUDA graph: .*{words}") as caught:
        model.generate("ab", max_new_tokens=3)
    assert len(caught) == 1
    assert model.generate("ab", max_new_tokens=3) == expected
