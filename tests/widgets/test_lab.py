import pytest
import torch

import llmlab
from tests.support import edit_weight, tiny


@pytest.fixture
def overflowing():
    """Block 1's q·k overflows float16, and nothing else does."""
    model = tiny(dtype="float16", kernels="eager")
    for x in "qk":
        model.weights[f"model.layers.1.self_attn.{x}_proj.weight"] *= 200
    return model


def test_swap_the_kernel_move_to_disk_and_save(overflowing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab = llmlab.Lab(overflowing)
    controls, picture = lab._controls, lab._picture.value
    assert "blocks.1.attn.qk" in lab._verdict.value
    assert controls.kernel.value == "eager"

    controls.kernel.value = "sdpa"
    controls.blocks.value = "2-"
    controls.device.value = "disk"
    assert set(overflowing.kernels.attention) == {"", "sdpa"}
    assert [unit for unit, device in overflowing.placement.items() if device == "disk"] == [2, 3]
    assert lab.trace.onset is None
    assert "All finite" in lab._verdict.value
    assert lab._picture.value != picture
    controls.blocks.value = "*"
    assert controls.device.value == "(mixed)"

    for _ in range(2):
        lab._save_button.click()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["llmlab-2.png", "llmlab.png"]
    assert (tmp_path / "llmlab.png").read_bytes().startswith(b"\x89PNG")
    lab._file.value = "no/such/folder.png"
    lab._save_button.click()
    assert "Not saved" in lab._saved.value


def test_a_refused_change_is_shown_and_the_control_goes_back(model):
    llmlab.kernels.register("add", "single", dtypes="float32")(torch.add)
    model.use_kernels("single")
    lab = llmlab.Lab(model, "hi")
    lab._controls.dtype.value = "float16"
    assert "only in float32" in lab._notice.value
    assert lab._controls.dtype.value == "float32"
    lab._controls.blocks.value = "<b>"
    assert "&lt;b&gt;" in lab._notice.value
    assert lab._controls.device.disabled


def test_a_failed_run_leaves_no_old_verdict(model):
    lab = llmlab.Lab(model, "<script>")
    assert "&lt;script&gt;" in lab._verdict.value
    lab._prompt.value = ""
    lab._run_button.click()
    assert "empty" in lab._notice.value
    assert (lab.trace, lab._verdict.value, lab._save_button.disabled) == (None, "", True)


def test_it_follows_changes_made_from_code_until_closed(model):
    lab = llmlab.Lab(model, "hi")
    model.cast("bfloat16")
    assert lab._controls.dtype.value == "bfloat16"
    assert "has changed" in lab._notice.value
    edit_weight(model, "model.norm.weight", 0, torch.nan)
    lab._run_button.click()
    assert (lab.trace.onset.cause, lab._notice.value) == ("weights", "")
    lab.close()
    model.cast("float32")
    assert lab._controls.dtype.value == "bfloat16"
