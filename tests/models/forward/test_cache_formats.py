"""`model.cast_cache`: what a KV cache holds, what attention sees of it, and its bytes."""

import gguf
import numpy as np
import pytest
import torch

import llmlab
from llmlab.models.forward.cache_formats import encoded, head_bytes, rounded
from llmlab.models.forward.state import KVCache
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import engine_of, start_run
from llmlab.models.planning.needs import unit_needs
from tests.support import assert_logits_match, plant, random_ids, tiny

PACKED = ["fp8", "q8_0", "q4_0"]


@pytest.mark.parametrize("d_head", [1, 16, 24, 33, 64, 80])
@pytest.mark.parametrize("format", ["q8_0", "q4_0"])
def test_the_values_are_the_gguf_packages_for_a_head_filled_with_zeros(format, d_head):
    torch.manual_seed(0)
    x = torch.randn(2, 40, 3, d_head).transpose(1, 2) * 10.0 ** torch.randint(-8, 4, (2, 3, 40, 1))
    x[0, 0, 0] = 0
    x[0, 1] = torch.randint(-254, 255, (40, d_head)) / 2  # ties, in the codes and for the largest
    x[0, 1, :, 0] = 127
    kind = gguf.GGMLQuantizationType[format.upper()]
    filled = np.pad(x.numpy(), [(0, 0)] * 3 + [(0, -d_head % 32)])
    expected = gguf.dequantize(gguf.quantize(filled, kind), kind)[..., :d_head]
    assert torch.equal(rounded(x, format), torch.from_numpy(expected))
    assert encoded(x, format).shape[-1] == head_bytes(format, d_head)
    if d_head % 32 == 0:
        assert encoded(x, format).nbytes == gguf.quantize(filled, kind).nbytes


def test_fp8_has_no_scale_and_saturates():
    x = torch.tensor([0.0, 1.06, -0.3, 448.0, 1e4, -1e9, 1e-4])
    assert rounded(x, "fp8").tolist() == [0.0, 1.0, -0.3125, 448.0, 448.0, -448.0, 0.0]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("format", [*PACKED, "float16"])
def test_no_format_makes_a_value_finite(format, bad):
    torch.manual_seed(0)
    x = torch.randn(40, 40)
    x.diagonal().fill_(bad)
    assert not rounded(x, format).diagonal().isfinite().any()


def started(model, prompt, n_tokens=6):
    run = start_run(model, prompt, n_tokens, Sampling(stop_at_eos=False))
    return run, run.tokens()


def held(run):
    """The slots in use of each cache that has dropped nothing."""
    return {
        (block, name): buffer[:, :, :, : cache.length].clone()
        for block, cache in run.states.items()
        for name, buffer in cache.tensors.items()
    }


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize("format", [*PACKED, "bfloat16"])
def test_a_prompts_attention_sees_the_rounded_keys_and_values(format):
    model, ids = tiny(), random_ids(2, 9)
    exact = model(ids)
    with model.hook(["blocks.1.attn.rot_k", "blocks.1.attn.v"], lambda x, _: rounded(x, format)):
        expected = model(ids)
    model.cast_cache(format, 1)
    assert_logits_match(model(ids), expected)
    assert (model(ids) - exact).abs().max() > 1e-3
    model.cast_cache(None)
    assert torch.equal(model(ids), exact)


