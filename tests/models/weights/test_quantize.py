"""`model.quantize`, and weights that stay packed."""

import json
from pathlib import Path

import gguf
import pytest
import torch

import llmlab
from llmlab import LlmlabError
from llmlab.kernels.formats import PACKABLE
from llmlab.kernels.formats.packed import Packed
from llmlab.models.engine.stage import Stage
from llmlab.models.model import engine_of
from llmlab.models.planning import plan as planning
from llmlab.models.weights.store import WeightStore
from llmlab.placement.memory import HOST
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.support import DOWN, UP, assert_logits_match, edit_weight, load, random_ids, tiny

IDS = random_ids(2, 5)
SAVED = Path(__file__).parents[2] / "data" / "settings-v2-quantised.json"


@pytest.fixture
def wide(tmp_path):
    """A llama whose every row is whole blocks."""
    return load(checkpoint(tmp_path), kernels="eager")


def by_gguf(weight, format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def rounded_twin(model, format, chosen):
    """The same checkpoint, unpacked, with the `gguf` package's values in the chosen matrices."""
    twin = load(model.path, kernels="eager")
    for name in filter(chosen, twin.weights):
        if (weight := model.weights[name]).ndim > 1:
            twin.weights[name] = by_gguf(weight, format)
    return twin


def held(model):
    return engine_of(model).held().total()


@pytest.mark.parametrize("format", ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "mxfp4"])
def test_the_values_are_the_gguf_packages_and_undoing_restores_the_bits(wide, format):
    exact, settings, size = wide(IDS), wide.settings, held(wide)
    wide.quantize("fp8")  # the next starts from the checkpoint's values, not from these
    wide.quantize(format)
    assert torch.equal(wide(IDS), rounded_twin(wide, format, lambda name: True)(IDS))
    assert held(wide) < 0.28 * size
    wide.quantize(None)
    assert torch.equal(wide(IDS), exact)
    assert (wide.settings, held(wide)) == (settings, size)


def test_by_block_and_glob(wide):
    wide.quantize("q4_0", "1-2", tensors="*.mlp.*")
    wide.quantize(None, 2, tensors="*.up_proj.*")

    def chosen(name):
        return ".1.mlp." in name or (".2.mlp." in name and "up_proj" not in name)

    assert torch.equal(wide(IDS), rounded_twin(wide, "q4_0", chosen)(IDS))
    wide.cast_cache("fp8", 3)
    assert "weights in q4_0, KV cache in fp8" in repr(wide)
    assert all(words in wide._repr_html_() for words in ("q4_0 for 1-2", "fp8 for 3"))


@pytest.mark.parametrize("layout", ["gpt2", "bloom", "phi3"])
def test_transposed_and_fused_matrices_are_packed_along_their_inputs(tmp_path, layout):
    model = load(checkpoint(tmp_path, layout), kernels="eager")
    twin = load(model.path, kernels="eager")
    model.quantize("q4_0", 1)
    for name, weight in model.weights.items():
        if weight.ndim == 2 and ".1." in name:
            flip = torch.t if layout == "gpt2" else torch.clone
            twin.weights[name] = flip(by_gguf(flip(weight).contiguous(), "q4_0"))
    assert_logits_match(model(IDS), twin(IDS))


def test_bad_choices_change_nothing(model):
    before = model.settings
    for words, call in {
        "format": lambda: model.quantize("q4_k"),
        "Norms, biases and routers stay": lambda: model.quantize("q8_0", tensors="*norm*"),
        "multiple of 32": lambda: model.quantize("q8_0", tensors="*down_proj*"),
        "glob": lambda: model.quantize("q8_0", tensors=[UP]),
        "past the last block": lambda: model.quantize("q8_0", 9),
    }.items():
        with pytest.raises(LlmlabError, match=words):
            call()
    assert model.settings == before
    with pytest.warns(UserWarning, match="keep the checkpoint's format"):
        model.quantize("q8_0")


