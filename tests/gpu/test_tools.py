"""Every public tool, on a model that is spread over two cards, streams, the CPU and the disk."""

import inspect

import pytest
import torch

import llmlab
from llmlab.kernels.timing import clock
from tests.support import UP, assert_logits_match, edit_weight, overflow_qk, plant, tiny, use

PROMPT = ["hi", "hello"]
TRIED = {"ray_devices"}  # tests/remote/test_cards.py runs it on a node with such cards


def tries(*names):
    TRIED.update(names)
    return lambda test: test


def test_no_tool_is_left_out():
    """A new public call fails here until a test below runs it on the cards."""
    tools = {name for name in llmlab.__all__ if inspect.isfunction(getattr(llmlab, name))}
    methods = {name for name, _ in inspect.getmembers(llmlab.Model, inspect.isfunction)}
    kernels = set(llmlab.kernels.__all__) - {"Benchmark", "Report", "backends", "eager"}
    assert {name for name in tools | methods | kernels if name[0] != "_"} | {"Lab"} == TRIED


@pytest.fixture
def spread(gpu_pair):
    first, second = gpu_pair
    return {"embed,0": first, "1": f"cpu->{second}", "2": second, "3": f"disk->{first}"}


@pytest.fixture
def overflowing(half, spread):
    overflow_qk(half.weights)
    half.place(spread)
    return half


@tries("tiny", "load", "generate", "stream", "place", "cast", "use_kernels", "apply", "hook")
@pytest.mark.parametrize("layout", ["llama", "gpt2", "bloom"])
def test_running_and_changing(layout, spread):
    on_cpu = tiny(layout, kernels="eager")
    model = llmlab.load(on_cpu.path, placement=spread)
    assert_logits_match(model("hello").cpu(), on_cpu("hello"))
    options = {"max_new_tokens": 4, "temperature": 0.7, "seed": 1}
    assert model.generate(PROMPT, **options) == on_cpu.generate(PROMPT, **options)

    start, ids = model.settings, []
    changes = [
        lambda: model.place({"0": spread["2"], "2": "disk", "head": spread["1"]}),
        lambda: model.use_kernels("eager"),
        lambda: model.apply(start),
    ]
    for token, change in zip(model.stream("hi", max_new_tokens=3), changes, strict=True):
        ids.append(token.token_id)
        change()
    assert ids == on_cpu.generate("hi", max_new_tokens=3).token_ids

    model.cast("float16", "2")
    with model.hook("blocks.2.mlp_out", plant((0, 1, 3), torch.inf)):
        onset = llmlab.trace(model, "hi").onset
    assert (onset.cause, onset.device, onset.dtype) == ("hook", spread["2"], "float16")


@tries("close")
def test_closing(model, spread):
    model.place(spread)
    model("hi")
    model.close()
    assert not model._engine.held()


@tries("trace", "load_trace", "zoom", "replay")
def test_tracing(overflowing, spread, tmp_path):
    run = llmlab.trace(overflowing, PROMPT, max_new_tokens=2, keep="*")
    assert (run.onset.site, run.onset.cause) == ("blocks.2.attn.qk", "overflow")
    assert run.onset.device == spread["2"]
    run.save(tmp_path / "run.safetensors")
    assert llmlab.load_trace(tmp_path / "run.safetensors").onset == run.onset
    run.report(tmp_path / "run.html")
    assert len(run.costs) == 6

    assert llmlab.zoom(overflowing, run, 2).differs is None
    run.onset.save(tmp_path / "call.safetensors")
    replay = [
        llmlab.replay(tmp_path / "call.safetensors", b, device=spread["2"])
        for b in ("eager", "sdpa")
    ]
    assert [each.passed for each in replay] == [False, True]


@tries("compare", "register", "get")
def test_comparing(model, spread):
    model.place(spread)
    assert llmlab.compare(model, PROMPT, max_new_tokens=2).first is None
    use(model, "add", lambda a, b: llmlab.kernels.get("add")(a, 1.1 * b), "2")
    result = llmlab.compare(model, PROMPT, max_new_tokens=2)
    assert (result.first.site, result.first.device) == ("blocks.2.resid_mid", spread["2"])
    assert result.blame.index[0] == 2


