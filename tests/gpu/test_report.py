"""`make gpu-report`, rehearsed on the CPU."""

import os
import subprocess
import sys

import pytest

from benchmarks.gpu import report
from tests.kernels.repeats import SMALL_SHAPES, unsteady


@pytest.mark.full
@pytest.mark.slow
def test_a_rehearsal(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = ["-m", "benchmarks.gpu.report", "--device", "cpu", "--out", tmp_path / "report.md"]
    done = subprocess.run([sys.executable, *command], cwd=report.ROOT, env=env)
    text = (tmp_path / "report.md").read_text("utf-8")
    assert done.returncode == 0, text
    assert [line[3:] for line in text.splitlines() if line[:3] == "## "] == [
        *report.SECTIONS.values()
    ]
    for words in ("A rehearsal", "**not run.** It runs only on", "0 false alarms", "| trace |"):
        assert words in text


@pytest.mark.slow
def test_the_check_for_races_runs_on_a_cards_streams(cards_with_kernels):
    assert unsteady("triton", "float16", "cuda:1", SMALL_SHAPES[:1], 4) == []
    assert cards_with_kernels.ops["decode"] == 2 + 4


def test_a_crash_and_the_time_limit_lose_nothing(tmp_path, monkeypatch):
    (tmp_path / "part.py").write_text(
        "import os, sys, time\n"
        "print('so far:', sys.argv[1])\n"
        "if sys.argv[1] == 'crash':\n"
        "    os._exit(9)\n"
        "time.sleep(600 * (sys.argv[1] == 'hang'))\n"
    )
    path, names = tmp_path / "report.md", ("crash", "fine", "hang", "late")
    parts = [report.Part("conformance", name, ["part", name]) for name in names]
    monkeypatch.setattr(report, "ROOT", tmp_path)
    # The time is up once the report shows what the hanging part has printed.
    shown = lambda: path.exists() and "so far: hang" in path.read_text()  # noqa: E731
    monkeypatch.setattr(report, "monotonic", lambda: 2.0 * shown())
    report.run(parts, path, "cpu", seconds=1, jobs=1)
    assert path.read_text().split("\n\n")[-4:] == [
        "*crash*: **FAILED with status 9.** so far: crash",
        "*fine*: so far: fine",
        "*hang*: **cut short.** so far: hang",
        "*late*: **not started.** \n",
    ]
