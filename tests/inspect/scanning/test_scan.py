"""`llmlab.scan`, and the files of prompts that it reads."""

import json
import math

import pytest
import torch
from torch.nn import functional

import llmlab
from llmlab import LlmlabError
from llmlab.cli import main
from llmlab.inspect.scanning import scan as scanning
from tests.inspect.pictures import texts
from tests.support import edit_weight, random_ids, tiny

PROMPTS = ["hello there", "a", "the quick brown fox jumps", "héllo"]
EMBEDDING = "model.embed_tokens.weight"


def direct_perplexity(model, pieces):
    ids = [torch.tensor([piece]) for piece in pieces]
    losses = [functional.cross_entropy(model(x)[0, :-1], x[0, 1:], reduction="none") for x in ids]
    return math.exp(torch.cat(losses).mean())


@pytest.mark.parametrize("layout", ["llama", "qwen3_5", "gemma4"])
@pytest.mark.parametrize("most_logits", [2**25, 257 * 20])
def test_its_figures_are_those_of_a_direct_computation(layout, most_logits, monkeypatch):
    monkeypatch.setattr(scanning, "_MOST_LOGITS", most_logits)
    model, exact = tiny(layout), tiny(layout, kernels="eager")
    model.quantize("fp8")
    result, pieces = llmlab.scan(model, PROMPTS), [list(text.encode()) for text in PROMPTS]
    ours, theirs = ([each(text)[0].log_softmax(-1) for text in PROMPTS] for each in (model, exact))
    kls = [(p.exp() * (p - q)).sum(-1) for q, p in zip(ours, theirs, strict=True)]
    assert list(result.table.columns) == ["tokens", "onset", "kl", "top1", "perplexity"]
    assert result.table.tokens.tolist() == list(map(len, pieces))
    assert result.table.kl.tolist() == pytest.approx([float(kl.mean()) for kl in kls], rel=1e-2)
    assert result.kl == pytest.approx(float(torch.cat(kls).mean()), rel=1e-2)
    same = torch.cat(ours).argmax(-1) == torch.cat(theirs).argmax(-1)
    assert result.top1 == pytest.approx(float(same.float().mean()))
    assert result.perplexity == pytest.approx(direct_perplexity(model, pieces), rel=1e-5)
    assert result.reference_perplexity == pytest.approx(direct_perplexity(exact, pieces), rel=1e-5)
    assert math.isnan(result.table.perplexity[1])  # one token predicts nothing
    assert result.worst == PROMPTS[result.table.kl.argmax()]


def test_it_finds_the_one_prompt_in_200_that_fails_and_hands_it_to_trace():
    model = tiny(dtype="float16")
    edit_weight(model, EMBEDDING, (255, 3), 1e5)
    prompts = random_ids(200, 3, vocab=255).tolist()
    prompts[137][1] = 255
    result = llmlab.scan(model, prompts)
    assert not result.passed
    assert result.table.onset.dropna().index.tolist() == [137]
    assert (result.worst, result.worst_index, result.kl) == (prompts[137], 137, math.inf)
    assert str(llmlab.trace(model, result.worst).onset) == str(result.table.onset[137])
    with pytest.raises(AssertionError, match=r"1 of 200 prompts went wrong.*prompt 137"):
        result.assert_passed()
    assert "not finite" in texts(result.plot())


def test_a_sampled_failure_is_repeated_by_its_trace():
    model = tiny(dtype="float16")
    edit_weight(model, EMBEDDING, (slice(128, 160), 3), 1e5)
    result = llmlab.scan(
        model, ["ab", "cd", "ef", "gh"], max_new_tokens=40, temperature=3.0, seed=1
    )
    onset = result.table.onset[result.worst_index]
    assert onset.step > 0
    assert str(result.trace(model).onset) == str(onset)


