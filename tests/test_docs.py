"""The manual's examples give the output shown, its links work, and its reference is current."""

import re
import shlex
from pathlib import Path

import ipywidgets
import pytest

import llmlab
from docs import api
from llmlab import gpus
from llmlab.cli import main
from tests import examples
from tests.inspect.engines.gguf_files import quantise, runnable
from tests.support import SMOLLM

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUANTISED = "SmolLM2-135M-Instruct-Q4_K_M.gguf"
# Examples that `test_examples` only compiles, by a piece of their text.
NEED = {
    '"embed,0-15": "cuda:0"': "a GPU",
    QUANTISED: "a file made by llama.cpp",
    "openai/gpt-oss-20b": "a repository that the tests do not download",
    "import mlx_lm": "MLX",
    "import vllm": "vLLM",
    '"ray:': "a Ray cluster; tests/remote runs those of machines.md",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    words = [shlex.split(line, comments=True) for line in lines]
    return [line[1:] for line in words if line[:2] == ["llmlab", "trace"]]


@pytest.fixture
def variables(tmp_path, monkeypatch):
    """An example runs in an empty folder, and on the CPU, where its output was taken."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpus, "listed", list)
    yield {"llmlab": llmlab}
    ipywidgets.Widget.close_all()


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples(page, variables):
    for source in blocks(page, "python"):
        if not any(piece in source for piece in NEED):
            examples.run(source, page.name, variables)
            continue
        compile(source, page.name, "exec")
        assert QUANTISED in source or not examples.shown_outputs(source), "no test checks that"
    for arguments in commands(page):
        assert main(arguments) == (0 if "attention=sdpa" in arguments else 1)


@pytest.mark.full
def test_the_output_shown_for_a_quantised_file(variables):
    runnable(llmlab.load(SMOLLM, placement="disk").path).quantise("F16").write(Path("f16.gguf"))
    quantise("f16.gguf", QUANTISED, "Q4_K_M")
    found = [
        (source, page.name)
        for page in PAGES
        for source in blocks(page, "python")
        if QUANTISED in source and examples.shown_outputs(source)
    ]
    assert found
    for source, name in found:
        examples.run(source, name, variables)


FAULT = (
    'Wrong at blocks.12.attn.rot_q, token 1 " is": off by 20%; the rope kernel is at fault; '
    "about 69,400 exceeds float16's 65,504"
)


def example(shown):
    return f"print({FAULT!r})\n" + "".join(f"# {line}\n" for line in shown.splitlines())


@pytest.mark.parametrize(
    ("real", "shown"),
    [("20%", "22%"), ("69,400", "70,100"), (' " is":', " ...:"), ("; the rope", ";\nthe rope")],
)
def test_shown_output_may_be_wrapped_shortened_or_measured_elsewhere(real, shown):
    examples.run(example(FAULT.replace(real, shown)), "page", {})


@pytest.mark.parametrize(
    ("real", "shown"),
    [
        ("blocks.12", "blocks.11"),
        ("blocks.12.attn.rot_q", "blocks.1..."),
        ("rot_q", "rot_k"),
        ("token 1", "token 2"),
        ("20%", "2%"),
        ("rope kernel is", "weights are"),
        ("69,400", "694,000"),
        ("65,504", "65,505"),
        ("; about 69,400 exceeds float16's 65,504", ""),
    ],
)
def test_stale_output_fails(real, shown):
    with pytest.raises(AssertionError, match="page shows"):
        examples.run(example(FAULT.replace(real, shown)), "page", {})


@pytest.mark.parametrize(
    "source",
    [
        "None\n# Wrong at logits",
        "None  # +inf at logits",
        "first = None\n# Wrong at logits",
        "None\n\n# Wrong at logits",
        "if True:\n    None  # NaN at logits\n    pass",
    ],
)
def test_a_verdict_that_nothing_gave_fails(source):
    with pytest.raises(AssertionError, match=r"page shows|under no expression"):
        examples.run(source, "page", {})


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