@tries("repair", "headroom", "audit")
def test_repairing(overflowing):
    room = llmlab.headroom(overflowing, "hello")
    assert list(room[room.used > 1].site) == ["blocks.2.attn.qk"]
    proposal = llmlab.repair(overflowing, "hello", max_new_tokens=2, progress=False)
    overflowing.apply(proposal.settings)
    assert llmlab.trace(overflowing, "hello", max_new_tokens=2).onset is None
    edit_weight(overflowing, UP, (1, 2), torch.nan)
    assert [problem.name for problem in llmlab.audit(overflowing).problems] == [UP]
    assert llmlab.trace(overflowing, "hello").onset.cause == "weights"


@tries("scan", "shrink")
def test_scanning_and_shrinking(model, spread):
    model.place(spread)
    before = model.settings
    result = llmlab.shrink(model, PROMPT, size="600kB")
    assert model.settings == before
    assert result.bytes <= 600_000
    model.apply(result.settings)
    assert result.kl > 0
    assert llmlab.scan(model, PROMPT).kl == pytest.approx(result.kl, rel=1e-2)


@tries("quantize", "cast_cache")
@pytest.mark.parametrize(
    ("weights", "cache"), [("q4_0", "q8_0"), ("fp8", "q4_0"), ("mxfp4", "fp8")]
)
def test_packed_weights_and_caches(model, spread, weights, cache):
    model.quantize(weights, "0-", tensors="*attn*")
    model.quantize(weights, "embed,head")
    model.cast_cache(cache)
    expected, tokens = model("hello"), model.generate(PROMPT, max_new_tokens=3)
    model.place(spread)
    assert_logits_match(model("hello").cpu(), expected)
    assert model.generate(PROMPT, max_new_tokens=3) == tokens
    stream = model.stream("hi", max_new_tokens=2, stop_at_eos=False)
    next(stream)
    model.cast_cache("q4_0" if cache == "fp8" else "fp8")
    assert len(list(stream)) == 1


def test_the_tools_on_packed_weights_and_caches(model, spread):
    model.quantize("fp8")
    model.quantize("q4_0", "1-", tensors="*attn*")
    model.cast_cache("q8_0")
    model.place(spread)
    result = llmlab.compare(model, PROMPT, max_new_tokens=2)
    assert result.first is None
    assert result.kl > 0
    assert llmlab.headroom(model, "hi").used.max() < 1
    edit_weight(model, UP, (1, 2), torch.nan)
    run = llmlab.trace(model, PROMPT, max_new_tokens=2)
    assert (run.onset.site, run.onset.cause) == ("blocks.1.mlp.pre_linear", "weights")
    assert llmlab.zoom(model, run, 1).differs is None


@tries("survey", "check")
@pytest.mark.usefixtures("short_cases")
def test_surveying(spread):
    options = {"dtypes": "float16", "max_new_tokens": 2, "prompt": "hi", "progress": False}
    survey = llmlab.survey("llama", placements=[spread], **options)
    assert [cell.status for cell in survey.cells] == ["ok", "ok"]
    assert llmlab.kernels.check("sdpa", dtype="float32", device=spread["2"]).passed


@tries("bench")
def test_timing_a_kernel(model, spread, monkeypatch):
    monkeypatch.setattr(clock, "FLUSH_BYTES", 1024)
    model.place(spread)
    result = llmlab.kernels.bench("sdpa", "attention", model=model, tokens=8)
    assert (result.passed, result.device) == (True, spread["embed,0"])
    assert result.table.seconds.notna().all()
    assert llmlab.kernels.bench("eager", "add", tokens=8).dtype == "float16"


