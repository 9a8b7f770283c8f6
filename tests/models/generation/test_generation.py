import json

import pytest
import tokenizers
import torch

import llmlab
from llmlab import LlmlabError, NonFiniteError
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import start_run
from llmlab.models.tokenizer import TextStream, Tokenizer
from llmlab.models.tokenizer.files import read_tokenizer_json
from tests.support import assert_logits_match, layouts_with, load, random_ids, tiny

EOS = 256
PROMPTS = ["a", "a longer prompt", "middle"]


def forcing(*rows):
    """A hook on the logits that makes each row generate the given ids."""
    steps = iter(zip(*rows, strict=True))

    def hook(logits, site):
        logits[range(len(rows)), -1, next(steps)] = 1e4

    return hook


@pytest.mark.parametrize(("layout", "backend"), layouts_with("eager", "sdpa", "numba"))
class TestEveryLayout:
    def test_cached_equals_recomputed(self, layout, backend):
        model, ids = tiny(layout, kernels=backend), random_ids(1, 250)
        run = llmlab.trace(model, ids, max_new_tokens=9, keep="logits", stop_at_eos=False)
        assert_logits_match(
            run["logits"], model(torch.cat([ids, torch.tensor([run.token_ids[:-1]])], 1))
        )

    def test_padded_equals_alone(self, layout, backend):
        model = tiny(layout, kernels=backend)
        options = {"max_new_tokens": 4, "keep": "logits", "stop_at_eos": False}
        together = llmlab.trace(model, PROMPTS, **options)
        for row, prompt in enumerate(PROMPTS):
            alone = llmlab.trace(model, prompt, **options)
            assert_logits_match(together["logits"][row, -len(prompt) - 3 :], alone["logits"][0])
            assert together.token_ids[row] == alone.token_ids


def test_the_cache_grows_by_doubling_and_keeps_its_contents():
    model, buffers = tiny(), []
    with start_run(model, "abc", 600, Sampling(stop_at_eos=False)) as run:
        for step in run.steps(run.forward):
            logits, buffer = step.logits, run.states[0].tensors["kv"]
            if not buffers or buffers[-1] is not buffer:
                buffers.append(buffer)
    assert [buffer.shape[3] for buffer in buffers] == [256, 514, 603]
    ids = torch.tensor([[*b"abc", *run.generations()[0].token_ids[:-1]]])
    assert_logits_match(logits[:, -1], model(ids)[:, -1])


@pytest.mark.parametrize("backend", ["eager", "sdpa", "numba"])
def test_unused_cache_slots_are_never_read(backend):
    model = tiny(kernels=backend)
    expected = model.generate(PROMPTS, max_new_tokens=8, stop_at_eos=False)
    with start_run(model, PROMPTS, 8, Sampling(stop_at_eos=False)) as run:
        for _ in run.steps(run.forward):
            for cache in run.states.values():
                free = cache.tensors["kv"][:, :, :, cache.length :]
                assert free.numel()
                free.fill_(torch.nan)
    assert run.generations() == expected


def test_sampling_is_seeded_and_reports_its_seed(model):
    state = torch.get_rng_state()
    first = model.generate("hi", temperature=1.0)
    assert model.generate("hi", temperature=1.0, seed=first.seed) == first
    one, two = (model.generate("hi", temperature=1.0, seed=seed) for seed in (1, 2))
    assert one.token_ids != two.token_ids
    assert torch.equal(state, torch.get_rng_state())


def test_each_row_samples_as_it_would_alone(model):
    batch = model.generate(["hi", "other", "hi"], temperature=1.0, seed=5, max_new_tokens=8)
    assert [generation.seed for generation in batch] == [5, 5, 6]
    for prompt, generation in zip(["hi", "other", "hi"], batch, strict=True):
        assert (
            model.generate(prompt, temperature=1.0, seed=generation.seed, max_new_tokens=8)
            == generation
        )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"temperature": 1}, [0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0.5}, [0.0616, 0.6849, 0.0068, 0.2466]),
        ({"temperature": 1, "top_k": 2}, [0, 0.625, 0, 0.375]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.81}, [0.158, 0.526, 0, 0.316]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0]),
    ],
)
def test_the_sampled_distribution(options, expected):
    logits, generator = torch.tensor([0.15, 0.5, 0.05, 0.3]).log(), torch.Generator().manual_seed(0)
    picks = [Sampling(**options).pick(logits, generator) for _ in range(4000)]
    shares = [picks.count(token) / len(picks) for token in range(4)]
    assert shares == pytest.approx(expected, abs=0.025)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


@pytest.mark.parametrize("temperature", [1e-4, 1e-60])
def test_a_tiny_temperature_does_not_overflow_float16_logits(half, temperature):
    with half.hook("logits", lambda x, site: x * 1000):
        greedy = half.generate("hi", max_new_tokens=8)
        assert (
            half.generate("hi", max_new_tokens=8, temperature=temperature).token_ids
            == greedy.token_ids
        )


def test_a_stream_never_splits_a_character(model):
    data = "é香🍌!".encode()
    with model.hook("logits", forcing(data)):
        tokens = list(model.stream("x", max_new_tokens=len(data)))
    assert [token.token_id for token in tokens] == list(data)
    assert [token.text for token in tokens] == ["", "é", "", "", "香", "", "", "", "🍌", "!"]


@pytest.mark.parametrize("seed", range(5))
def test_a_stream_joins_to_the_decoded_text_even_of_broken_bytes(model, seed):
    options = {"temperature": 2.0, "seed": seed, "stop_at_eos": False}
    whole = model.generate("é", **options)
    assert whole.text == model.tokenizer.decode(whole.token_ids)
    assert "".join(token.text for token in model.stream("é", **options)) == whole.text


