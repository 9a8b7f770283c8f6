"""A block's KV cache: what it keeps, and that a pass counts only once."""

import pytest
import torch

import llmlab
from llmlab.models.architecture.outline import CacheShape
from llmlab.models.forward.state import KVCache
from llmlab.models.tiny_configs import CONFIGS
from llmlab.placement.memory import HOST
from tests.support import assert_logits_match, load_config, random_ids, tiny, use

PROMPTS = ["a prompt that is longer than the window", "hi"]


@pytest.mark.parametrize("window", [None, 1, 5, 40])
def test_a_cache_gives_what_each_pass_sees_however_often_it_is_run(window):
    keys = torch.arange(120.0).view(1, 1, -1, 1)
    cache, past = KVCache(CacheShape(1, 1, window), 120), 0
    for count in [7, *[1] * 60, 9, 44]:
        new = keys[:, :, past : past + count]
        cache.extend(new * torch.nan, new, HOST, past)  # a pass that is never committed
        k, v = cache.extend(new, -new, HOST, past)
        cache.commit()
        first = max(0, past + 1 - window) if window else 0
        assert torch.equal(k, keys[:, :, first : past + count])
        assert torch.equal(v, -k)
        past += count
        assert cache.length == past


def test_a_windowed_block_caches_its_window_and_the_plan_counts_that(tmp_path):
    config = CONFIGS["ministral"] | {"sliding_window": 32}
    model = load_config(tmp_path, config, dtype="float32")
    run = llmlab.trace(model, random_ids(1, 50), max_new_tokens=30, stop_at_eos=False)
    per_token = 2 * 2 * 16 * 4
    held = run.costs.cache_bytes.loc[[0, 1, 2, 3]].tolist()
    assert held == [80 * per_token, *[34 * per_token] * 3]
    plan = llmlab.plan(tmp_path, memory={"cpu": "1GiB"}, context=80)
    assert plan.usage.cache["cpu"] == sum(held)


@pytest.mark.parametrize("window", [6, 17])
@pytest.mark.parametrize("backend", ["eager", "sdpa", "numba"])
def test_decoding_past_the_window_gives_what_one_pass_gives(tmp_path, backend, window):
    model = load_config(
        tmp_path, CONFIGS["ministral"] | {"sliding_window": window}, kernels=backend
    )
    run = llmlab.trace(model, PROMPTS, max_new_tokens=24, keep="logits", stop_at_eos=False)
    for row, (prompt, new) in enumerate(zip(PROMPTS, run.token_ids, strict=True)):
        ids = torch.tensor([[*prompt.encode(), *new[:-1]]])
        assert_logits_match(run["logits"][row, -ids.shape[1] :], model(ids)[0])


def test_score_sites_keep_a_column_for_every_key():
    model = tiny("mistral", kernels="eager")
    keep = ["blocks.1.attn.scores", "blocks.1.attn.pattern"]
    run = llmlab.trace(model, random_ids(1, 9), max_new_tokens=5, keep=keep, stop_at_eos=False)
    assert run["blocks.1.attn.pattern", 4].shape == (1, 6, 1, 13)
    assert run["blocks.1.attn.scores", 4][..., :7].isneginf().all()
    assert (run["blocks.1.attn.pattern", 4][..., 7:] > 0).all()


def test_a_users_kernel_gets_a_key_for_every_token():
    model, lengths = tiny("mistral"), []

    def attention(q, k, v, *, window):
        lengths.append(k.shape[2])
        return llmlab.kernels.get("attention")(q, k, v, window=window)

    use(model, "attention", attention, 1)
    model.generate(random_ids(1, 9), max_new_tokens=3, stop_at_eos=False)
    assert lengths == [9, 10, 11]