@tries("plan", "to_device_map", "from_device_map", "to_llama_cpp")
def test_planning(model, gpu_pair):
    plan = llmlab.plan(model.path, memory={gpu_pair[1]: "1GiB"}, context=64)
    expected = model("hi")
    model.place(plan)
    assert_logits_match(model("hi").cpu(), expected)
    assert llmlab.from_device_map(llmlab.to_device_map(model), model) == model.placement
    assert llmlab.to_llama_cpp(model, exact=False)[0] == "-ngl"
    model.place("auto")
    assert set(model.placement.values()) == {"cuda:0"}


@tries("watch")
def test_watching(gpu_pair):
    class Split(torch.nn.Module):
        def forward(self, x):
            hidden = (x * 100).to(gpu_pair[1])
            return hidden @ hidden.T

    module = Split()
    with llmlab.watch(module) as run:
        module(torch.full((2, 8), 3.0, dtype=torch.float16, device=gpu_pair[0]))
    assert (run.onset.op, run.onset.device, run.onset.value) == ("matmul", gpu_pair[1], 720_000)


@tries("watch")
def test_watching_masks_and_weights(gpu_pair):
    class Attention(torch.nn.Module):
        def forward(self, x):
            hidden = torch.ones(3, 3, dtype=torch.bool, device=x.device).triu(1)
            scores = (x * self.weight).masked_fill(hidden, -torch.inf)
            return (scores - scores.amax(-1, keepdim=True)).exp().cumsum(-1).cpu()

    module, x, weight = Attention(), torch.ones(3, 3).to(gpu_pair[0]), torch.ones(3, 3)
    weight[1, 0] = torch.nan
    with llmlab.watch(module) as run:
        module.weight = x
        module(x)
        module.weight = weight.to(gpu_pair[0])
        module(x)
    assert [(onset.step, onset.op, onset.absorbed) for onset in run.onsets] == [(1, "mul", False)]
    assert run._verdict().endswith("the weight weight[1, 0] is NaN")


@tries("Lab")
def test_the_lab(overflowing, spread):
    pytest.importorskip("anywidget", reason="the tests of a real GPU need no Jupyter")
    lab = llmlab.Lab(overflowing, "hello")
    try:
        lab.wait()
        assert (lab.trace.onset.site, lab.trace.onset.device) == ("blocks.2.attn.qk", spread["2"])
        overflowing.use_kernels("auto")
        lab.wait()
        assert lab.trace.onset is None
    finally:
        lab.close()


@pytest.fixture
def movable_modules(monkeypatch):
    """`Module.to` sets each parameter's `.data`, which cannot be a stand-in card's tensor."""
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)


@tries("verify", "capture")
def test_verifying(model, spread, gpu_pair, movable_modules):
    model.place(spread)
    dump = {"token_ids": torch.tensor([[5, 6, 7]], device=gpu_pair[1])}
    with (
        model.hook("blocks.2.mlp_out", lambda x, _: 2 * x),
        model.hook("*.resid_post", lambda x, site: dump.update({site: x.clone()})),
    ):
        model([5, 6, 7])
    fault = llmlab.verify(dump, model).first
    assert (fault.site, fault.explanation.value) == ("blocks.2.resid_post", 2)

    transformers = pytest.importorskip("transformers", reason="the tests of a real GPU need none")
    module = transformers.AutoModelForCausalLM.from_pretrained(model.path).to(gpu_pair[1])
    assert llmlab.verify(module, model, PROMPT, max_new_tokens=2).passed
    assert {x.device.type for x in llmlab.capture(module, [5, 6, 7]).values()} == {"cpu"}


@tries("diff")
def test_diffing(gpu_pair, movable_modules):
    def make(device):
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 8)
        return torch.nn.Sequential(*layers).to(device)

    theirs, right, x = make(gpu_pair[1]), make("cpu"), torch.randn(3, 8)
    assert llmlab.diff(theirs, right, x.to(gpu_pair[1])).passed
    theirs[1] = torch.nn.ReLU()
    assert llmlab.diff(theirs, right, x.to(gpu_pair[1])).first.site == "1"