def test_the_first_token_keeps_its_leading_space(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}))
    inner.decoder = tokenizers.decoders.Metaspace()
    inner.save(str(tmp_path / "tokenizer.json"))
    stream = TextStream(Tokenizer(read_tokenizer_json(tmp_path / "tokenizer.json")), [0])
    assert [stream.push(1), stream.push(0)] == [" b", " a"]


def test_each_row_stops_at_its_own_end_of_text(model):
    rows = [[65, EOS, 66, 66, 66], [67, 68, 69, EOS, 70]]
    with model.hook("logits", forcing(*rows)):
        first, second = model.generate(["x", "yy"], max_new_tokens=5)
    assert (first.text, first.token_ids, second.text) == ("A", [65, EOS], "CDE")
    with model.hook("logits", forcing(rows[0])):
        assert model.generate("x", max_new_tokens=5, stop_at_eos=False).text == "A<|endoftext|>BBB"


def test_end_tokens_come_from_the_generation_config(model):
    (model.path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 66]}))
    again = load(model.path)
    with again.hook("logits", forcing(b"ABC")):
        assert again.generate("x", max_new_tokens=3).text == "A"


@pytest.mark.parametrize("prompt", ['a "b"', torch.tensor([[1, 2]])])
def test_non_finite_logits_give_the_call_that_repeats_the_run(model, prompt):
    options = {"temperature": 0.9, "top_k": 50, "seed": 11, "stop_at_eos": False}
    healthy = model.generate(prompt, max_new_tokens=3, **options)
    embedding = model.weights["model.embed_tokens.weight"]
    embedding[healthy.token_ids[2]] = torch.nan
    model.weights["model.embed_tokens.weight"] = embedding
    with pytest.raises(NonFiniteError) as caught:
        model.generate(prompt, **options)
    error = caught.value
    assert (error.step, error.seed, error.text) == (3, 11, healthy.text)
    assert error.trace_call in str(error)
    run = eval(error.trace_call, {"llmlab": llmlab, "model": model, "torch": torch})
    assert (run.onset.step, run.token_ids) == (3, healthy.token_ids)


def test_a_run_may_fill_the_context_exactly():
    model = tiny("gpt2")
    assert len(model.generate("x" * 2047, max_new_tokens=2, stop_at_eos=False).token_ids) == 2
    assert model.generate("x", max_new_tokens=0).token_ids == []


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (["a", ""], {}, "Prompt 1 .* empty"),
        (torch.zeros(1, 0, dtype=torch.long), {}, "empty"),
        (torch.tensor([[257]]), {}, "257 is out of range"),
        (torch.tensor([[3, -1]]), {}, "-1 is out of range"),
        (torch.tensor([1, 2]), {}, r"ids\[None\]"),
        (torch.ones(1, 2), {}, "integer tensor"),
        (None, {}, "A prompt is"),
        ("\ud800", {}, "Unicode"),
        ("x" * 2049, {}, "2049 tokens.*2048"),
        ("x" * 2040, {"max_new_tokens": 10}, "max_new_tokens=9"),
        ("x", {"max_new_tokens": -1}, "max_new_tokens"),
        ("x", {"max_new_tokens": 2.0}, "max_new_tokens"),
        ("x", {"temperature": -1}, "temperature"),
        ("x", {"temperature": float("nan")}, "temperature"),
        ("x", {"top_k": 0}, "top_k"),
        ("x", {"top_p": 1.5}, "top_p"),
        ("x", {"seed": "1"}, "seed"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_bad_input_is_refused_at_the_call(model, prompt, options, words):
    expected = model("hi")
    for call in (model.generate, model.stream, lambda *a, **k: llmlab.trace(model, *a, **k)):
        with pytest.raises(LlmlabError, match=words):
            call(prompt, **options)
    assert torch.equal(model("hi"), expected)


def test_a_stream_crosses_into_and_out_of_inference_mode(model):
    stream = model.stream("hi", max_new_tokens=3)
    with torch.inference_mode():
        first = next(stream)
        model.place("disk")
        model.place("cpu")
    assert [t.token_id for t in (first, *stream)] == model.generate(
        "hi", max_new_tokens=3
    ).token_ids


@pytest.mark.parametrize("ambient", [lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
@pytest.mark.parametrize("layout", ["llama", "bloom"])
def test_torchs_ambient_modes_change_nothing(layout, ambient):
    def run():
        model = tiny(layout, placement={"embed,1": "disk"}, kernels="eager")
        return llmlab.trace(model, PROMPTS, max_new_tokens=2, temperature=1, seed=0, keep="logits")[
            "logits"
        ]

    expected = run()
    with ambient():
        logits = run()
    assert torch.equal(logits, expected)


def test_a_failure_after_a_change_says_that_a_trace_will_not_repeat_it(model):
    stream = model.stream("hi")
    next(stream)
    model.cast("float16")
    with (
        model.hook("logits", lambda x, site: x / 0),
        pytest.raises(NonFiniteError, match=r"changed at the steps \[1\]"),
    ):
        next(stream)


def test_a_leading_space_survives_a_prompt_that_ends_in_fallback_bytes(tmp_path):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}
    inner, d = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])), tokenizers.decoders
    inner.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)])
    inner.save(str(tmp_path / "tokenizer.json"))
    assert (
        TextStream(
            Tokenizer(read_tokenizer_json(tmp_path / "tokenizer.json")), list("香蕉蕉".encode())
        ).push(256)
        == " a"
    )
