"""`llmlab doctor`, on this machine and on broken ones."""

import os
import subprocess
import sys

import pytest

from llmlab.cli import doctor, main, probe
from llmlab.kernels import registry


@pytest.mark.full
@pytest.mark.slow
def test_a_healthy_machine(capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    for words in ("Installed: torch 2.", "cpu: usable", "sdpa: passed", "a tiny model: passed"):
        assert words in out
    assert "cupy: not available: it runs only on an NVIDIA GPU" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            "raise ImportError('libcudnn.so.9: no such file')",
            "torch: FAILED: ImportError: libcudnn",
        ),
        ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", "torch: \n  FAILED: this step"),
    ],
    ids=["raises", "crashes"],
)
def test_a_pytorch_that_cannot_be_imported(tmp_path, source, words):
    (tmp_path / "torch.py").write_text(source)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "llmlab", "doctor"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "Installed: torch" in done.stdout
    assert words in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="it stands a shell script in for a program")
def test_a_driver_that_does_not_answer_is_not_well(tmp_path, monkeypatch, capsys):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho version mismatch; exit 18")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "executable", "true")  # every other step passes
    assert main(["doctor"]) == 1
    assert "version mismatch\n  FAILED" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
def test_a_wrong_statistics_kernel_is_not_well(cards_with_kernels, monkeypatch):
    monkeypatch.setattr("llmlab.inspect.tracing.queueing._kernel_is_right", lambda device: False)
    with pytest.raises(Exception, match="failed its check on cuda:0"):
        dict(probe._self_check("cuda:0"))["a trace's statistics"]()


def test_a_step_that_hangs_or_cannot_start(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_PATIENCE", 0.01)
    assert not doctor._run("Slow", [sys.executable, "-c", "import time; time.sleep(60)"])[0]
    assert not doctor._run("Absent", ["llmlab-no-such-program"])[0]
    out = capsys.readouterr().out
    assert "FAILED: this step hung" in out
    assert "FAILED: this step could not start" in out


def test_it_says_which_card_is_skipped_and_why(cards, monkeypatch, capsys):
    old = "The NVIDIA driver on your system is too old"
    monkeypatch.setattr("llmlab.gpus.failure", lambda device: old if device.index else None)
    assert probe.main("devices") == doctor.FOUND_BROKEN
    out = capsys.readouterr().out
    assert "cuda:0: usable; Stand-in, sm_90, 4.00 GiB free" in out
    assert f"cuda:1: FAILED: it is skipped, because CUDA cannot start it ({old})" in out


@pytest.mark.slow
def test_the_self_check_names_a_backend_that_is_wrong(cards, capsys):
    registry.built_in("add", "cupy")(lambda a, b: a - b)
    assert probe.main("cuda:1") == doctor.FOUND_BROKEN
    out = capsys.readouterr().out
    assert "sdpa: passed" in out
    assert "cupy: FAILED: add in float16" in out
    assert "a trace's statistics: by PyTorch's ops" in out
