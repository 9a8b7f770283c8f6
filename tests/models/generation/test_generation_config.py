"""`repetition_penalty`, and the options in generation_config.json that are not applied."""

import json
import warnings

import pytest
import torch

import llmlab
from llmlab.cli import main
from tests.models.oracle import reference
from tests.support import load, random_ids

OPTIONS = {"max_new_tokens": 24, "stop_at_eos": False}


def with_file(model, **options):
    (model.path / "generation_config.json").write_text(json.dumps(options))
    return load(model.path, kernels="eager")


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return caught


@pytest.mark.parametrize("penalty", [1.1, 3.0, 0.7])
def test_a_greedy_run_gives_transformers_tokens(model, penalty):
    rows = [random_ids(1, length, seed=length)[0].tolist() for length in (90, 41)]
    oracle = reference(model.path)
    expected = [
        oracle.generate(
            torch.tensor([row]), max_new_tokens=24, repetition_penalty=penalty, eos_token_id=None
        )[0, len(row) :].tolist()
        for row in rows
    ]
    penalised = model.generate(rows, **OPTIONS, repetition_penalty=penalty)
    assert [each.token_ids for each in penalised] == expected
    assert [each.token_ids for each in model.generate(rows, **OPTIONS)] != expected


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 5, "seed": 3}])
def test_every_call_takes_the_penalty_and_a_saved_trace_repeats_it(model, tmp_path, sampling):
    options = OPTIONS | sampling | {"repetition_penalty": 3.0}
    expected = model.generate("Hello", **options).token_ids
    assert expected != model.generate("Hello", **OPTIONS, **sampling).token_ids
    assert [token.token_id for token in model.stream("Hello", **options)] == expected
    llmlab.trace(model, "Hello", **options).save(tmp_path / "run")
    exec(llmlab.load_trace(tmp_path / "run").to_code(), names := {})
    assert names["run"].token_ids == expected

    seen = []
    with model.hook("embed", lambda x, site: seen.append(x[0, -1].clone())):
        llmlab.compare(model, "Hello", **options)
    table = model.weights["model.embed_tokens.weight"]
    assert torch.equal(torch.stack(seen[1:24]), table[expected[:-1]])


def test_the_command_takes_the_penalty(model, capsys):
    flags = ["--prompt", "Hello", "--max-new-tokens", "24", "--repetition-penalty", "3"]
    assert main(["trace", str(model.path), "--kernels", "eager", *flags]) == 0
    text = model.generate("Hello", max_new_tokens=24, repetition_penalty=3).text
    assert repr(text) in capsys.readouterr().out


@pytest.mark.parametrize("temperature", [0, 1])
def test_extreme_penalties_ban_or_force_what_was_seen(model, temperature):
    options = OPTIONS | {"temperature": temperature, "seed": 0}
    assert set(model.generate("Hello", **options, repetition_penalty=1e-300).token_ids) <= {
        *b"Hello"
    }
    with model.hook("logits", lambda x, site: -x.abs()):
        assert len({*model.generate("a", **options, repetition_penalty=1e300).token_ids}) == 24


@pytest.mark.parametrize("penalty", [0, -1, float("inf"), float("nan"), "1.1", True])
def test_a_bad_penalty_is_refused(model, penalty):
    with pytest.raises(llmlab.LlmlabError, match="repetition_penalty must be above 0"):
        model.generate("a", repetition_penalty=penalty)


def test_the_file_changes_nothing_and_is_warned_of_once(model):
    expected = model.generate("Hello")
    other = with_file(model, repetition_penalty=3.0, no_repeat_ngram_size=2)
    assert warnings_of(lambda: (other("Hello"), llmlab.trace(other, "Hello"))) == []
    words = r"pass repetition_penalty=3\.0\. llmlab has no no_repeat_ngram_size"
    with pytest.warns(UserWarning, match=words) as caught:
        assert other.generate("Hello") == expected
    assert [each.filename for each in caught] == [__file__]
    assert warnings_of(lambda: llmlab.trace(other, "Hello", max_new_tokens=2)) == []


@pytest.mark.parametrize(
    ("file", "call", "named"),
    [
        ({"bos_token_id": 1, "pad_token_id": 2, "_from_model_config": True}, {}, None),
        ({"repetition_penalty": 1.0, "num_beams": 1, "suppress_tokens": []}, {}, None),
        ({"max_length": 4096, "do_sample": False, "use_cache": False, "top_p": None}, {}, None),
        ({"repetition_penalty": 1.1}, {"repetition_penalty": 1.0}, None),
        ({"top_p": 0.9}, {}, None),
        ({"top_p": 0.9}, {"temperature": 1}, "sets top_p=0.9."),
        ({"do_sample": True}, {}, "pass temperature=1.0."),
        ({"do_sample": True, "temperature": 0.6, "top_k": 9}, {}, "pass temperature=0.6, top_k=9."),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 0.2}, None),
        ({"forced_bos_token_id": 0}, {}, "has no forced_bos_token_id."),
    ],
)
def test_only_what_would_change_the_tokens_is_warned_of(model, file, call, named):
    caught = warnings_of(lambda: with_file(model, **file).generate("a", max_new_tokens=1, **call))
    assert [named in str(each.message) for each in caught] == ([True] if named else [])
