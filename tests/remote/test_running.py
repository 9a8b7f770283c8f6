"""A model over several nodes gives the bits that it gives in one process."""

import functools
import sys
import threading

import pytest
import torch

import llmlab
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import start_run
from llmlab.nodes.cluster import link_to
from tests.remote.splits import ALL_AWAY, KINDS, SPLIT, A, B
from tests.support import BANANA, LONGROPE, SMOLLM, UP, edit_weight, load, load_config, tiny, use

pytestmark = pytest.mark.usefixtures("nodes")
PROMPTS = ["Hello there", "Hi"]
MOVES = {
    2: {"2-": A},
    4: {"*": "cpu"},
    5: {"0,2": A, "1,3": B},
    7: ALL_AWAY,
    9: {"embed": "disk", "1": "cpu"},
}


def streamed(model, changes=None, prompt=PROMPTS):
    """The last logits of every pass. Each change comes before its step."""
    logits = []
    with start_run(model, prompt, 12, Sampling(stop_at_eos=False)) as run:
        for step in run.steps(run.forward):
            logits.append(step.logits[:, -1].clone())
            if change := (changes or {}).get(len(logits)):
                change(model)
    return torch.stack(logits)


@pytest.mark.parametrize("kernels", ["auto", "eager"])
@pytest.mark.parametrize("family", KINDS)
def test_the_same_bits_with_moves_in_mid_stream(family, kernels):
    moves = {step: lambda model, to=to: model.place(to) for step, to in MOVES.items()}
    model = tiny(family, placement=SPLIT, kernels=kernels)
    assert torch.equal(streamed(model, moves), streamed(tiny(family, kernels=kernels)))


def test_a_published_model_from_the_hub_gives_the_same_bits():
    away = llmlab.load(SMOLLM, placement={"embed,0-14": A, "15-": B})
    assert torch.equal(streamed(away, prompt=BANANA), streamed(load(SMOLLM), prompt=BANANA))


def test_casts_and_formats_in_mid_stream_round_as_they_do_at_home():
    changes = {
        2: lambda model: (model.cast("float16", "1-2"), model.cast("float32")),
        4: lambda model: model.cast_cache("fp8"),
        6: lambda model: model.quantize("fp8"),
        8: lambda model: model.cast("bfloat16"),
    }
    assert torch.equal(streamed(tiny(placement=SPLIT), changes), streamed(tiny(), changes))


def test_a_sequence_is_run_again_at_longropes_threshold(tmp_path):
    home = load_config(tmp_path, LONGROPE)
    away = llmlab.load(tmp_path, placement=SPLIT)
    assert torch.equal(streamed(away, prompt="Hello"), streamed(home, prompt="Hello"))


def test_a_move_counts_the_weights_and_the_caches():
    away, home = tiny(placement=SPLIT), tiny()
    streams = [model.stream("Hello") for model in (away, home)]
    for stream in streams:
        next(stream)
    moved = away.place({"2-3": A})
    assert moved.units == [2, 3]
    assert moved.bytes == home.place({"2-3": "disk"}).bytes
    assert away.placement[2] == A


def test_the_notebook_holds_and_sends_no_remote_weight():
    links = [link_to(node) for node in "ab"]
    before = sum(link.n_bytes for link in links)
    model = tiny("llama", placement=ALL_AWAY)
    assert model.generate("Hi", max_new_tokens=2).token_ids
    assert not model._engine.residency.tensors
    weights = sum(model._engine.held().values())
    assert sum(link.n_bytes for link in links) - before < weights / 4


def test_neighbouring_nodes_hand_activations_to_each_other(monkeypatch):
    from llmlab.nodes import parcels

    model, shapes = tiny(placement=ALL_AWAY), []
    model("Hello")
    opened = parcels._tensor

    @functools.wraps(opened)  # so it is pickled by name, and the nodes use their own
    def noting(shape, *rest):
        shapes.append(shape)
        return opened(shape, *rest)

    monkeypatch.setattr(parcels, "_tensor", noting)
    logits = model("Hello")
    assert shapes == [logits.shape] == [(1, 5, 257)]

    model.place({"1": "cpu"})  # now the notebook does get activations
    shapes.clear()
    model("Hello")
    width = model.weights["model.embed_tokens.weight"].shape[1]
    assert shapes == [(1, 5, width), logits.shape]


