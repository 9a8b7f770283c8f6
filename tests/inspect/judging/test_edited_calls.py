"""A saved call whose document was edited, and whose checksum was made to match."""

from pathlib import Path

import pytest

import llmlab
from llmlab.inspect import archive
from tests.support import use

RELEASED = Path(__file__).parents[2] / "data" / "call-v1.safetensors"


@pytest.fixture
def saved():
    with archive.reading(RELEASED, "call") as parts:
        return parts


def replay(saved, folder):
    archive.write(folder / "call", "call", *saved)
    return llmlab.replay(folder / "call")


@pytest.mark.parametrize(
    "edit",
    [
        lambda strides: strides[1:],
        *(
            lambda strides, n=n: [n] * len(strides)
            for n in (0, 1, -1, 1.5, None, "a", 2**39, 2**70)
        ),
        *(lambda strides, value=value: value for value in (None, 3, "abc", {})),
    ],
)
def test_strides_that_cannot_hold_the_values_are_refused(saved, tmp_path, edit):
    strides = saved[0]["strides"]
    name = next(iter(strides))
    strides[name] = edit(strides[name])
    with pytest.raises(llmlab.LlmlabError, match=r"damaged|more memory"):
        replay(saved, tmp_path)


def test_strides_with_gaps_give_the_same_verdict(saved, tmp_path):
    for strides in saved[0]["strides"].values():
        strides[:] = [3 * stride for stride in strides]
    assert replay(saved, tmp_path).passed == llmlab.replay(RELEASED).passed


def test_tensors_that_do_not_fit_each_other_are_damage_and_no_kernels_fault(saved, tmp_path):
    document, tensors = saved
    for name, tensor in tensors.items():
        with pytest.raises(llmlab.LlmlabError, match="damaged"):
            replay((document, tensors | {name: tensor[..., 1:].contiguous()}), tmp_path)


def test_an_expanded_input_is_replayed_as_it_was(model, tmp_path):
    strides = []
    use(model, "add", lambda x, y: strides.append(x.stride()) or x - y, 1)
    llmlab.compare(model, "Hello").first.save(tmp_path / "call")
    with archive.reading(tmp_path / "call", "call") as (document, tensors):
        name = next(iter(document["strides"]))
    tensors[name][:] = tensors[name][:, :1].clone()
    document["strides"][name][1] = 0
    archive.write(tmp_path / "call", "call", document, tensors)
    assert not llmlab.replay(tmp_path / "call", "bad").passed
    assert strides[-1][1] == 0
