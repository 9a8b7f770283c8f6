import numpy as np
import pytest
import torch

import llmlab
from llmlab import LlmlabError, SimulatedDevice
from llmlab.figures import render
from llmlab.inspect.tracing.tracing import Tracing
from llmlab.inspect.zooming.result import zoom_record
from llmlab.inspect.zooming.summary import SiteSummary
from llmlab.models.architecture.sites import Site
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import start_run
from tests.support import LAYOUTS, LONGROPE, fused_backend, load_config, plant, tiny

PROMPTS = ["a longer prompt", "short"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_shows_the_values_that_the_trace_had(layout):
    model = tiny(layout, kernels="eager")
    run = llmlab.trace(model, PROMPTS[0], max_new_tokens=3, keep="blocks.2.*")
    block = llmlab.zoom(model, run, 2)
    assert (block.differs, block.recomputed) == (None, False)
    assert [f"blocks.2.{name}" for name in block.table.index] == [
        site for site in model.sites if site.startswith("blocks.2.")
    ]
    assert np.array_equal(
        zoom_record(block).summaries["attn.pattern"].cells, run["blocks.2.attn.pattern"][0]
    )
    assert np.array_equal(
        zoom_record(block).summaries["resid_post"].cells, run["blocks.2.resid_post"]
    )
    joined = run["blocks.2.attn.v"].transpose(1, 2).flatten(2)
    assert np.array_equal(zoom_record(block).summaries["attn.v"].cells, joined)
    assert block.table.absmax["mlp.post"] == run["blocks.2.mlp.post"].abs().max()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fused_kernels_pattern_is_recomputed_and_equals_eagers(layout):
    model = tiny(layout, kernels="eager")
    eager = llmlab.trace(model, PROMPTS, max_new_tokens=3, keep="blocks.0.attn.pattern")
    model.use_kernels(fused_backend(layout), op="attention", blocks=0)
    block = llmlab.zoom(model, llmlab.trace(model, PROMPTS, max_new_tokens=3), 0, row=1)
    assert (block.differs, block.recomputed) == (None, True)
    assert "attn.pattern" not in block.table.index
    real = slice(len(PROMPTS[0]) - len(PROMPTS[1]), None)
    ours = zoom_record(block).summaries["attn.pattern"].cells
    np.testing.assert_allclose(ours[:, real], eager["blocks.0.attn.pattern"][1, :, real], atol=1e-5)
    assert not ours[:, : real.start].any()


@pytest.mark.parametrize("keep", [None, "*.resid_post"])
def test_it_repeats_a_run_whose_settings_changed_and_leaves_the_model_alone(model, keep):
    with start_run(model, "hello", 6, Sampling()) as passes:
        tracing = Tracing(model, "hello", passes, keep)
        for step in range(6):
            if step == 3:
                model.cast("bfloat16", "1-")
                model.place({"2": SimulatedDevice("t4", "1GiB")})
            tracing.advance()
    model.cast("float16")
    before = model.settings
    for unit in ("embed", 0, 2, "head"):
        assert llmlab.zoom(model, tracing.result(), unit).differs is None
    assert llmlab.zoom(model, tracing.result(), 2).table.index[0] == "transfer"
    assert model.settings == before


@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_it_repeats_a_run_across_longropes_threshold(tmp_path, backend):
    model = load_config(tmp_path, LONGROPE, kernels="eager")
    model.use_kernels(backend)
    run = llmlab.trace(model, "ten tokens", max_new_tokens=6, keep="*.resid_post")
    block = llmlab.zoom(model, run, 2)
    assert block.differs is None
    assert np.array_equal(
        zoom_record(block).summaries["resid_post"].cells, run["blocks.2.resid_post"]
    )
    np.testing.assert_allclose(
        zoom_record(block).summaries["attn.pattern"].cells.sum(-1), 1, rtol=1e-5
    )


def test_it_says_when_the_block_no_longer_gives_the_traces_values(model):
    with model.hook("blocks.1.ln2", plant((0, 1, 2), torch.nan)):
        run = llmlab.trace(model, "hello")
        assert llmlab.zoom(model, run, 1).differs is None
    block = llmlab.zoom(model, run, 1)
    assert block.differs == "blocks.1.ln2"
    assert "other values" in block.plot("values").texts[1].get_text()


@pytest.mark.parametrize("seed", range(8))
def test_pooling_keeps_the_largest_magnitude_and_every_kind(seed):
    rng = np.random.default_rng(seed)
    tokens, width = rng.integers(130, 700, 2)
    x = rng.standard_normal((tokens, width)).astype(np.float32)
    for value in (np.nan, np.inf, -np.inf, -1e30, 0.0):
        x[rng.integers(tokens), rng.integers(width)] = value
    summary = SiteSummary(Site("x", "x", 0, None, (), int(width)), int(tokens))
    cut = int(rng.integers(1, tokens))
    for start, part in ((0, x[:cut]), (cut, x[cut:])):
        summary.add(torch.from_numpy(part)[None], None, start)

    (down, across), cells = summary.strides, summary.cells[0]
    padded = np.pad(x, ((0, -tokens % down), (0, -width % across)))
    groups = padded.reshape(len(cells), down, -1, across).swapaxes(1, 2).reshape(*cells.shape, -1)
    worst = np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1)[..., 0]
    np.testing.assert_array_equal(cells, worst)
    first, counts = summary.histogram()
    edges = 2.0 ** np.arange(first, first + len(counts) + 1)
    assert counts.tolist() == np.histogram(np.abs(x[np.isfinite(x)]), edges)[0].tolist()
    assert summary.zeros + counts.sum() == np.isfinite(x).sum()


@pytest.mark.parametrize("kind", ["sites", "histogram", "values", "attention"])
def test_each_plot_stands_alone_even_if_nothing_is_finite(half, kind):
    with half.hook("embed", lambda x, site: x * torch.nan):
        figure = llmlab.zoom(half, llmlab.trace(half, "$x_$ 漢"), 1).plot(kind)
    assert render(figure, "png").startswith(b"\x89PNG")
    assert figure.texts[0].get_text().startswith("tiny llama, float16")
    assert any(axes.get_xlabel() and axes.get_ylabel() for axes in figure.axes)
    assert figure.legends


def test_bad_input(model):
    run = llmlab.trace(model, "hi")
    block = llmlab.zoom(model, run, "1")
    for call, words in [
        (lambda: llmlab.zoom(model, "hi", 1), "takes a trace"),
        (lambda: llmlab.zoom(model, run, "0-1"), "one block"),
        (lambda: llmlab.zoom(model, run, 9), "past the last"),
        (lambda: llmlab.zoom(model, run, 1, row=1), "row must be"),
        (lambda: llmlab.zoom(model, run, "head").plot("attention"), "no attention"),
        (lambda: block.plot("value"), "Did you mean"),
        (lambda: block.plot("values", site="blocks.2.ln1"), "Unknown site"),
        (lambda: block.plot("values", site="ln1", head=0), "take a head"),
        (lambda: block.plot("attention", head=99), "head must be"),
    ]:
        with pytest.raises(LlmlabError, match=words):
            call()
