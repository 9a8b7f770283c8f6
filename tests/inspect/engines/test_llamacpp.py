"""What needs no llama.cpp: the options, the file's parameters, and how the child process ends."""

import os
import signal
import tempfile

import psutil
import pytest
import torch
from safetensors.torch import load_file

from llmlab import LlamaCpp, LlmlabError
from llmlab.inspect.engines.llamacpp.capturing import capture_llamacpp
from llmlab.inspect.engines.llamacpp.graph import Graph
from llmlab.inspect.engines.llamacpp.parameters import FileParameters
from llmlab.models.architecture.layout import parameters
from llmlab.models.checkpoint.source import Source
from llmlab.models.generation.prompts import Prompt
from llmlab.models.model import internals_of
from tests.inspect.engines.gguf_files import runnable, spec_of, tiny_file
from tests.models.checkpoint.gguf.models import tiny_checkpoint
from tests.support import load

PROMPT = Prompt([[1, 2, 3]])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("llamacpp"))


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A file that the child imports as llama-cpp-python."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "llama_cpp.py"


def test_options_are_kept_in_one_spelling(path):
    engine = LlamaCpp(str(path), type_k=8, type_v="Q4_0", flash_attn=None, rope_freq_base=100)
    assert engine.path == path
    assert repr(engine).endswith("gguf', type_k='q8_0', type_v='q4_0', rope_freq_base=100.0)")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rope_base": 1}, "Did you mean 'rope_freq_base'"),
        ({"rope_freq_base": float("nan")}, "a number above zero"),
        ({"type_k": "q4_k"}, "Unknown type_k"),
        ({"type_v": "q8_0", "flash_attn": False}, "needs flash attention"),
        ({"flash_attn": "on"}, "True or False"),
        ({"n_ubatch": 0}, "n_ubatch must be a whole number"),
        ({"kv_overrides": ["a=1"]}, "maps metadata keys"),
        ({"kv_overrides": {"k" * 128: 1}}, "1 to 127 bytes"),
        ({"kv_overrides": {"key": [1]}}, "Give a finite number"),
    ],
)
def test_bad_options(path, options, words):
    with pytest.raises(LlmlabError, match=words):
        LlamaCpp(path, **options)


def test_bad_paths(path):
    for given, words in {
        None: "not a path",
        "a\0b": "no file",
        path.parent: "no file",
        path.with_name("model.safetensors"): "cannot be read as a GGUF file",
    }.items():
        with pytest.raises(LlmlabError, match=words):
            LlamaCpp(given)