def test_settings_with_nodes_are_saved_and_applied():
    model = tiny(placement=SPLIT)
    saved, other = model.settings.to_json(), tiny()
    other.apply(llmlab.Settings.from_json(saved))
    assert other.placement == model.placement
    assert torch.equal(other("Hello"), model("Hello"))


def test_edited_weights_travel():
    away, home = tiny(placement=SPLIT), tiny()
    plain = home("Hello")
    for model in (away, home):
        edit_weight(model, UP, (0, 0), 50.0)
    assert not torch.equal(home("Hello"), plain)
    assert torch.equal(away("Hello"), home("Hello"))
    away.place({"1": B})
    assert torch.equal(away("Hello"), home("Hello"))
    del away.weights[UP]
    assert torch.equal(away("Hello"), plain)


def test_a_hook_travels_and_follows_its_variables():
    away, home, scale = tiny(placement=SPLIT), tiny(), [2.0]
    with away.hook("*.mlp_out", hook := lambda x, _: x * scale[0]), home.hook("*.mlp_out", hook):
        first = away("Hello")
        assert torch.equal(first, home("Hello"))
        scale[0] = 0.5
        assert torch.equal(streamed(away), streamed(home))
        assert not torch.equal(away("Hello"), first)
    assert torch.equal(away("Hello"), home("Hello"))


def test_a_hook_that_collects_values_on_a_node_says_that_they_stay_there():
    model, seen = tiny(placement=SPLIT), []
    hook = model.hook("blocks.2.resid_post", lambda x, _: seen.append(x))
    with hook, pytest.warns(UserWarning, match="On the Ray node 'b'.*runs on a copy.*keep="):
        model("Hello")
    assert not seen


def test_a_hook_that_cannot_be_pickled_is_an_error_only_on_a_node():
    model, lock, seen = tiny(placement=SPLIT), threading.Lock(), []

    def hook(x, site):
        with lock:
            seen.append(site)

    with model.hook("blocks.0.resid_post", hook):
        model("Hello")
    assert seen == ["blocks.0.resid_post"]
    with model.hook("blocks.1.resid_post", hook), pytest.raises(llmlab.LlmlabError) as caught:
        model("Hello")
    assert "node 'a': The hook 'hook' cannot be sent there" in str(caught.value)


def test_a_hooks_own_error_keeps_its_type_and_says_where():
    model = tiny(placement=SPLIT)
    with model.hook("blocks.2.ln1", lambda x, _: {}["k"]), pytest.raises(KeyError) as caught:
        model("Hello")
    assert "On the Ray node 'b'" in caught.value.__notes__[0]
    assert model.generate("Hello", max_new_tokens=2).token_ids


