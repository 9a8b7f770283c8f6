"""Passes of mixtures, hybrids, latent attention and Gemma 4: caches, padding, repeats and hooks."""

import pytest
import torch

import llmlab
from llmlab import LlmlabError
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import engine_of, start_run
from llmlab.models.program.events import RunAgain, Summariser
from tests.support import MIXED_LAYOUTS, assert_logits_match, plant, random_ids, tiny, use

HYBRIDS = ["qwen3_5_moe", "nemotron_h", "lfm2_moe"]
LONG = "A prompt that is longer than the 64 tokens which a scan takes in one chunk, by a little."
PROMPTS = [LONG, "hi", LONG[:70]]


def steps(model, prompt, count=4, before=lambda run, batch: None, observer=None):
    """The last token's logits at each step."""
    run, logits = start_run(model, prompt, count, Sampling(stop_at_eos=False)), []
    for _ in range(count):
        before(run, batch := run.next_batch())
        out = run.forward(batch, observer)
        logits.append(out[:, -1].clone())
        run.sample(out)
    return torch.stack(logits, 1), run


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_padded_and_cached_steps_give_what_one_pass_over_each_prompt_gives(layout, backend):
    model = tiny(layout, kernels=backend)
    logits, run = steps(model, PROMPTS, 8)
    for row, (prompt, new) in enumerate(zip(PROMPTS, run.generations(), strict=True)):
        ids = torch.tensor([[*prompt.encode(), *new.token_ids[:-1]]])
        assert_logits_match(logits[row], model(ids)[0, -8:])


@pytest.mark.parametrize("layout", HYBRIDS)
def test_nan_in_the_padding_stays_out_of_the_state(layout):
    model = tiny(layout)
    expected, _ = steps(model, ["hello", "hi"])

    def spoil(x, site):
        return plant((1, slice(3)), torch.nan)(x, site) if x.shape[1] > 1 else None

    with model.hook("embed", spoil):
        assert_logits_match(steps(model, ["hello", "hi"])[0], expected)


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("layout", HYBRIDS)
def test_an_interrupted_pass_does_not_advance_the_state(layout, backend):
    model = tiny(layout, kernels=backend)

    def interrupt(x, site):
        raise KeyboardInterrupt

    def attempt(run, batch):
        with model.hook("logits", interrupt), pytest.raises(KeyboardInterrupt):
            run.forward(batch)

    assert torch.equal(steps(model, PROMPTS, before=attempt)[0], steps(model, PROMPTS)[0])


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("layout", HYBRIDS)
def test_a_pass_that_is_run_again_does_not_advance_the_state_twice(layout, backend):
    class Doubter(Summariser):
        """It has each fused stretch run again op by op, and then the whole pass."""

        repeats, may_repeat = 0, False

        def summarised(self, summary):
            return False

        def allow_repeat(self):
            self.may_repeat = True

        def end(self):
            if self.may_repeat:
                self.repeats, self.may_repeat = self.repeats + 1, False
                raise RunAgain

    model, doubter = tiny(layout, kernels=backend), Doubter()
    assert torch.equal(steps(model, "hello", observer=doubter)[0], steps(model, "hello")[0])
    assert doubter.repeats == 4


@pytest.mark.parametrize("layout", ["qwen3_5_moe", "nemotron_h"])
def test_a_hook_on_the_state_changes_only_later_passes(layout):
    model, kept = tiny(layout), []
    expected, _ = steps(model, "hello")
    with model.hook("*.state", lambda x, site: kept.append((x, x.clone()))):
        assert torch.equal(steps(model, "hello")[0], expected)
    assert all(torch.equal(x, then) and x.shape[2] == 1 for x, then in kept)
    assert kept

    with model.hook("*.state", lambda x, site: x.zero_()):
        in_place, _ = steps(model, "hello")
    with model.hook("*.state", lambda x, site: torch.zeros_like(x)):
        assert torch.equal(steps(model, "hello")[0], in_place)
    assert torch.equal(in_place[:, 0], expected[:, 0])
    assert not torch.allclose(in_place[:, 1], expected[:, 1], atol=1e-3)


@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_a_hook_can_force_the_experts(where):
    model, ids = tiny("granitemoe", placement={"*.experts": where}), random_ids(1, 9)
    k = engine_of(model).spec.blocks[1].experts.router.k
    forced, name = torch.arange(k).float(), "model.layers.1.block_sparse_moe.output_linear.weight"
    natural = model(ids)
    with model.hook("blocks.1.moe.chosen", lambda x, site: forced.expand_as(x)):
        expected = model(ids)
        weight = model.weights[name]
        weight[k:] = torch.nan
        model.weights[name] = weight
        assert torch.equal(model(ids), expected)
    assert not torch.allclose(natural, expected, atol=1e-3)
    assert model(ids).isnan().any()


@pytest.mark.parametrize("number", [-1, 0.5, 10**6, torch.nan, torch.inf])
@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_a_choice_that_is_no_expert_is_refused(backend, number):
    model = tiny("granitemoe", kernels=backend)
    words = r"A hook on blocks\.2\.moe\.chosen left the value .* experts are 0 to"
    hook = model.hook("blocks.2.moe.chosen", plant((0, 1, 0), number))
    with hook, pytest.raises(LlmlabError, match=words):
        model("hi")

    def top_k(*args):
        return plant((0, 1, 0), number)(llmlab.kernels.get("top_k")(*args), "")

    use(model, "top_k", top_k, 2)
    with pytest.raises(llmlab.KernelError, match="'bad' returned the value"):
        model("hi")


def test_a_hook_cannot_spoil_the_choice_after_it_was_checked():
    model, kept = tiny("granitemoe"), []
    expected = model("hi")
    with (
        model.hook("blocks.2.moe.chosen", lambda x, site: kept.append(x)),
        model.hook("blocks.2.moe.weights", lambda x, site: [kept[0].fill_(10**6), None][1]),
    ):
        assert torch.equal(model("hi"), expected)
