"""`llmlab compare` and `llmlab verify`."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import llmlab
from llmlab.cli import main
from tests.inspect.engines.gguf_files import runnable
from tests.support import editing_config, editing_tensors, overflow_qk

NAMES = ["--name", "h{block}=blocks.{block}.resid_post", "--name", "seconds="]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    """Gives the exit status, and the whole of stdout as strict JSON."""

    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        document = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        assert document["status"] == ("passed", "failed", "not judged")[status]
        assert document["passed"] is (status == 0)
        return status, document

    return run


@pytest.fixture
def arrays(model):
    """A right run's block outputs, under a port's own names."""
    trace = llmlab.trace(model, [5, 6, 7], keep="blocks.*.resid_post")
    outputs = {f"h{block}": trace[f"blocks.{block}.resid_post"].numpy() for block in range(4)}
    return {"token_ids": np.array([5, 6, 7]), "seconds": np.ones(1), **outputs}


def test_compare_passes_fails_or_cannot_judge(model, run, capsys):
    command = ["compare", str(model.path), "--kernels", "eager", "--prompt", "ab"]
    assert main(command) == 0
    assert (
        "\nEvery op is within rounding on 2 tokens, with no decoding. KL 0"
        in capsys.readouterr().out
    )

    Path("mine.py").write_text(
        "import llmlab\nprint('noise')\nllmlab.kernels.register('add', 'mine')(lambda a, b: a - b)"
    )
    status, found = run(
        *command, "--file", "mine.py", "--kernels", "add=mine", "--report", "r.html"
    )
    assert (status, found["first"]["site"]) == (1, "blocks.0.resid_mid")
    assert found["first"]["text"] in found["verdict"]
    assert "the add kernel is at fault" in Path("r.html").read_text("utf-8")

    llmlab.trace(model, "ab", keep="logits").save("trace")
    status, found = run(*command, "--reference", "trace")
    assert (status, found["kl"], "no op was judged" in found["verdict"]) == (2, 0, True)


def test_json_has_no_infinity(model, run):
    with editing_tensors(model.path) as tensors:
        overflow_qk(tensors, 1, 200)
    status, found = run("compare", model.path, "--dtype=fp16", "--kernels=eager", "--ids", 1, 2, 3)
    assert (status, found["kl"], found["onset"]["site"]) == (1, None, "blocks.1.attn.qk")


def test_verify_judges_a_dump_as_a_file_or_a_folder(model, arrays, run):
    np.savez("right.npz", **arrays)
    status, found = run("verify", "right.npz", model.path, *NAMES)
    assert (status, found["first"], found["kl"]) == (0, None, None)

    arrays["h2"][0, 1] *= 1.5
    Path("wrong").mkdir()
    for name, array in arrays.items():
        np.save(f"wrong/{name}", array)
    status, found = run("verify", "wrong", model.path, *NAMES, "--report", "r.html")
    assert (status, found["first"]["site"], found["first"]["token"]) == (
        1,
        "blocks.2.resid_post",
        1,
    )
    assert "blocks.2.mlp_out" in found["first"]["between"]
    assert "The largest differences" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("theirs", "options", "words"),
    [
        ("absent", "", "add --engine transformers"),
        ("absent.gguf", "", "There is no file"),
        ("dump.npz", "", "Unknown"),
        ("dump.npz", "--prompt hi", "Leave out --prompt"),
        ("dump.npz", "--name h0", "an equals sign"),
        ("dump.npz", "--name h0= --name h0=logits", "twice"),
        ("dump.npz", "--dtype float17", "Did you mean"),
        ("checkpoint", "--name a=b", "Leave it out for transformers"),
        ("checkpoint", "--option trust_remote_code=true", "never runs"),
        ("checkpoint", "", "pip install transformers"),
    ],
)
def test_verify_refuses_with_the_cause(model, arrays, run, monkeypatch, theirs, options, words):
    monkeypatch.setitem(sys.modules, "transformers", None)  # as if it were not installed
    np.savez("dump.npz", **arrays)
    shutil.copytree(model.path, "checkpoint")
    status, found = run("verify", theirs, model.path, *options.split())
    assert status == 2
    assert words in found["error"]


@pytest.mark.full
def test_verify_runs_a_checkpoint_in_transformers(model, run):
    options = ["--dtype=bf16", "--option=attn_implementation=eager", "--max-new-tokens=2"]
    status, found = run("verify", model.path, model.path, "--prompt=hello", *options)
    assert (status, "bfloat16" in found["title"]) == (0, True)
    with editing_config(shutil.copytree(model.path, Path("copy"))) as config:
        config["rms_norm_eps"] = 0.1
    status, found = run("verify", "copy", model.path, "--ids", 1, 2, 3)
    assert (status, found["first"]["site"]) == (1, "blocks.0.ln1")
    assert (
        "transformers cannot load" in run("verify", "copy", model.path, "--option=x=1")[1]["error"]
    )


@pytest.mark.full
def test_verify_runs_a_gguf_file_in_llama_cpp_with_its_options(model, run):
    runnable(model.path).write(Path("tiny.gguf"))
    command = ["verify", "tiny.gguf", model.path, "--ids", 5, 6, 7, 8, "--option=flash_attn=False"]
    assert run(*command)[0] == 0
    status, found = run(*command, "--option=rope_freq_base=50")
    assert (status, found["first"]["site"]) == (1, "blocks.0.attn.rot_q")
    explanation = found["first"]["explanation"]
    assert (explanation["kind"], explanation["value"]) == ("rope_base", pytest.approx(50))
    assert "Did you mean 'type_k'" in run(*command, "--option=typek=q8_0")[1]["error"]