def test_a_kernel_from_a_module_that_the_node_lacks_travels_and_so_do_its_edits(
    tmp_path, monkeypatch
):
    source = "FACTOR = 2\ndef scaled(x): return x * FACTOR\ndef add(a, b): return scaled(a) + b\n"
    (tmp_path / "my_own_kernels.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    import my_own_kernels

    try:
        away, home = tiny(placement=SPLIT), tiny()
        for model in (away, home):
            use(model, "add", my_own_kernels.add, "1-2")
        first = away("Hello")
        assert torch.equal(first, home("Hello"))
        my_own_kernels.FACTOR = 3
        assert torch.equal(away("Hello"), home("Hello"))
        assert not torch.equal(away("Hello"), first)
    finally:
        del sys.modules["my_own_kernels"]


def test_a_kernel_that_changed_while_it_was_elsewhere_is_sent_again():
    model, factor = tiny(placement=SPLIT), [2]
    use(model, "add", lambda a, b: a + b * factor[0], "1")
    wrong = model("Hello")
    factor[0] = 1
    model.place({"1": "cpu"})  # the node is told without a reply
    factor[0] = 2
    model.place({"1": A})
    assert torch.equal(model("Hello"), wrong)
    assert llmlab.compare(model, "Hello").first.block == 1


def test_a_kernel_that_keeps_count_says_that_its_count_stays_on_the_node():
    model, calls = tiny(placement=SPLIT), []
    use(model, "add", lambda a, b: calls.append(1) or a + b, "1")
    with pytest.warns(UserWarning, match="The add kernel 'bad' changed a variable"):
        model("Hello")


def test_a_module_that_a_kernel_imports_on_the_node_is_named_and_follows_its_file(tmp_path):
    def add(a, b):
        import sys

        sys.path.insert(0, str(tmp_path))
        try:
            import imported_late
        finally:
            sys.path.pop(0)
        return a + b * imported_late.FACTOR

    model = tiny(placement=SPLIT)
    use(model, "add", add, "1")
    for factor, passed in (("1", True), ("2.0", False)):
        (tmp_path / "imported_late.py").write_text(f"FACTOR = {factor}")
        with pytest.warns(UserWarning, match="imported imported_late from that node's own disk"):
            assert llmlab.compare(model, "Hello").passed is passed


TRITON_KERNEL = """
import functools, torch, triton, triton.language as tl

@functools.cache
def block(n):
    return triton.next_power_of_2(n)

@triton.jit
def total(a, b):
    return a + b

@triton.jit
def add_cells(a, b, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, total(tl.load(a + at, at < n), tl.load(b + at, at < n)), at < n)

def add(a, b):
    out = torch.empty_like(a)
    add_cells[(1,)](a.contiguous(), b.contiguous(), out, a.numel(), BLOCK=block(a.numel()))
    return out
"""


def test_a_triton_kernel_travels_as_its_source(tmp_path, monkeypatch):
    """It runs in Triton's interpreter."""
    (tmp_path / "my_triton.py").write_text(TRITON_KERNEL)
    monkeypatch.syspath_prepend(tmp_path)
    import my_triton

    try:
        model = tiny(placement=SPLIT, kernels="eager")
        logits = model("Hi")
        use(model, "add", my_triton.add, "1")
        assert torch.equal(model("Hi"), logits)
    finally:
        del sys.modules["my_triton"]


def test_a_hook_that_exits_does_not_end_the_actor():
    model, link = tiny(placement=SPLIT), link_to("a")
    with model.hook("blocks.1.ln1", lambda x, _: sys.exit(3)), pytest.raises(SystemExit):
        model("Hello")
    assert not link.ended


def test_a_node_also_answers_to_the_start_of_its_id(nodes):
    model = tiny(placement={"1": f"ray:{nodes.node_id('a')[:8]}/cpu", "2": A})
    assert torch.equal(model("Hello"), tiny()("Hello"))
    model.close()


def test_a_kernel_that_cannot_travel_is_refused_when_it_is_chosen():
    model, lock = tiny(placement=SPLIT), threading.Lock()
    settings, logits = model.settings, model("Hello")
    with pytest.raises(llmlab.LlmlabError, match="node 'a': The add kernel 'bad' cannot be sent"):
        use(model, "add", lambda a, b: lock and a + b, "1")
    assert model.settings == settings
    assert torch.equal(model("Hello"), logits)


def test_two_models_cross_the_same_nodes_from_two_threads():
    models = tiny(placement=ALL_AWAY), tiny(placement={"embed,0-1": B, "2-,head": A})
    found = {}
    threads = [
        threading.Thread(target=lambda m=model: found.update({m: streamed(m)})) for model in models
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    wanted = streamed(tiny())
    assert [torch.equal(found[model], wanted) for model in models] == [True, True]


def test_experts_stay_on_their_blocks_machine():
    model = tiny("granitemoe", placement=SPLIT)
    assert model.placement["1.experts"] == A
    with pytest.raises(llmlab.UnsupportedError, match="must be on one machine"):
        model.place({"1.experts": B})


@pytest.mark.parametrize(
    ("device", "words"),
    [
        ("ray:nowhere/cpu", "no live node 'nowhere'. It has 'a', 'b'"),
        ("ray:a/cuda:7", "node 'a': ray:a/cuda:7 is not available"),
    ],
)
def test_a_device_that_is_not_there_is_refused(device, words):
    model = tiny()
    with pytest.raises(llmlab.LlmlabError, match=words):
        model.place({"1": device})
    assert set(model.placement.values()) == {"cpu"}


def test_other_tools_forms_of_a_placement_cannot_name_a_node():
    model = tiny(placement=ALL_AWAY)
    for convert in (llmlab.to_device_map, llmlab.to_llama_cpp):
        with pytest.raises(llmlab.LlmlabError, match="no way to name ray:a/cpu"):
            convert(model)
    with pytest.raises(llmlab.LlmlabError, match="bench times kernels on this machine"):
        llmlab.kernels.bench("eager", "rms_norm", model=model)
