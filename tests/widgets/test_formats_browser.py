"""The kernel grid's rows of formats in a browser, with real keys and clicks."""

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.slow, pytest.mark.full]
expect.set_options(timeout=120_000)


def test_quantise_by_mouse_cast_the_cache_by_keyboard_and_undo(nb):
    page = nb.page
    nb.cell(
        'import llmlab\nmodel = llmlab.tiny("llama", placement="cpu")\n'
        'before = model.settings\nlab = llmlab.Lab(model, "Hello")\nlab'
    )
    # Until the check ends, the views above the grid still change their height.
    expect(page.locator(".ll-verdict")).to_contain_text("Every op is finite and within rounding")
    nb.drag('[data-row="weights"]', 2.5 / 6, 3.5 / 6)
    nb.button("q4_0").click()
    band = page.locator('[data-row="weights"] .ll-mixed')
    expect(band).to_have_text("mixed q4_0")
    assert "not packed: mlp.down_proj" in band.get_attribute("title")
    expect(page.locator(".ll-warning")).to_contain_text("mlp.down_proj (rows of 136) in 1-2")
    assert nb.value('model.settings == before.with_format("q4_0", "1-2")')

    page.locator(".ll-grid").focus()
    for key in ("ArrowDown", "Space"):
        page.keyboard.press(key)
    expect(page.locator(".ll-choices")).to_contain_text("KV cache in 0-3")
    for key in ("Enter", *["Tab"] * 5, "Enter"):
        page.keyboard.press(key)
    expect(page.locator('[data-row="KV cache"]')).to_have_text("q8_0")
    assert nb.value("list(model.settings.caches.values())") == [None, *["q8_0"] * 4, None]

    page.locator(".ll-verdict button", has_text="Undo").click()
    expect(page.locator('[data-row="KV cache"]')).to_have_text("as dtype")
    assert nb.value('model.settings == before.with_format("q4_0", "1-2")')
