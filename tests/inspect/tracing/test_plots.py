import io

import numpy as np
import pytest
import torch
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from matplotlib.offsetbox import AnnotationBbox

import llmlab
from llmlab import figures
from llmlab.figures import fonts
from llmlab.figures.notation import tick_labels
from llmlab.inspect.pictures.grid import grid_of
from llmlab.inspect.tracing.trace import trace_record
from tests.inspect.pictures import marks, texts
from tests.support import plant, random_ids, tiny, use


def test_the_overview_marks_the_onset_in_its_row(half):
    half.place({"2-": "disk", "0": llmlab.SimulatedDevice("t4", "1GiB")})
    with half.hook("blocks.2.mlp_out", plant((1, 3, 0), -torch.inf)):
        run = llmlab.trace(half, ["hello", "abc"])
    figure = run.plot()
    assert marks(figure, "o") == [(3, 3)]  # the embedding is the first row
    assert (3, 3) in marks(figure, "v")
    assert (3, 5) in marks(figure, "X")
    for words in (
        "tiny llama, float16",
        "-inf at blocks.2.mlp_out",
        "(pad)",
        "disk",
        "t4 (simulated)",
    ):
        assert words in texts(figure)
    assert marks(run.plot(row=0), "o") == marks(run.plot(row=0), "X") == []
    assert figure._repr_png_().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error")
def test_any_text_can_be_drawn_and_displayed(model):
    model.name = "$x_$ \u0378香蕉 <script>"  # U+0378 is unassigned, so no font has it
    run = llmlab.trace(model, "$x_$\n\t🍌", max_new_tokens=3)
    assert "$x_$ \\u0378" in texts(run.plot())
    model.tokenizer.decode = lambda ids: "<script>" * len(ids)
    with model.hook("embed", plant((0, 0, 0), torch.nan)):
        assert "<script>" not in llmlab.trace(model, "a")._repr_html_()