def test_new_tokens_count_for_kl_as_in_compare_and_not_for_perplexity():
    model = tiny(dtype="bfloat16")
    result = llmlab.scan(model, ["hello"], max_new_tokens=5, stop_at_eos=False)
    assert result.table.tokens[0] == 9
    expected = llmlab.compare(model, "hello", max_new_tokens=5, stop_at_eos=False)
    assert result.kl == pytest.approx(expected.kl, rel=0.05)
    assert result.perplexity == pytest.approx(llmlab.scan(model, ["hello"]).perplexity)


def test_max_kl_holds_for_each_prompt_and_a_large_kl_is_said_without_it():
    model = tiny()
    with model.hook("blocks.1.mlp_out", lambda x, site: x * (5 if x.shape[1] == 1 else 1)):
        free, bound = (llmlab.scan(model, PROMPTS, max_kl=limit) for limit in (None, 0.1))
    assert free.passed
    assert "Prompt 1 is far from the reference" in repr(free)
    assert bound.kl < 0.1
    assert not bound.passed
    assert "1 of 4 prompts went past a KL of 0.1" in repr(bound)
    assert llmlab.scan(model, PROMPTS, max_kl=1e-9).passed


def test_a_reference_that_is_not_finite_is_no_pass():
    other = tiny()
    edit_weight(other, EMBEDDING, (ord("a"), 0), math.nan)
    result = llmlab.scan(tiny(), PROMPTS, reference=other)
    assert not result.passed
    assert "The reference is not finite on prompt 1" in repr(result)


def test_a_text_file_is_cut_into_pieces(model, tmp_path):
    text = "Zwölf Boxkämpfer\njagen Viktor. " * 3
    (path := tmp_path / "text.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    ids = list(text.encode())
    pieces = [ids[at : at + 40] for at in range(0, len(ids), 40)]
    result = llmlab.scan(model, path, context=40)
    assert result.table.tokens.tolist() == list(map(len, pieces))
    assert result.perplexity == pytest.approx(direct_perplexity(model, pieces), rel=1e-5)
    assert result.worst in pieces


def test_json_lines_may_be_strings_ids_or_objects(model, tmp_path):
    lines = ["a\u2028b", [1, 2], {"prompt": "abc", "id": 7}, {"text": "abcd"}, {"token_ids": [5]}]
    text = "\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines) + "\r\n\r\n"
    (path := tmp_path / "prompts.JSONL").write_bytes(text.encode("utf-8-sig"))
    assert llmlab.scan(model, str(path)).table.tokens.tolist() == [5, 2, 3, 4, 1]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b'"a"\n{"question": "b"}', "Line 2 of .* one of the keys prompt"),
        (b'"a"\n\n"b', "Line 3 of .* not valid JSON"),
        (b'"a"\n""', "Line 2 of .*: The prompt is empty"),
        (b'["a", "b"]', "Line 1 of .* itself a batch"),
        ('"a"'.encode("utf-16"), "not UTF-8"),
        (b"\n", "no prompts"),
    ],
)
def test_a_bad_line_is_named_before_anything_runs(model, tmp_path, content, words):
    (path := tmp_path / "prompts.jsonl").write_bytes(content)
    with (
        model.hook("embed", lambda x, site: pytest.fail("It ran")),
        pytest.raises(LlmlabError, match=words),
    ):
        llmlab.scan(model, path)


def test_a_text_that_is_no_file_is_refused(model):
    with pytest.raises(LlmlabError, match="put it in a list"):
        llmlab.scan(model, "Once upon a time")


def test_the_report_holds_the_verdict_and_no_prompt(model, tmp_path):
    llmlab.scan(model, PROMPTS).report(tmp_path / "scan.html")
    page = (tmp_path / "scan.html").read_text()
    assert "Each of 4 prompts is finite" in page
    assert "quick brown" not in page


def test_the_command_exits_by_its_verdict(model, tmp_path, capsys):
    (path := tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog")
    command = ["scan", str(model.path), str(path), "--context", "16", "--max-kl", "1e-6", "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["kl"] < 1e-6
    assert main([*command, "--quantize", "*.q_proj.*=q4_0"]) == 1
    assert json.loads(capsys.readouterr().out)["status"] == "failed"
    assert main(["scan", str(model.path), str(tmp_path / "missing.txt")]) == 2
