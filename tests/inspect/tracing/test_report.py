"""Reports, reproduction code and notebook displays."""

import io
from html import escape
from html.parser import HTMLParser

import pandas as pd
import pytest
import torch

import llmlab
from llmlab import LlmlabError, SimulatedDevice
from llmlab.figures import render
from llmlab.inspect.records.baseline import OUTPUTS
from llmlab.inspect.tracing.findings import Findings
from llmlab.inspect.tracing.plots import picture
from llmlab.inspect.tracing.report import page as report_page
from llmlab.inspect.tracing.trace import trace_record
from tests.inspect.pictures import marks, texts
from tests.support import overflow_qk, plant, random_ids, tiny, use

HOSTILE = '<script>alert(1)</script> "$x_$" 漢字😀'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_report_is_whole_by_itself_and_keeps_text_as_text(model, tmp_path):
    llmlab.kernels.register("add", "<script>")(lambda a, b: a + b)
    model.use_kernels("<script>", blocks=1)
    model.place({"2-": "disk"})
    model.name = "<script>$x_$"
    with model.hook("blocks.1.ln2", plant((0, 1, 2), torch.nan)):
        run = llmlab.trace(model, HOSTILE)
    report = run.report(tmp_path / "report.html")
    page = Page(report.path.read_text("utf-8"))
    for words in (str(run.onset), HOSTILE, "disk", "<script> in 1", torch.__version__):
        assert words in page.text
    assert run.to_code() in page.text
    assert len(page.sources) == 4
    assert all(source.startswith("data:image/png") for source in page.sources)
    shown = [thing._repr_html_() for thing in (report, run, model, llmlab.zoom(model, run, 1))]
    assert "script" not in page.tags + Page("".join(shown)).tags
    with pytest.raises(LlmlabError, match="folder"):
        run.report(tmp_path)


@pytest.mark.parametrize("prompt", [HOSTILE, ["a", "it's \\\n"], random_ids(2, 3)], ids=type)
def test_the_code_repeats_the_run_also_from_a_saved_trace(prompt, tmp_path):
    model = tiny("gpt_neox", seed=3, dtype="float16", kernels="eager")
    model.cast("bfloat16", "2-")
    model.use_kernels("sdpa", blocks="1,3")
    model.place({"0": ("disk", SimulatedDevice("t4", "1GiB", lacks="bfloat16")), "head": "disk"})
    run = llmlab.trace(model, prompt, max_new_tokens=4, temperature=1.0, top_k=20)
    run.save(tmp_path / "run")
    exec(llmlab.load_trace(tmp_path / "run").to_code(), variables := {})
    assert variables["run"].token_ids == run.token_ids
    assert variables["run"].stats.drop(columns="seconds").equals(run.stats.drop(columns="seconds"))


@pytest.mark.parametrize(
    ("family", "op", "unit"), [("gemma2", "linear", "head"), ("gpt2", "add", "embed")]
)
def test_the_code_has_a_kernel_whose_output_is_no_site(family, op, unit, tmp_path):
    llmlab.kernels.register(op, "mine")(lambda *args: llmlab.kernels.get(op)(*args) * torch.nan)
    model = tiny(family, kernels="eager")
    model.use_kernels("mine", blocks=unit)
    (run := llmlab.trace(model, "hi")).save(tmp_path / "run")
    exec(llmlab.load_trace(tmp_path / "run").to_code(), variables := {})
    assert variables["run"].onset == run.onset
    assert run.onset.backend == "mine"


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@a", "\t=1"])
def test_no_cell_of_the_table_is_a_formula(model, text, tmp_path):
    run = llmlab.trace(model, text)
    run.to_csv(tmp_path / "stats.csv")
    table = pd.read_csv(io.BytesIO((tmp_path / "stats.csv").read_bytes()), dtype={"text": str})
    assert set(table.text) == {f"'{text}"}
    assert table.absmax.tolist() == pytest.approx(run.stats.absmax.tolist())


def test_the_error_map_is_each_blocks_output_against_the_baseline(model):
    baseline = llmlab.trace(model, "hello", keep=OUTPUTS)
    model.cast("bfloat16", "2-")
    run = llmlab.trace(model, "hello", keep=OUTPUTS)
    figure = run.plot("error", baseline=baseline)
    ours, theirs = (each["blocks.3.resid_post"][0].double() for each in (run, baseline))
    expected = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
    assert figure.axes[1].images[0].get_array()[4].tolist() == pytest.approx(expected.tolist())
    assert figure.axes[1].images[0].norm.vmin < expected.min() / 2  # unlike the blocks with none
    assert render(figure, "svg").startswith(b"<?xml")
    with pytest.raises(LlmlabError, match="different prompts"):
        run.plot("error", baseline=llmlab.trace(model, "other", keep=OUTPUTS))
    with pytest.raises(LlmlabError, match="no site in common"):
        run.plot("error", baseline=llmlab.trace(model, "hello"))


def test_a_report_has_the_baseline_the_failing_block_and_the_repair(tmp_path):
    model = tiny(kernels="eager")
    overflow_qk(model.weights, 1, 200)
    baseline = llmlab.trace(model, "hello", keep=OUTPUTS)
    model.cast("float16")
    run = llmlab.trace(model, "hello", keep=OUTPUTS)
    fix = llmlab.repair(model, "hello", progress=False)
    html = run.report(tmp_path / "a.html", baseline=baseline, repair=fix).path.read_text("utf-8")
    for words in ("The failing block", repr(fix), "dtype in all unitsfloat32float16", "No KL"):
        assert words in Page(html).text
    assert 'alt="The largest magnitude at each site of block 1"' in html
    assert 'alt="Relative error by block and token"' in html

    model.apply(fix.settings)
    mended = llmlab.trace(model, "hello", keep=OUTPUTS)
    text = Page(report_page(trace_record(mended), Findings(baseline=trace_record(run)))).text
    assert "The baseline's failing block" in text
    p, q = (each["logits"].double().log_softmax(-1) for each in (baseline, mended))
    text = Page(report_page(trace_record(mended), Findings(baseline=trace_record(baseline)))).text
    assert f"KL {(p.exp() * (p - q)).sum(-1).mean():.2g} from the baseline" in text
    assert "failing block" not in text
    with pytest.raises(LlmlabError, match=r"llmlab\.trace gives"):
        run.report(tmp_path / "b.html", baseline=model)


def test_a_report_and_a_map_of_a_finite_run_carry_the_fault_that_a_check_found(model):
    use(model, "add", lambda a, b: a + 2 * b, 2)
    run, fault = trace_record(llmlab.trace(model, "hello")), llmlab.compare(model, "hello").first
    findings = Findings(
        verdict=str(fault), mood="bad", notes=["A note."], fault=fault, baseline=run
    )
    figure = picture(run, "overview", findings=findings)
    assert marks(figure, "o") == [(0, 3)]
    assert "All finite" not in texts(figure)
    html = report_page(run, findings)
    assert f"<b>{escape(str(fault))}</b>" in html
    assert 'alt="The largest magnitude at each site of block 2"' in html
    for words in ("A note.", "None was searched for", "kept no site in common"):
        assert words in html

    model.use_kernels("eager")
    mended = trace_record(llmlab.trace(model, "hello"))
    text = Page(report_page(mended, Findings(baseline=run, of_baseline=findings))).text
    assert f"verdict{fault}All finite" in text
    assert f"The baseline's failing block\n{fault}" in text
