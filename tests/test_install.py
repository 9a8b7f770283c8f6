"""The package as a user gets it: built, and installed into a new environment elsewhere."""

import json
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.widgets.jupyter import serving

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(folder):
    paths = (
        path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.full
def test_the_wheel_and_the_git_url(model, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    source, home = tmp_path / "source", tmp_path / "home"
    home.mkdir()
    for name in ("llmlab", "notebooks"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", cwd=source)  # the wheel is made from the source archive
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python, llmlab = tmp_path / "env/bin/python", tmp_path / "env/bin/llmlab"
    install = python, "-m", "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt"
    run(*install, *source.glob("dist/*.whl"), cwd=home)

    (package,) = tmp_path.glob("env/lib/*/site-packages/llmlab")
    from_wheel = files_in(package)
    assert files_in(ROOT / "llmlab").items() <= from_wheel.items()
    assert "All finite" in run(llmlab, "trace", model.path, "--report", "out.html", cwd=home)
    assert "<img" in (home / "out.html").read_text()
    script = "import llmlab; print(llmlab.Lab(llmlab.tiny('gpt2', kernels='eager')).trace)"
    assert "All finite" in run(python, "-c", script, cwd=home)

    command = [llmlab, "lab", "--no-browser", "--ip=127.0.0.1", "--port=0"]
    with serving(command, tmp_path, home) as server:
        url = f"{server['url']}api/contents/01-find-the-nan.ipynb"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with pytest.raises(urllib.error.HTTPError, match="403"):
            opener.open(url)
        with opener.open(f"{url}?token={server['token']}") as answer:
            assert json.load(answer)["type"] == "notebook"

    identity = "-c", "user.name=llmlab", "-c", "user.email=", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", *identity, *step, cwd=source)
    run(python, "-m", "pip", "uninstall", "--yes", "llmlab", cwd=home)
    run(*install, f"git+{source.as_uri()}", cwd=home)
    assert files_in(package) == from_wheel
    shutil.rmtree(tmp_path / "env")  # pytest would keep its gigabytes
