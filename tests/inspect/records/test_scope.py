import pytest

import llmlab
from llmlab.inspect.records.scope import edited_weights_note
from tests.models.checkpoint.conftest import hub  # noqa: F401
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.models.checkpoint.test_hub import NAME
from tests.support import DOWN, UP, load


def test_the_note_names_what_is_edited_now(model):
    assert edited_weights_note(model) == ""
    model.weights[UP] *= 2
    assert edited_weights_note(model).startswith(f"{UP} was set through model.weights")
    model.weights[DOWN] *= 2
    assert edited_weights_note(model).startswith(f"{UP} and 1 more were set")
    del model.weights[UP], model.weights[DOWN]
    assert edited_weights_note(model) == ""


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize("file", ["", "/model.safetensors", "/m.gguf"])
def test_the_advised_call_finds_the_edit_and_nothing_else(request, tmp_path, on_hub, file):
    folder = checkpoint(tmp_path)
    convert(folder).quantise("Q8_0").write(folder / "m.gguf")
    if on_hub:
        request.getfixturevalue("hub").publish(NAME, folder)
    model = load(f"{NAME if on_hub else folder}{file}", dtype="float32")
    name = next(name for name in model.weights if name in (UP, "blk.1.ffn_up.weight"))
    model.weights[name] *= 2
    call = edited_weights_note(model).partition("use ")[2].removesuffix(".")
    names = {"llmlab": llmlab, "model": model, "prompt": "Hello"}
    first = eval(call, names).first
    assert (first.block, first.cause) == (1, "weights")
    del model.weights[name]
    assert eval(call, names).kl < 1e-9


def test_nothing_to_repair_says_that_the_reference_has_the_edits(model):
    assert "model.weights" not in repr(llmlab.repair(model, "Hello"))
    for name, weight in model.weights.items():
        step = weight.abs().max() / 7
        model.weights[name] = (weight / step).round() * step
    words = repr(llmlab.repair(model, "Hello"))
    assert words.startswith("# Nothing to repair")
    assert edited_weights_note(model) in words
    assert llmlab.compare(model, "Hello", reference=model.path).first.cause == "weights"
