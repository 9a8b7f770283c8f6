"""Windows and rotary scaling, past the lengths at which they begin to matter."""

import pytest
import torch

import llmlab
from llmlab import LlmlabError
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.models.oracle import reference
from tests.support import LONGROPE, assert_logits_match, load, load_config, random_ids

pytestmark = pytest.mark.slow

DYNAMIC = {
    **CONFIGS["llama"],
    "max_position_embeddings": 12,
    "rope_scaling": {"type": "dynamic", "factor": 4.0},
}
BACKENDS = ["eager", "sdpa", "numba"]


def stepwise(model, prompt, n_new):
    """The logits of the prompt and of each cached step."""
    return llmlab.trace(model, prompt, max_new_tokens=n_new, keep="logits", stop_at_eos=False)


@pytest.mark.parametrize("layout", ["mistral", "gemma2", "gemma3_text"])
def test_a_window_that_spans_chunks_of_queries_and_a_cache_that_grows(tmp_path, layout):
    write_checkpoint(tmp_path, {**CONFIGS[layout], "sliding_window": 270}, seed=0)
    oracle, ids = reference(tmp_path), random_ids(1, 560)
    for backend in ("eager", "numba") if layout == "gemma2" else BACKENDS:
        model = load(tmp_path, kernels=backend)
        for prompt, n_new in ((ids, 3), (ids[:, :266], 9)):
            run = stepwise(model, prompt, n_new)
            whole = torch.cat([prompt, torch.tensor([run.token_ids[:-1]])], 1)
            assert_logits_match(run["logits"], oracle(whole).logits)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear"},
        {"rope_type": "yarn"},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_scaling_at_a_published_head_size_and_base(tmp_path, scaling):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 128, "rope_theta": 5e5}
    lengths = {"factor": 8.0, "original_max_position_embeddings": 256}
    config = {**CONFIGS["llama"], **sizes, "rope_scaling": scaling | lengths}
    write_checkpoint(tmp_path, config, seed=0)
    ids = random_ids(1, 2048)
    logits = load(tmp_path)(ids)
    assert_logits_match(logits, reference(tmp_path)(ids).logits)
    write_checkpoint(tmp_path, {**config, "rope_scaling": None}, seed=0)
    assert (logits - load(tmp_path)(ids)).abs().max() > 0.1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [9, 20])
def test_dynamic_scaling_leaves_cached_keys_as_they_were_turned(tmp_path, backend, length):
    model, ids = load_config(tmp_path, DYNAMIC, kernels=backend), random_ids(1, length)
    model(random_ids(1, 40))  # in transformers, a longer call would change the next
    run = stepwise(model, ids, 10)
    theirs = reference(tmp_path).generate(
        ids, max_new_tokens=10, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )
    assert_logits_match(run["logits"][:, length - 1 :], torch.stack(theirs.logits, 1))


@pytest.mark.parametrize("backend", BACKENDS)
def test_longrope_gives_each_step_the_logits_of_a_whole_pass(tmp_path, backend):
    write_checkpoint(tmp_path, LONGROPE, seed=0)
    oracle, ids = reference(tmp_path), random_ids(1, 9)
    run = stepwise(load(tmp_path, kernels=backend), ids, 8)
    whole = torch.cat([ids, torch.tensor([run.token_ids])], 1)
    expected = [oracle(whole[:, :end]).logits[:, -1] for end in range(9, 17)]
    assert_logits_match(run["logits"][:, 8:], torch.stack(expected, 1))
    assert run.by_token("blocks.0.attn.q").absmax.shape == (1, 16)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("config", [DYNAMIC, LONGROPE], ids=["dynamic", "longrope"])
def test_each_row_of_a_batch_is_scaled_for_its_own_length(tmp_path, config, backend):
    model = load_config(tmp_path, config, kernels=backend)
    prompts = ["ab", "8 tokens", "11 tokens..", "x" * 15]
    together = stepwise(model, prompts, 8)["logits"]
    for row, prompt in enumerate(prompts):
        alone = stepwise(model, prompt, 8)["logits"][0]
        assert_logits_match(together[row, -len(alone) :], alone)


def test_scaling_sets_the_context_length(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12}
    model = load_config(tmp_path, {**DYNAMIC, "rope_scaling": scaling})
    assert model(random_ids(1, 48)).isfinite().all()
    with pytest.raises(LlmlabError, match="context length is 48"):
        model(random_ids(1, 49))