def test_a_run_that_does_not_fit_is_refused_before_it_starts(path):
    with pytest.raises(LlmlabError, match="The run has 7 tokens, and n_ctx is 6"):
        capture_llamacpp(LlamaCpp(path, n_ctx=6), PROMPT, 5)
    with pytest.raises(LlmlabError, match="257 is out of range"):
        capture_llamacpp(LlamaCpp(path), Prompt([[257]]), 0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma2"])
def test_parameters_come_in_our_order(tmp_path, family):
    path = tiny_file(tmp_path, family)
    file, tensors = FileParameters(LlamaCpp(path), 9), load_file(path.parent / "model.safetensors")
    for unit, roles in parameters(*Source("", path.parent).describe()).items():
        for role, param in roles.items():
            stored = file.get(unit, role)
            ours = param.view(tensors[param.name]).reshape(param.shape)
            torch.testing.assert_close(stored.tensor, ours, rtol=0, atol=2**-23)
            assert stored.format == "float32"
    assert file.get(9, "ln1.weight") is None
    assert file.mismatches(spec_of(path.parent)) == []


def test_mismatches_are_named_unless_overridden(path, tmp_path):
    changes = {"rope__freq_base": 500.0, "attention__layer_norm_rms_epsilon": 0.25}
    wrong, spec = runnable(path.parent).set(**changes).write(tmp_path / "f"), spec_of(path.parent)

    def found(**options):
        return FileParameters(LlamaCpp(wrong, **options), 9).mismatches(spec)

    eps, base = found()
    assert eps == ("blocks.0.ln1", "the file's epsilon is 0.25, and the config says 1e-06")
    assert base.site == "blocks.0.attn.rot_q"
    assert base.words == "the file's rotary base is 500, and the config says 10,000"
    assert found(rope_freq_base=7) == [eps]
    assert found(kv_overrides={"llama.attention.layer_norm_rms_epsilon": 0.1}) == [base]


def test_a_window_matters_only_to_a_longer_run(path):
    spec = spec_of(path.parent).with_mixers(window=[None, 6, 6, None])
    assert FileParameters(LlamaCpp(path), 6).mismatches(spec) == []
    (found,) = FileParameters(LlamaCpp(path), 7).mismatches(spec)
    assert found == ("blocks.1.attn.z", "the file's sliding window is none, and the config says 6")


@pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h_moe", "gemma4_moe", "deepseek_v2"])
def test_the_parameters_of_other_parts_come_as_they_were_trained(tmp_path, name):
    folder = tiny_checkpoint(tmp_path, name)
    file = FileParameters(LlamaCpp(runnable(folder).write(tmp_path / "f")), 9)
    store = internals_of(load(folder)).engine.store
    for unit, roles in store.params.items():
        for role, param in roles.items():
            ours = store.borrow(param, torch.float32)
            torch.testing.assert_close(file.get(unit, role).tensor, ours, rtol=0, atol=2**-22)
    assert file.mismatches(spec_of(folder)) == []


@pytest.mark.parametrize(
    ("name", "changes", "site", "words"),
    [
        ("deepseek_v3", {"expert_gating_func": None}, "1.moe.chosen", "score function is softmax"),
        ("deepseek_v2", {"expert_gating_func": 2}, "1.moe.weights", "score function is sigmoid"),
        ("glm4_moe", {"expert_weights_norm": None}, "1.moe.weights", "is not renormalised"),
        ("glm4_moe", {"expert_group_used_count": 3}, "1.moe.chosen", "groups kept is 3"),
        ("granitemoe", {"residual_scale": None}, "0.resid_mid", "residual scale is none"),
        ("olmo2", {"attention__layer_norm_rms_epsilon": 0.5}, "0.attn.q_norm", "epsilon is 0.5"),
        ("deepseek_v2", {"rope__freq_base": 1e4 + 1}, "0.attn.rot_q", "rotary base is 10,001"),
    ],
)
def test_mismatches_of_other_parts_are_named(tmp_path, name, changes, site, words):
    folder = tiny_checkpoint(tmp_path, name)
    engine = LlamaCpp(runnable(folder).set(**changes).write(tmp_path / "f"))
    found = FileParameters(engine, 9).mismatches(spec_of(folder))[0]
    assert found.site == f"blocks.{site}"
    assert words in found.words


def test_a_copy_on_another_device_stands_for_its_original():
    def node(op, name, *sources):
        sizes = {"width": 1, "size": 1, "view_offset": 0}
        return {"op": op, "name": name, "type": "F32", "partner": "F32", "sources": sources} | sizes

    entries = [node("ADD", "l_out-3"), node("NONE", "CUDA0#l_out-3#0"), node("NORM", "norm-4", 1)]
    first, _, norm = Graph(entries, ()).nodes
    assert norm.sources == (first,)


def test_a_missing_package(path, package):
    package.write_text("import sys\nraise ImportError(f'torch: {\"torch\" in sys.modules}')")
    with pytest.raises(LlmlabError, match=r"torch: False.*pip install llama-cpp-python"):
        capture_llamacpp(LlamaCpp(path), PROMPT, 0)


def test_a_child_that_is_killed(path, package):
    package.write_text("import os\nos.write(2, b'last words')\nos.kill(os.getpid(), 9)")
    with pytest.raises(LlmlabError, match=r"ended with signal 9 .*\n +last words"):
        capture_llamacpp(LlamaCpp(path), PROMPT, 0)


def test_an_interrupt_ends_the_child(path, package):
    noted = package.with_name("pid")
    package.write_text(
        f"import os, pathlib, time\npathlib.Path({str(noted)!r}).write_text(str(os.getpid()))\n"
        f"os.kill({os.getpid()}, {signal.SIGUSR1:d})\ntime.sleep(60)"
    )
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            capture_llamacpp(LlamaCpp(path), PROMPT, 0)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not psutil.pid_exists(int(noted.read_text()))
    assert not list(package.parent.glob("llmlab-llamacpp-*"))