def test_a_long_run_loses_neither_an_outlier_nor_a_nan():
    model = tiny()
    with model.hook("logits", plant((0, [777, 1203], 0), torch.tensor([1e9, torch.nan]))):
        run = llmlab.trace(model, random_ids(1, 2000))
    grid = grid_of(trace_record(run).steps, 0, 160)
    assert grid.values[-1, 777 // grid.stride] == 1e9
    assert [axis.tolist() for axis in grid.kinds.nonzero()] == [[5], [1203 // grid.stride]]
    assert "worst of 13" in texts(run.plot())


def test_a_run_that_is_nan_throughout_can_be_drawn(model):
    with model.hook("embed", lambda x, site: x * torch.nan):
        assert len(marks(llmlab.trace(model, "a").plot(), "X")) == 6


def test_the_memory_plots_show_every_device(model):
    device = llmlab.SimulatedDevice("t4", "64MiB")
    model.place({"0": device, "1": "disk"})
    shown = texts(llmlab.trace(model, "hi", max_new_tokens=2).plot("memory"))
    assert all(
        words in shown for words in ("t4 (simulated)", "cpu", "disk", "of 64.00 MiB", "KV cache")
    )
    plan = llmlab.plan(model.path, memory=[device], context=16)
    assert "working memory" in texts(plan.plot())


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ([0.001, 0.1, 1000], ["0.001", "0.1", "1,000"]),
        ([1e-5, 0.001, 1], ["1e−5", "1e−3", "1e0"]),
        ([-63040, 0, 0.0123], ["−63,000", "0", "0.012"]),
        ([100, 2.5e9], ["1e2", "2.5e9"]),
    ],
)
def test_ticks_are_all_decimals_or_all_exponents(values, labels):
    assert tick_labels(values) == labels


def test_no_axis_mixes_two_notations(half):
    use(half, "add", lambda a, b: a + 1.5 * b, 3)
    with half.hook("blocks.0.mlp.pre", lambda x, site: x * 1e-5):
        run, checked = llmlab.trace(half, "hello"), llmlab.compare(half, "hello")
        block, headroom = llmlab.zoom(half, run, 0), llmlab.headroom(half, "hello")
    pictures = [run.plot("time"), checked.plot(), checked.plot("position"), headroom.plot()]
    pictures += [block.plot(kind, site="mlp.pre") for kind in ("histogram", "values")]
    seen = set()
    for figure in pictures:
        figure.draw_without_rendering()
        for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
            if axis.get_scale() != "linear":
                labels = {text.get_text() for text in axis.get_ticklabels(which="both")} - {"", "0"}
                (notation,) = {"e" in label for label in labels}
                assert len(labels) > 1
                assert "$" not in "".join(labels)
                seen.add(notation)
    assert seen == {True, False}


def pixels(figure):
    figure.savefig(buffer := io.BytesIO(), format="rgba", dpi="figure")
    return np.frombuffer(buffer.getvalue(), np.uint8).reshape(-1, int(figure.bbox.width), 4)


def test_a_cell_with_a_nan_mark_still_shows_its_time(model):
    with model.hook("embed", plant((0, 0, 0), torch.nan)):
        figure = llmlab.trace(model, "abc").plot("time")
    assert (1, 3) in marks(figure, "X")
    drawn, axes = pixels(figure), figure.axes[1]
    x, y = axes.transData.transform((1.3, 3.2)).astype(int)
    image = axes.images[0]
    assert drawn[-y, x] == pytest.approx(image.to_rgba(image.get_array(), bytes=True)[3, 1], abs=2)


@pytest.mark.parametrize(("site", "token"), [("embed", 0), ("logits", 11)])
def test_the_onsets_label_is_clear_of_the_map_and_the_headings(model, site, token):
    with model.hook(site, plant((0, token, 0), torch.nan)):
        figure = llmlab.trace(model, "twelve bytes").plot()
    figure.draw_without_rendering()
    (label,) = (box.get_window_extent() for box in figure.findobj(AnnotationBbox))
    for other in (*figure.axes, *figure.texts):
        assert not label.overlaps(other.get_window_extent())
    assert figure.bbox.x0 < label.x0 < label.x1 < figure.bbox.x1


def test_each_row_of_a_batch_has_its_own_panel_of_kls(half):
    result = llmlab.compare(half, ["abc", "xyzuv"])
    figure, table = result.plot("position"), result.positions
    for row, (axes, letters) in enumerate(zip(figure.axes, ["abc", "xyzuv"], strict=True)):
        assert axes.get_title("left") == f"row {row}"
        assert "".join(text.get_text()[0] for text in axes.get_xticklabels()) == letters
        drawn = sorted(tuple(point) for line in axes.lines for point in line.get_xydata().tolist())
        assert drawn == list(table[table.row == row][["token", "kl"]].itertuples(index=False))
    assert "6 of 8 rows" in texts(llmlab.compare(half, list("abcdefgh")).plot("position"))


def write_font(path, family, character, *, outline):
    pen = TTGlyphPen(None)
    if outline:
        pen.moveTo((0, 0))
        for corner in ((0, 800), (800, 800), (800, 0)):
            pen.lineTo(corner)
        pen.closePath()
    builder, names = FontBuilder(1000), [".notdef", "square"]
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap({ord(character): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": family, "styleName": "Regular", "psName": family})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


@pytest.mark.filterwarnings("error")  # matplotlib warns of each glyph that it cannot draw
def test_an_installed_font_draws_what_the_default_lacks(model, tmp_path, monkeypatch, request):
    (tmp_path / "broken.ttf").write_text("not a font")
    installed = [
        str(tmp_path / "broken.ttf"),
        write_font(tmp_path / "a.ttf", "Pictures", "🍌", outline=False),
        write_font(tmp_path / "b.ttf", "Squares", "香", outline=True),
    ]
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    for found in (fonts._installed, fonts._fallback):
        found.cache_clear()
        request.addfinalizer(found.cache_clear)
    figure = llmlab.trace(model, "香🍌").plot()
    assert "香[1/3]  0" in texts(figure)
    assert "\\U0001f34c[4/4]  6" in texts(figure)
    assert b"Squares" in figures.render(figure, "svg")
    assert b"Squares" in figures.render(figure, "pdf")
