import json
from types import MappingProxyType

import pytest
import tokenizers
import torch
import transformers

import llmlab
from llmlab import CheckpointError, LlmlabError
from llmlab.inspect.tracing.trace import trace_record
from tests.support import SMOLLM, load, plant
from tests.vocabularies import CHATML

ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi <é>"}]
END = "<|endoftext|>"
INVOLVED = """\
{%- set state = namespace(n=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.n = state.n + 1 %}
    {% generation %}{{ message | tojson }}{% endgeneration %} {{ '-' * state.n }}
{% endfor %}
{% if tools is none and strftime_now('%Y') | int > 2000 %}{{ eos_token }}{% endif %}
"""


def chatting(model, template=CHATML):
    """The model again, with a template and a tokenizer that adds a start token."""
    inner = tokenizers.Tokenizer.from_file(str(model.path / "tokenizer.json"))
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        f"{END} $A", special_tokens=[(END, 256)]
    )
    inner.save(str(model.path / "tokenizer.json"))
    config = {"bos_token": END, "eos_token": END, "chat_template": template}
    (model.path / "tokenizer_config.json").write_text(json.dumps(config))
    return load(model.path, kernels="eager")


def expected_ids(source, messages, **options):
    oracle = transformers.AutoTokenizer.from_pretrained(source)
    return oracle.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize(
    "template",
    [CHATML, INVOLVED, [{"name": "rag", "template": "x"}, {"name": "default", "template": CHATML}]],
)
def test_messages_get_the_ids_of_transformers(model, template):
    model = chatting(model, template)
    ids = expected_ids(model.path, ASK, add_generation_prompt=True)
    assert model.tokenizer.encode_chat(ASK) == ids
    assert torch.equal(model(ASK), model(torch.tensor([ids])))


def test_the_start_token_is_not_doubled(model):
    tokenizer = chatting(model).tokenizer
    assert tokenizer.encode("<")[:2] == tokenizer.encode_chat(ASK)[:2] == [256, ord("<")]


@pytest.mark.parametrize("template", [CHATML, CHATML.replace("m.content", "m.content | trim")])
def test_an_unfinished_answer_is_continued(model, template):
    model, messages = chatting(model, template), [*ASK, {"role": "assistant", "content": "Well, "}]
    ids = expected_ids(model.path, messages, continue_final_message=True)
    assert model.tokenizer.encode_chat(messages) == ids
    assert messages[-1]["content"] == "Well, "
    assert model.tokenizer.render_chat(messages, add_generation_prompt=True).endswith("<assistant>")


def test_a_template_file_is_found(model):
    chatting(model, None)
    (model.path / "chat_template.json").write_text(json.dumps({"chat_template": "json"}))
    assert load(model.path).tokenizer.render_chat(ASK) == "json"
    assert chatting(model, "config").tokenizer.render_chat(ASK) == "config"
    (model.path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfa\r\n{{ think }}\r\n")
    assert load(model.path).tokenizer.render_chat(ASK, think=False) == "a\nFalse"


def test_every_call_takes_messages(model, tmp_path):
    model, messages = chatting(model), [dict(message) for message in ASK]
    ids = torch.tensor([model.tokenizer.encode_chat(ASK)])
    expected = model.generate(ids, max_new_tokens=3).token_ids
    assert model.generate(ASK, max_new_tokens=3).token_ids == expected
    assert [token.token_id for token in model.stream(ASK, max_new_tokens=3)] == expected
    assert model.generate([ASK[1:], "Hi", ASK], max_new_tokens=3)[2].token_ids == expected
    assert len(llmlab.compare(model, ASK).positions) == ids.shape[1]
    assert llmlab.headroom(model, ASK).equals(llmlab.headroom(model, ids))

    run = llmlab.trace(model, messages, max_new_tokens=3)
    messages[0]["content"] = "changed later"
    run.save(tmp_path / "trace")
    saved = llmlab.load_trace(tmp_path / "trace")
    assert (saved.prompt, saved.token_ids) == (ASK, expected)

    with model.hook("logits", plant(..., torch.nan)), pytest.raises(llmlab.NonFiniteError) as error:
        model.generate(ASK)
    assert repr(ASK) in error.value.trace_call


@pytest.mark.parametrize("prompt", [ASK, ASK[1:], [ASK, ASK[1:]], (MappingProxyType(ASK[1]),)])
def test_a_trace_of_messages_is_reported_and_repeated(model, tmp_path, prompt):
    run = llmlab.trace(chatting(model), prompt, max_new_tokens=2)
    run.save(tmp_path / "trace")
    saved, scope = llmlab.load_trace(tmp_path / "trace"), {}
    exec(saved.to_code(), scope)
    assert scope["run"].token_ids == run.token_ids
    assert "Hi &lt;é&gt;" in trace_record(saved).text_html()


@pytest.mark.parametrize(
    ("template", "prompt", "words"),
    [
        (None, ASK, "no chat template"),
        (CHATML, ASK[0], "A prompt is"),
        (CHATML, [{"role": "user"}], "Message 0 needs a role and a content"),
        (CHATML, [*ASK, "Hi"], "Message 2 needs"),
        (CHATML, [{"role": "user", "content": "\ud800"}], "Unicode"),
        ("{{ raise_exception('No system role!') }}", ASK, "refuses these messages: No system role"),
        ("{{ messages[5].content }}", ASK, "failed on these messages"),
        ("{% for %}", ASK, r"tokenizer_config\.json is not valid Jinja"),
        ("x", [{"role": "assistant", "content": "a"}], "cannot continue"),
        ("{# nothing #}", ASK, "empty"),
    ],
)
def test_errors_say_what_is_wrong(model, template, prompt, words):
    model = chatting(model, template)
    with pytest.raises(LlmlabError, match=words):
        model(prompt)
    assert model("a").shape[1] == 2  # text still works


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{{ 'a' * 10**8 }}",
        "{{ 9 ** 999999 }}",
        "{% for _ in range(999) %}{{ 'a' * 99999 }}{% endfor %}",
        *(
            f"{{% set n = namespace(x={start}) %}}{{% for _ in range(26) %}}"
            f"{{% set n.x = n.x {operator} n.x %}}{{% endfor %}}a"
            for start, operator in (("'a'", "~"), ("'a'", "+"), ("2", "*"))
        ),
    ],
)
def test_a_template_stays_in_its_sandbox(model, template):
    with pytest.raises(CheckpointError, match="stopped by the sandbox"):
        chatting(model, template)(ASK)


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if b < 0 %}"
        "{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
        "{{ f(50) }}",
    ],
)
def test_a_template_that_would_never_end_is_stopped(model, template, monkeypatch):
    monkeypatch.setattr("llmlab.models.tokenizer.chat._SLOWEST", 0.05)
    with pytest.raises(CheckpointError, match=r"tokenizer_config\.json was stopped.*seconds"):
        chatting(model, template)(ASK)


@pytest.mark.slow
def test_smollm_answers_a_question():
    model, ask = load(SMOLLM), [{"role": "user", "content": "What is the capital of France?"}]
    assert model.tokenizer.encode_chat(ask) == expected_ids(SMOLLM, ask, add_generation_prompt=True)
    answer = model.generate(ask, max_new_tokens=200)
    assert "Paris" in answer.text
    assert model.tokenizer.decode(answer.token_ids[-1:]) == "<|im_end|>"
