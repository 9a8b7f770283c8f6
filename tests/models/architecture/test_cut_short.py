"""Models that llmlab computes exactly up to some length, and refuses beyond it."""

import pytest

import llmlab
from llmlab import LlmlabError
from tests.models.architecture.cases import CASES, GROWING
from tests.models.oracle import build_random
from tests.support import assert_logits_match, editing_config, load, random_ids

TOP_K = 12
REASON = f"index_topk = {TOP_K} .*indexer"


@pytest.fixture(params=["deepseek_v32", "glm_moe_dsa"])
def oracle(request, tmp_path):
    model_type, options = CASES[request.param]
    made = build_random(model_type, {**options, "index_topk": TOP_K})
    made.save_pretrained(tmp_path)
    return made


def test_the_limit_is_the_last_length_at_which_plain_attention_is_right(oracle, tmp_path):
    ids = random_ids(1, TOP_K + 1, 101)
    expected = oracle(ids).logits
    assert_logits_match(load(tmp_path)(ids[:, :TOP_K]), expected[:, :TOP_K])
    with editing_config(tmp_path) as config:
        config["index_topk"] = TOP_K + 1
    assert (load(tmp_path)(ids) - expected)[:, -1].abs().max() > 0.01


def test_a_longer_run_or_plan_is_refused_with_the_reason(oracle, tmp_path):
    model, memory = load(tmp_path), {"cpu": "1GiB"}
    with pytest.raises(LlmlabError, match=REASON):
        model(random_ids(1, TOP_K + 1, 101))
    with pytest.raises(LlmlabError, match=f"{REASON}.*max_new_tokens=3"):
        model.generate(random_ids(1, 10, 101), max_new_tokens=4)
    assert llmlab.plan(tmp_path, memory=memory).context == TOP_K
    with pytest.raises(LlmlabError, match=REASON):
        llmlab.plan(tmp_path, memory=memory, context=TOP_K + 1)


def test_mistral4_stops_where_its_queries_begin_to_grow(tmp_path):
    model_type, options = CASES["mistral4"]
    growing = {**GROWING, "original_max_position_embeddings": 12}
    oracle = build_random(model_type, {**options, "rope_parameters": growing})
    oracle.save_pretrained(tmp_path)
    model, ids = load(tmp_path), random_ids(1, 13, 101)
    assert_logits_match(model(ids[:, :12]), oracle(ids[:, :12]).logits)
    with pytest.raises(LlmlabError, match="= 12 tokens, this model scales its queries"):
        model(ids)
