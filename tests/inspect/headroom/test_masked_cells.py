import pytest
import torch

import llmlab
from llmlab.kernels.ops.attention import grouped_product
from tests.inspect.pictures import texts
from tests.models.oracle import reference
from tests.support import editing_tensors, load, random_ids, tiny


@pytest.fixture
def hidden_overflow(model):
    """In block 0, the query of token 1 overflows float16 against the key of token 2 alone."""
    attention = "model.layers.0.self_attn"
    with editing_tensors(model.path) as tensors:
        table = tensors["model.embed_tokens.weight"]
        table[:, :2] = 0
        table[1, 0] = table[2, 1] = 1
        tensors["model.layers.0.input_layernorm.weight"][:2] = 1
        # Channel 7 of a head is among those that rotate most slowly.
        tensors[f"{attention}.q_proj.weight"][7, 0] = 60
        tensors[f"{attention}.k_proj.weight"][7, 1] = 60
    return load(model.path, dtype="float16", kernels="eager")


def test_an_overflow_that_only_an_added_mask_lets_through_is_reported(hidden_overflow):
    ids = torch.tensor([[1, 9, 2]])
    assert reference(hidden_overflow.path, torch.float16)(ids).logits.isnan().any()
    assert llmlab.trace(hidden_overflow, ids).onset is None

    room = llmlab.headroom(hidden_overflow, ids)
    assert room.used.max() < 1
    assert list(room.masked) == list(room)
    assert room.masked[room.masked.used > 1].site.tolist() == ["blocks.0.attn.qk"]
    for shown in (repr(room), room._repr_html_(), " ".join(texts(room.plot()).split())):
        assert "Masked cells overflow at blocks.0.attn.qk" in shown
        assert "Nothing overflows" not in shown


def test_the_same_product_in_a_visible_cell_is_not_called_masked(hidden_overflow):
    room = llmlab.headroom(hidden_overflow, [2, 9, 1])
    assert "blocks.0.attn.qk" in room[room.used > 1].site.tolist()
    assert "Masked" not in repr(room) + room._repr_html_()


@pytest.mark.parametrize(("layout", "window"), [("llama", 99), ("mistral", 6)])
def test_masked_cells_are_later_keys_and_those_before_the_window(layout, window):
    model, rows = tiny(layout), [random_ids(1, n, seed=n)[0].tolist() for n in (23, 14)]
    expected = torch.zeros(4)
    for row in rows:
        run = llmlab.trace(model, row, keep=["*.rot_q", "*.rot_k"])
        distance = torch.arange(len(row))[:, None] - torch.arange(len(row))
        for block in range(4):
            q, k = (run[f"blocks.{block}.attn.rot_{x}"] for x in "qk")
            hidden = grouped_product(q, k.mT)[..., (distance < 0) | (distance >= window)]
            expected[block] = max(expected[block], hidden.abs().max())
    found = llmlab.headroom(model, rows).masked.absmax.tolist()
    assert found == pytest.approx(expected.tolist(), rel=1e-4)
