"""A node with two stand-in CUDA cards, which refuse mixed devices as real ones do."""

from contextlib import ExitStack

import pytest
import torch

import llmlab
from llmlab.inspect.comparing.checking import Checking
from llmlab.inspect.comparing.comparison import comparison_record
from llmlab.inspect.tracing.trace import trace_record
from llmlab.nodes import travel
from llmlab.nodes.cluster import Tenancy
from tests.remote.splits import A
from tests.support import overflow_qk, plant, tiny, use

FIRST, SECOND, RAM = "ray:gpu/cuda:0", "ray:gpu/cuda:1", "ray:gpu/cpu"
SPREAD = {"embed,0": A, "1": FIRST, "2-,head": SECOND}
PROMPT = ["hi", "hello"]


@pytest.fixture(scope="module", autouse=True)
def _node_with_cards(nodes):
    def install():
        from tests.gpu.cards import two_cards

        travel.guests["cards"] = stack = ExitStack()
        stack.enter_context(two_cards(pytest.MonkeyPatch(), kernels=False))

    nodes.add("gpu", num_gpus=2)
    tenancy = Tenancy()
    tenancy.link("gpu").call(install)
    yield
    tenancy.end()
    nodes.remove("gpu")


def test_the_cards_are_listed_first():
    free = llmlab.ray_devices()
    assert list(free.items())[:2] == [(FIRST, 2**32), (SECOND, 2**32)]
    assert RAM in free


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_caches_follow_their_blocks_between_cards_and_machines(family):
    model, tokens = tiny(family, placement=SPREAD), []
    moves = [{"2": FIRST}, {"1": "cpu"}, {"0-1": SECOND}, {"*": A}, {"*": FIRST}, {}]
    for token, move in zip(model.stream("hi", max_new_tokens=6), moves, strict=True):
        tokens.append(token.token_id)
        model.place(move)
    assert tokens == tiny(family).generate("hi", max_new_tokens=6).token_ids


def test_an_overflow_on_a_card_is_found_zoomed_into_and_repaired(tmp_path):
    model = tiny(placement=SPREAD, dtype="float16", kernels="eager")
    overflow_qk(model.weights)
    run = llmlab.trace(model, PROMPT, max_new_tokens=2, keep="*")
    assert (run.onset.site, run.onset.device) == ("blocks.2.attn.qk", SECOND)
    assert run["blocks.2.attn.qk"].isinf().any()
    run.onset.save(tmp_path / "call.safetensors")
    assert llmlab.zoom(model, run, 2).table.posinf.any()
    assert llmlab.headroom(model, PROMPT).used.max() > 1
    assert llmlab.repair(model, PROMPT, max_kl=1.0).changes


def test_a_nan_from_another_machine_is_not_a_new_onset_on_a_card():
    model = tiny(placement=SPREAD)
    with model.hook("blocks.0.mlp_out", plant((0, 1, 3), torch.nan)):
        assert [onset.device for onset in llmlab.trace(model, "hi").onsets] == [A]


def test_compare_scan_and_the_labs_check_with_experts_in_the_nodes_ram():
    model = tiny("granitemoe", placement=SPREAD | {"2.experts": RAM})
    assert llmlab.compare(model, PROMPT, max_new_tokens=2).passed
    assert llmlab.scan(model, PROMPT, max_kl=1e-6).passed
    run = llmlab.trace(model, PROMPT, max_new_tokens=3)
    assert set(run.routing.block) == {0, 1, 2, 3}
    checking = Checking.of(model, trace_record(run), lambda: None)
    while not checking.check.done:
        checking.advance()
    assert (checking.check.faults, checking.check.differs) == ([], None)

    use(model, "add", lambda a, b: a + b * 1.1, "3")
    result = llmlab.compare(model, PROMPT, max_new_tokens=2)
    assert (result.first.site, result.first.device) == ("blocks.3.resid_mid", SECOND)
    assert result.blame.index[0] == 3
    assert not torch.allclose(*comparison_record(result).values("blocks.3.resid_mid", 1, 2))
