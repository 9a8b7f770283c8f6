import subprocess
import sys
from pathlib import Path

import pytest

from llmlab.cli import main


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
