"""A non-finite value neither hides another nor takes the blame for it."""

import pytest
import torch

import llmlab
from llmlab.kernels import eager
from llmlab.models.tiny import CONFIGS
from tests.support import load_config, plant, random_ids, tiny, use

NAN, INF = torch.nan, torch.inf


def places(run):
    return [(o.site, o.cause, o.row, o.token, o.absorbed) for o in run.onsets]


@pytest.fixture
def relu(tmp_path):
    return load_config(tmp_path, CONFIGS["gpt2"] | {"activation_function": "relu"})


@pytest.mark.parametrize("backend", ["eager", "sdpa", "numba"])
def test_an_onset_in_each_row(backend):
    model = tiny(kernels=backend)
    with (
        model.hook("blocks.1.mlp_out", plant((0, 2, 5), NAN)),
        model.hook("blocks.3.mlp_out", plant((1, 4, 5), NAN)),
    ):
        run = llmlab.trace(model, random_ids(2, 6))
    assert places(run) == [
        ("blocks.1.mlp_out", "hook", 0, 2, False),
        ("blocks.3.mlp_out", "hook", 1, 4, False),
    ]


@pytest.mark.parametrize("op", ["linear", "rms_norm", "rope", "attention", "activation", "add"])
def test_a_kernel_that_spoils_a_row_that_was_still_finite(op):
    model, right = tiny(), llmlab.kernels.get(op)
    use(model, op, lambda *args: plant((1, ..., 3, 0), NAN)(right(*args), ""), 3)
    with model.hook("blocks.0.mlp_out", plant((0, 2, 5), NAN)):
        run = llmlab.trace(model, random_ids(2, 6))
    assert [(o.block, o.cause, o.row) for o in run.onsets[:2]] == [(0, "hook", 0), (3, "kernel", 1)]


@pytest.mark.parametrize("cell", [(0, 1, 9), (0, 4, 3), (1, 1, 3)])
def test_a_harmless_infinity_does_not_take_the_blame_for_a_kernel(relu, cell):
    def activation(x, gate, kind):
        return plant(cell, NAN)(eager.activation(x, gate, kind=kind), "")

    use(relu, "activation", activation, 1)
    with relu.hook("blocks.1.mlp.pre", plant((0, 1, 3), -INF)):
        run = llmlab.trace(relu, random_ids(2, 6))
    assert places(run) == [
        ("blocks.1.mlp.pre", "hook", 0, 1, True),
        ("blocks.1.mlp.post", "kernel", *cell[:2], False),
    ]


def test_nor_for_a_hook_at_the_same_site_and_token(relu):
    use(
        relu,
        "linear",
        lambda x, w, b: (
            plant((0, 1, 3), -INF)(eager.linear(x, w, b), "")
            if len(w) == 384
            else eager.linear(x, w, b)
        ),
        1,
    )
    with relu.hook("blocks.1.mlp.pre", plant((0, 1, 8), NAN)):
        run = llmlab.trace(relu, random_ids(1, 6))
    assert [(o.cause, o.channel, o.absorbed) for o in run.onsets] == [
        ("kernel", 3, True),
        ("hook", 8, False),
    ]


def test_an_absorbed_score_does_not_take_the_blame_for_another_head(model):
    with (
        model.hook("blocks.1.attn.qk", plant((0, 0, 3, 1), -INF)),
        model.hook("blocks.1.attn.scores", plant((0, 2, 4, 0), INF)),
    ):
        run = llmlab.trace(model, random_ids(1, 6))
    assert [(o.site, o.head, o.absorbed) for o in run.onsets] == [
        ("blocks.1.attn.qk", 0, True),
        ("blocks.1.attn.scores", 2, False),
    ]


def test_a_hook_that_spreads_what_it_was_given_is_no_onset(model):
    with (
        model.hook("blocks.1.mlp_out", plant((0, 2, 5), NAN)),
        model.hook("blocks.1.resid_post", lambda x, site: x - x.mean(-1, keepdim=True)),
    ):
        assert len(llmlab.trace(model, random_ids(1, 6)).onsets) == 1