def test_saved_settings_open_and_give_the_same_model(wide):
    other = load(wide.path)
    wide.quantize("q8_0")
    wide.quantize("q4_0", "2-", tensors="*.down_proj.*")
    wide.cast_cache("q4_0", "1-")
    wide.cast_cache("float16", 0)
    saved = llmlab.Settings.from_json(SAVED.read_text())
    assert saved == wide.settings == llmlab.Settings.from_json(wide.settings.to_json())
    other.apply(saved)
    assert torch.equal(other(IDS), wide(IDS))


@pytest.mark.parametrize(
    "change",
    [
        *({"formats": {"*": bad}} for bad in ("q8_0", [["*"]], [["*", "q3"]], [[3, "q8_0"]], None)),
        *({"caches": {"*": bad}} for bad in ("q5_0", 8, ["fp8"])),
        *({key: bad} for key in ("formats", "caches") for bad in ([], {"9": None}, {})),
    ],
)
def test_bad_saved_formats_are_refused(change):
    with pytest.raises(LlmlabError):
        llmlab.Settings.from_json(json.dumps(json.loads(SAVED.read_text()) | change))


def test_tied_embeddings_share_their_bytes_while_their_formats_agree(tmp_path):
    model = load(checkpoint(tmp_path, tie_word_embeddings=True), kernels="eager")
    size, cells = held(model), model.weights["model.embed_tokens.weight"].numel()
    model.quantize("q8_0", "head")
    assert held(model) == size + cells * 34 // 32
    model.quantize("q8_0", "embed")
    assert held(model) == size + cells * 34 // 32 - 4 * cells
    assert torch.equal(model(IDS), rounded_twin(model, "q8_0", lambda name: "embed" in name)(IDS))


@pytest.mark.parametrize("placement", ["cpu", "disk"])
def test_an_edited_weight_is_packed_too(wide, placement):
    wide.place(placement)
    wide.quantize("q4_0", 1)
    before = wide(IDS)
    wide.weights[DOWN] *= 1.37
    assert torch.equal(wide(IDS), rounded_twin(wide, "q4_0", lambda name: ".1." in name)(IDS))
    del wide.weights[DOWN]
    assert torch.equal(wide(IDS), before)


@pytest.mark.parametrize("format", PACKABLE)
def test_no_format_hides_a_weight_that_is_not_finite(wide, format):
    wide.quantize(format, 1, tensors=UP)
    for bad in (torch.nan, torch.inf):
        edit_weight(wide, UP, (3, 40), bad)
        assert not wide(IDS).isfinite().all()


