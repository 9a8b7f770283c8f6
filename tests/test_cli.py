import json
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

import llmlab
from llmlab.cli import main
from tests.support import editing_tensors, overflow_qk


@pytest.mark.slow
def test_the_installed_command():
    command = [Path(sys.executable).with_name("llmlab"), "check", "sdpa", "--device", "cpu"]
    assert subprocess.check_output(command, text=True).startswith("sdpa on cpu: passed")


def test_without_a_backend_it_prints_the_support_matrix(capsys):
    assert main(["check", "--op", "add", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "eager on cpu: passed" in out
    assert "cupy on cpu: not supported" in out


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["mine", "--file", "mine.py"], 1, "Smallest failure: add"),
        (["cupy", "--device", "cpu"], 2, "NVIDIA GPU"),
        (["mine"], 2, "Unknown backend"),
        (["mine", "--file", "absent.py"], 2, "absent.py"),
    ],
)
def test_exit_statuses(arguments, status, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(
        "import llmlab\nllmlab.kernels.register('add', 'mine')(lambda a, b: a - b)"
    )
    assert main(["check", *arguments]) == status
    assert words in "".join(capsys.readouterr())


@pytest.fixture
def overflowing(model):
    with editing_tensors(model.path) as tensors:
        overflow_qk(tensors, 1, 200)
    return str(model.path)


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("--dtype fp16 --kernels eager", 1, "inf at blocks.1.attn.qk"),
        ("--dtype fp16 --kernels eager --kernels attention=sdpa", 0, "All finite\nTightest"),
        ("--dtype fp16 --kernels eager --placement 1-=disk --ids 1 2 3", 1, "on disk"),
        ("--kernels eager --temperature 1 --seed 7 --prompt 漢😀", 0, "Seed: 7"),
        ("--dtype float17", 2, "Did you mean"),
        ("--kernels rope=sdpa", 2, "no rope kernel"),
        ("--kernels eager --report absent/out.html", 2, "folder does not exist"),
        ("--ids 99999", 2, "99"),
    ],
)
def test_trace_exits_with_its_verdict(overflowing, options, status, words, capsys):
    assert main(["trace", overflowing, *options.split()]) == status
    assert words in "".join(capsys.readouterr())


def test_trace_writes_the_report_and_the_trace(overflowing, tmp_path, capsys):
    report, saved = tmp_path / "out.html", tmp_path / "run.safetensors"
    options = f"--dtype float16 --kernels eager --report {report} --save {saved}".split()
    assert main(["trace", overflowing, *options]) == 1
    assert str(llmlab.load_trace(saved).onset) == capsys.readouterr().out.splitlines()[0]
    assert "blocks.1.attn.qk" in report.read_text()


@pytest.mark.parametrize("crash", [lambda: 1 / 0, sys.exit])
def test_a_crash_is_an_error_and_never_passes_for_a_verdict(model, crash, monkeypatch, capsys):
    monkeypatch.setattr("llmlab.cli.trace.trace", lambda *_, **__: crash())
    assert main(["trace", str(model.path)]) == 2
    assert "Traceback" in capsys.readouterr().err


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Gives the arguments that JupyterLab would get."""
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(command) or 0)

    def lab(*arguments):
        main(["lab", *arguments])
        return [word for word in commands.pop()[3:] if word != "--allow-root"]

    return lab


def test_lab_opens_the_tutorial_and_never_overwrites_it(lab):
    notebook, *options = lab("--port", "8889")
    assert (Path(notebook).name, options) == ("01-find-the-nan.ipynb", ["--port", "8889"])
    Path(notebook).write_text("mine")
    assert lab() == [notebook]
    assert Path(notebook).read_text() == "mine"


def test_lab_keeps_a_starter_for_each_model(lab):
    Path('a "b"/model').mkdir(parents=True)
    (first,) = lab('a "b"/model')
    notebook = nbformat.read(first, 4)
    nbformat.validate(notebook)
    assert repr(str(Path('a "b"/model').absolute())) in notebook.cells[1].source
    notebook.cells.pop()
    nbformat.write(notebook, first)
    (second,) = lab("owner/model")
    assert (
        'llmlab.load("owner/model")' in json.loads(Path(second).read_text())["cells"][1]["source"]
    )
    assert lab('a "b"/model') == [first]
    assert nbformat.read(first, 4) == notebook
