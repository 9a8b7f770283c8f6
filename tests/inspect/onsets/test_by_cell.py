"""A non-finite value neither hides another nor takes the blame for it."""

from contextlib import contextmanager
from functools import partial
from itertools import product

import pytest
import torch

import llmlab
from llmlab.kernels import eager
from llmlab.models.tiny_configs import CONFIGS
from tests.support import edit_weight, load_config, plant, random_ids, tiny, use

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


def spoil_up_projection(model, cell):
    def linear(x, weight, bias):
        out = eager.linear(x, weight, bias)
        return plant(cell, NAN)(out, "") if len(weight) == 384 else out

    use(model, "linear", linear, 1)


def up_projection(model, part):
    return next(name for name in model.weights if name.endswith(f"h.1.mlp.c_fc.{part}"))


@pytest.mark.parametrize(
    ("cause", "cell"),
    [
        *product(["weights", "overflow"], [(0, 5, 100), (0, 0, 2), (0, 0, 100)]),
        ("weights", (1, 3, 7)),
    ],
)
def test_a_harmless_channel_does_not_take_the_blame_for_its_own_kernel(relu, cause, cell):
    relu.cast("float16")
    if cause == "weights":
        edit_weight(relu, up_projection(relu, "bias"), 7, -INF)
    else:
        edit_weight(relu, up_projection(relu, "weight"), (slice(None), 7), -1000.0)
    with relu.hook("blocks.1.ln2", lambda x, site: torch.ones_like(x)):
        assert llmlab.trace(relu, random_ids(2, 6)).onset is None
        spoil_up_projection(relu, cell)
        run = llmlab.trace(relu, random_ids(2, 6))
    assert [(o.cause, o.absorbed) for o in run.onsets] == [(cause, True), ("kernel", False)]
    assert (run.onset.row, run.onset.token, run.onset.channel, run.onset.count) == (*cell, 1)


@pytest.mark.parametrize(("part", "index"), [("bias", (100,)), ("weight", (3, 100))])
def test_a_harmless_bias_does_not_take_the_blame_for_another_weight(relu, part, index):
    edit_weight(relu, up_projection(relu, "bias"), 7, -INF)
    edit_weight(relu, up_projection(relu, part), index, NAN)
    run = llmlab.trace(relu, random_ids(1, 6))
    assert [(o.channel, o.absorbed) for o in run.onsets] == [(7, True), (100, False)]
    assert f"{part}{list(index)} is NaN" in str(run.onset)


@pytest.mark.parametrize("value", [NAN, INF])
def test_a_weight_is_the_verdict_although_a_kernel_spreads_it(relu, value):
    edit_weight(relu, up_projection(relu, "weight"), (3, 100), value)
    use(relu, "linear", lambda x, w, b: eager.linear(x, w + 0 * w.abs().max(), b), 1)
    onset = llmlab.trace(relu, random_ids(1, 6)).onset
    assert (onset.cause, onset.channel) == ("weights", 100)


def when_decoding(hook):
    return lambda x, site: hook(x, site) if x.shape[2] == 1 else None


@contextmanager
def absorbed_key(model, n_tokens=6):
    """Token 2 has a key in block 1 whose score is -inf for every query."""

    def keys(x, site):
        return plant((0, 0, 2, 0), -INF)(x, site) if x.shape[2] > 1 else None

    with (
        model.hook("blocks.1.attn.rot_k", keys),
        model.hook("blocks.1.attn.rot_q", plant((..., 0), 1.0)),
    ):
        yield partial(llmlab.trace, model, random_ids(1, n_tokens), max_new_tokens=3)


@pytest.mark.parametrize("cell", [(0, 0, -1, 0), (0, 0, -1)])
@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize(("family", "n_tokens"), [("llama", 6), ("mistral", 24)])
def test_an_absorbed_key_does_not_take_the_blame_for_a_kernel(family, n_tokens, step, cell):
    def attention(q, k, v, *, scale, window=None):
        z = eager.attention(q, k, v, scale=scale, window=window)
        return plant(cell, NAN)(z, "") if (q.shape[2] == 1) == step else z

    use(model := tiny(family), "attention", attention, 1)
    with absorbed_key(model, n_tokens) as trace:
        assert [(o.site, o.step, o.cause, o.absorbed) for o in trace().onsets] == [
            ("blocks.1.attn.rot_k", 0, "hook", True),
            ("blocks.1.attn.z", step, "kernel", False),
        ]


def test_nor_for_a_kernel_that_spoils_the_scores():
    def attention(q, k, v, *, scale, tap):
        class Spoiling:
            softmax = tap.softmax

            def __call__(self, stage, x):
                is_spoiled = stage == "qk" and q.shape[2] == 1
                return tap(stage, plant((0, 0, 0, 2), NAN)(x, "") if is_spoiled else x)

        return eager.attention(q, k, v, scale=scale, tap=Spoiling())

    use(model := tiny(), "attention", attention, 1)
    with absorbed_key(model) as trace:
        onset = trace().onset
    assert (onset.site, onset.step, onset.cause) == ("blocks.1.attn.qk", 1, "kernel")


@pytest.mark.parametrize("backend", ["eager", "sdpa", "numba"])
@pytest.mark.parametrize("site", ["blocks.1.attn.rot_q", "blocks.1.attn.v", "blocks.1.attn.rot_k"])
def test_nor_for_a_later_input_of_the_same_head(backend, site):
    model = tiny(kernels=backend)
    with absorbed_key(model) as trace, model.hook(site, when_decoding(plant((0, 0, 0, 1), NAN))):
        assert [(o.site, o.step, o.absorbed) for o in trace().onsets] == [
            ("blocks.1.attn.rot_k", 0, True),
            (site, 1, False),
        ]


@pytest.mark.parametrize("backend", ["eager", "sdpa", "numba"])
@pytest.mark.parametrize("query", [-1.0, 0.0])
def test_a_cached_key_is_blamed_once_a_query_cannot_absorb_it(backend, query):
    model = tiny(kernels=backend)
    turned = when_decoding(plant((..., 0), query))
    with absorbed_key(model) as trace, model.hook("blocks.1.attn.rot_q", turned):
        assert places(trace()) == [("blocks.1.attn.rot_k", "hook", 0, 2, False)]