@pytest.mark.parametrize("layout", ["granitemoe", "qwen3_moe"])
def test_experts_alone(tmp_path, layout):
    sizes = {"intermediate_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 2}
    model = load(checkpoint(tmp_path, layout, **sizes), kernels="eager")
    model.quantize("q4_0", tensors="*experts*")
    words = "experts", "input_linear", "output_linear"
    expected = rounded_twin(model, "q4_0", lambda name: any(x in name for x in words))(IDS)
    device = llmlab.SimulatedDevice("sim", "64MiB")
    for where in (None, "disk", ("disk", device), ("cpu", device), device):
        model.place({"*.experts": where})
        assert torch.equal(model(IDS), expected)
    assert device.used == 2 * 8 * 3 * 64 * 96 * 18 // 32


@pytest.mark.parametrize("format", ["q4_0", "fp8", "nvfp4"])
def test_every_device_gives_the_same_bits_from_packed_bytes(wide, format):
    wide.quantize(format)
    expected, size, device = wide(IDS), held(wide), llmlab.SimulatedDevice("sim", "64MiB")
    for where in ("disk", ("disk", device), ("cpu", device), device):
        assert wide.place(where).bytes == size
        assert torch.equal(wide(IDS), expected)
    assert device.used == size


def test_going_back_to_more_bits_than_fit_is_refused(wide):
    wide.quantize("q4_0")
    wide.place(llmlab.SimulatedDevice("sim", 4 * held(wide)))
    before, logits = wide.settings, wide(IDS)
    with pytest.raises(llmlab.OutOfMemoryError):
        wide.quantize(None)
    assert wide.settings == before
    assert torch.equal(wide(IDS), logits)


@pytest.mark.parametrize(
    ("owner", "method", "calls"), [(WeightStore, "load", 9), (Stage, "_take", 1)]
)
def test_an_interrupted_change_leaves_weights_and_cache(wide, monkeypatch, owner, method, calls):
    options = {"max_new_tokens": 4, "stop_at_eos": False}
    seen, real, before, count = [], getattr(owner, method), wide.settings, iter(range(1, 999))

    def interrupted(*args):
        result = real(*args)
        if next(count) == calls:
            raise KeyboardInterrupt
        return result

    with wide.hook("logits", lambda x, _: seen.append(x.clone())):
        wide.generate(IDS[:1], **options)
        stream = wide.stream(IDS[:1], **options)
        next(stream)
        monkeypatch.setattr(owner, method, interrupted)
        with pytest.raises(KeyboardInterrupt):
            wide.apply(before.with_format("q4_0").with_cache("q4_0"))
        list(stream)
    assert wide.settings == before
    assert all(torch.equal(a, b) for a, b in zip(seen[:4], seen[4:], strict=True))


@pytest.mark.parametrize("placement", ["cpu", "disk"])
def test_a_hooks_change_is_for_the_next_pass(wide, placement):
    wide.place(placement)
    wide.quantize("q8_0")
    before = wide(IDS)
    with wide.hook("blocks.1.resid_post", lambda x, _: wide.quantize("q4_0")):
        assert torch.equal(wide(IDS), before)
    assert torch.equal(wide(IDS), rounded_twin(wide, "q4_0", lambda name: True)(IDS))


def test_a_users_kernel_gets_a_dense_weight_unless_it_names_the_format(wide):
    wide.quantize("q8_0", 1, tensors="*attn*")
    wide.quantize("q4_0", 1, tensors="*mlp*")
    expected, given = wide(IDS), []

    def linear(x, weight, bias):
        given.append(weight.format.name if isinstance(weight, Packed) else type(weight))
        return llmlab.kernels.get("linear")(x, weight, bias)

    for formats, in_mlp in (((), torch.Tensor), ("q4_0", "q4_0")):
        given.clear()
        llmlab.kernels.register("linear", "mine", formats=formats)(linear)
        wide.use_kernels("mine", blocks=1)
        assert torch.equal(wide(IDS), expected)
        assert given == [torch.Tensor] * 4 + [in_mlp] * 3


def test_a_quantised_file_stays_packed_under_other_settings(tmp_path):
    path = convert(checkpoint(tmp_path)).quantise("Q4_0").write(tmp_path / "a.gguf")
    model = load(path, kernels="eager")
    expected, size = model(IDS), held(model)
    assert size <= 1.1 * sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    plan = llmlab.plan(path, memory={"cpu": "1GiB"}, context=8)
    model.quantize("q8_0")
    with pytest.raises(LlmlabError, match="takes more room"):
        model.place(plan)
    model.quantize("q4_0")  # its own codes, and not those of a second rounding
    model.place(plan)
    assert torch.equal(model(IDS), expected)
    assert held(model) == size


def test_auto_places_by_the_packed_size(wide, monkeypatch):
    size = held(wide)
    monkeypatch.setattr(planning, "usual_context", lambda spec: 4)
    monkeypatch.setattr(planning, "machine_budgets", lambda held: {HOST: size * 3 // 4})
    with pytest.warns(UserWarning, match="stay on disk"):
        wide.place("auto")
    wide.quantize("q4_0")
    wide.place("auto")
    assert set(wide.placement.values()) == {"cpu"}


def test_llama_cpps_flags_have_the_cache(tmp_path):
    model = load(checkpoint(tmp_path, head_dim=32))
    model.cast_cache("q8_0")
    assert llmlab.to_llama_cpp(model) == ["-ngl", "0", "-ctk", "q8_0", "-ctv", "q8_0"]
    for each, format, blocks, words in (
        (model, "float16", 1, "one format"),
        (model, "fp8", "*", "no fp8"),
        (tiny(), "q4_0", "*", "multiple of 32"),
    ):
        each.cast_cache(format, blocks)
        with pytest.raises(LlmlabError, match=words):
            llmlab.to_llama_cpp(each)
        assert llmlab.to_llama_cpp(each, exact=False) == ["-ngl", "0"]