@pytest.mark.parametrize(
    ("layout", "format"),
    [
        *(("llama", format) for format in [*PACKED, "float16"]),
        *(("gemma3_text", "q4_0"), ("bloom", "fp8"), ("deepseek_v3", "q4_0")),
        *(("gemma4", "fp8"), ("lfm2_moe", "q4_0")),
    ],
)
def test_cached_equals_recomputed_and_takes_the_planned_bytes(layout, format):
    model, prompts, seen = tiny(layout), [random_ids(1, n, seed=n)[0].tolist() for n in (11, 4)], []
    model.cast_cache(format)
    engine, (run, tokens) = engine_of(model), started(model, prompts, 14)
    with model.hook("logits", lambda x, _: seen.append(x[:, -1].clone())):
        allocated, *_ = (engine.cache_bytes() for _ in tokens)
    for row, (prompt, new) in enumerate(zip(prompts, run.generations(), strict=True)):
        whole = model(prompt + list(new.token_ids[:-1]))[0, len(prompt) - 1 :]
        assert_logits_match(torch.stack(seen)[:, row], whole)
    sizes = engine.spec, engine.store.params, model.settings, run.cache_limit, 2
    planned = [need.cache for need in unit_needs(*sizes, fused=True)]
    assert planned == [allocated[unit] for unit in model.placement]


def test_a_cache_is_converted_in_mid_generation_and_a_move_changes_no_bit():
    model, sim = tiny(), llmlab.SimulatedDevice("sim", "64MiB")
    run, tokens = started(model, random_ids(1, 7))
    next(tokens), next(tokens)
    before = held(run)
    model.cast_cache("q4_0", "1-")
    packed = held(run)
    assert torch.equal(packed[0, "kv"], before[0, "kv"])
    assert torch.equal(packed[2, "q4_0"], encoded(before[2, "kv"], "q4_0"))
    weights = engine_of(model).weight_bytes(engine_of(model).program.units.values())
    assert model.place({2: sim}).bytes == sim.used == weights[2] + 2 * 2 * run.cache_limit * 10
    model.cast("float16", 2)
    assert same(held(run), packed)
    model.cast_cache(None)
    assert torch.equal(held(run)[2, "kv"], rounded(before[2, "kv"], "q4_0").half())
    assert len(list(tokens)) == 4


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_failed_change_loses_nothing(monkeypatch, error):
    model = tiny()
    run, tokens = started(model, random_ids(1, 7))
    next(tokens)
    before, settings, move = held(run), model.settings, KVCache.move

    def failing(cache, memory, format=None):
        if format and cache is run.states[2]:
            raise error
        move(cache, memory, format)

    monkeypatch.setattr(KVCache, "move", failing)
    with pytest.raises((KeyboardInterrupt, llmlab.OutOfMemoryError)):
        model.cast_cache("q4_0")
    assert model.settings == settings
    assert same(held(run), before)


def test_a_hooks_change_takes_effect_at_the_next_pass():
    plain, hooked = tiny(), tiny()
    run, tokens = started(plain, random_ids(1, 7))
    next(tokens)
    plain.cast_cache("q8_0")
    next(tokens)
    other, more = started(hooked, random_ids(1, 7))
    with hooked.hook("blocks.1.resid_post", lambda x, _: hooked.cast_cache("q8_0")):
        next(more)
    next(more)
    assert same(held(other), held(run))


@pytest.mark.parametrize("format", PACKED)
def test_an_infinite_value_still_stops_a_generation(format):
    model = tiny()
    model.cast_cache(format)
    infinite = model.hook("blocks.1.attn.v", plant((0, 0, 2, 3), torch.inf))
    with infinite, pytest.raises(llmlab.NonFiniteError):
        model.generate(random_ids(1, 7))


def test_only_blocks_with_a_kv_cache_take_a_format():
    model = tiny("lfm2_moe")
    model.cast_cache("fp8")
    blocks = [unit for unit in model.placement if isinstance(unit, int)]
    attending = [block for block in blocks if f"blocks.{block}.attn.z" in model.sites]
    assert [unit for unit, name in model.settings.caches.items() if name] == attending
    recurrent = next(block for block in blocks if block not in attending)
    for selector in (recurrent, "embed,head"):
        with pytest.raises(llmlab.LlmlabError, match=r"has a KV cache\. Those that do are"):
            model.cast_cache("q8_0", selector)
    with pytest.raises(llmlab.LlmlabError, match="cache format"):
        model.cast_cache("q4_k")
