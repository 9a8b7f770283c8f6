"""The manual's examples run, its links lead somewhere, and its reference is the package's."""

import re
import shlex
from pathlib import Path

import ipywidgets
import pytest

import llmlab
from docs import api
from llmlab.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Examples that cannot run everywhere, by a piece of their text. They are only compiled.
NEED = {
    '"embed,0-15": "cuda:0"': "a GPU",
    "Q4_K_M.gguf": "a file made by llama.cpp",
    "import mlx_lm": "MLX",
    "import vllm": "vLLM",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = [shlex.split(line, comments=True) for line in lines]
    return [line[1:] for line in words if line[:2] == ["llmlab", "trace"]]


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"llmlab": llmlab}
    try:
        for source in blocks(page, "python"):
            code = compile(source, page.name, "exec")
            if not any(piece in source for piece in NEED):
                exec(code, variables)
    finally:
        ipywidgets.Widget.close_all()
    for arguments in commands(page):
        assert main(arguments) == (0 if "attention=sdpa" in arguments else 1)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text("utf-8")


def test_the_reference_is_current():
    assert api.PAGE.read_text("utf-8") == api.page(), "run `make api`"
