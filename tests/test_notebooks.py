"""Every notebook runs in a real kernel, and shows what its text promises."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"

USE_THE_LAB = """
assert lab.trace.onset.site == "blocks.5.attn.qk"
model.use_kernels("sdpa")
model.place({"6-": "disk"})
assert model.placement[7] == "disk" and lab.trace.onsets == []
assert "banana" in lab.trace.text
"""
CHECK_THE_EXPERTS = """
onset = broken.onset
assert (onset.site, onset.token, onset.head, onset.cause) == ("blocks.0.attn.qk", 0, 6, "overflow")
assert run.onsets == [] and "Paris" in run.text
assert len(run.routing) == 24 * 8 * (run.routing.token.max() + 1)
assert load.iloc[0] > 3 * 8 / 32  # an even share is 8 tokens in 32
assert ids == run.token_ids and len(ids) > 4
assert {model.placement[f"{block}.experts"] for block in range(24)} == {"disk"}
assert set(model.placement.values()) == {"cpu"}
"""
CHECK_THE_FORMATS = """
assert weight_bytes() == result.bytes <= size
assert mixed.kl < 0.7 * uniform.kl and cached.kl > mixed.kl
assert fragile.index[0] == "model.embed_tokens.weight"
"""
# A last cell to add, the words that the outputs must contain, and the number of pictures.
EXPECTED = {
    "01-find-the-nan.ipynb": (
        USE_THE_LAB,
        ['+inf at blocks.5.attn.qk, step 0, token 9 ":", head 6', "69,400", "All finite"],
        4,
    ),
    "02-split-across-devices.ipynb": (
        "assert 0 < left.peak <= left.memory",
        ["-ngl", "too much", "Moved 0-3", "Changed values at blocks.10.transfer"],
        4,
    ),
    "03-swap-a-kernel.ipynb": (
        'assert model.kernels.loc[12, "rms_norm"] == "mine"',
        [
            "mine on cpu: failed",
            "one huge channel",
            "mine on cpu: passed",
            "largest change",
            "Tightest headroom",
        ],
        0,
    ),
    "04-wrong-but-finite.ipynb": (
        "assert table[table.total > 0].block.iloc[0] == 12",
        [
            "Wrong at blocks.12.attn.rot_q",
            "mine's rope on cpu fails",
            "eager's rope on cpu passes",
            'model.cast("float32", blocks="head")',
            "with no extra memory",
            "3 wrong",
        ],
        4,
    ),
    "05-watch-any-model.ipynb": (
        "assert run.onsets == [] and run.steps == 8",
        ["Onsets absorbed: 1", "+inf at gpt_neox.layers.5.attention", "matmul", "All finite"],
        2,
    ),
    "06-debug-a-port.ipynb": (
        'assert "Rome" in continuation()',
        [
            *("Wrong at logits", "Wrong at blocks.0.resid_post", "Wrong at blocks.0.attn.rot_q"),
            *("rotary base of 10,000", "Wrong at blocks.0.attn.z", "tiled"),
            "within float32's rounding",
        ],
        1,
    ),
    "07-check-llama-cpp.ipynb": (
        'assert result.first.explanation.kind == "rope_base" and healthy.passed',
        ["blk.0.attn_q.weight", "KV cache in Q4_0", "a rotary base of 10,000"],
        1,
    ),
    "08-experts.ipynb": (
        CHECK_THE_EXPERTS,
        [
            *('+inf at blocks.0.attn.qk, step 0, token 0 "The", head 6', "about 108,000"),
            *('model.use_kernels("sdpa", op="attention", blocks="0")', "Moved 0-23.experts"),
            *("The same tokens as before: True", "Checked: Every op is finite and within rounding"),
        ],
        3,
    ),
    "09-quantise.ipynb": (
        CHECK_THE_FORMATS,
        ["float32: 538 MB", "q5_0: 93 MB", "model.quantize(", "--token-embedding-type"],
        1,
    ),
}
NAMES = sorted(path.name for path in NOTEBOOKS.glob("*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize(  # `make test` runs only the tutorial
    "name", [NAMES[0], *(pytest.param(name, marks=pytest.mark.full) for name in NAMES[1:])]
)
def test_notebook(name, tmp_path):
    last_cell, words, n_pictures = EXPECTED[name]
    notebook = nbformat.read(NOTEBOOKS / name, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(last_cell))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [output.get("data", {}) for output in outputs]
    html = "".join(data.get("text/html", "") for data in shown)
    text = "".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs) + html
    assert [phrase for phrase in words if phrase not in text] == []
    assert html.count("<img") + sum("image/png" in data for data in shown) == n_pictures
