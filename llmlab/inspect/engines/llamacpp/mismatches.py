"""Where a GGUF file's metadata describes other mathematics than the reference's config."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from llmlab.inspect.engines.arithmetic import Mismatch
from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.spec import Spec

Value = float | str | None
_TOLERANCE = 1e-5  # the file's numbers are float32, and some were computed in it


class _Setting(NamedTuple):
    site: str  # the first that it affects
    what: str
    value: Value
    key: str | None = None  # part of the name of every option or metadata key that overrides it


def mismatches(
    file: Spec, reference: Spec, length: int, overridden: Collection[str]
) -> list[Mismatch]:
    """Each differing setting once, where it first matters in a run of `length` tokens.

    One that is `overridden` is not what llama.cpp runs with, so the ops are left to show it.
    """
    theirs = {(each.site, each.what): each.value for each in _settings(file, reference, length)}
    found: dict[str, Mismatch] = {}
    for site, what, right, key in _settings(reference, reference, length):
        value = theirs.get((site, what), right)
        if not _same(value, right) and not (key and any(key in name for name in overridden)):
            words = f"the file's {what} is {_shown(value)}, and the config says {_shown(right)}"
            found.setdefault(what.partition(" for pair")[0], Mismatch(site, words))
    return list(found.values())


def _settings(spec: Spec, reference: Spec, length: int) -> Iterator[_Setting]:
    """In the order of the forward pass, at sites that `reference` has."""
    yield _Setting("embed", "vocabulary size", spec.vocab_size)
    yield _Setting("embed", "hidden size", spec.d_model)
    yield _Setting("embed", "number of blocks", spec.n_blocks)
    yield _Setting("embed", "embedding scale", spec.embed_scale, "embedding_scale")
    norm = "embed_ln" if reference.embed_norm else "blocks.0.ln1"
    yield _Setting(norm, "kind of norm", spec.norm.op)
    yield _Setting(norm, "epsilon", spec.norm.eps, "epsilon")
    for index, (block, right) in enumerate(zip(spec.blocks, reference.blocks, strict=False)):
        attn, at = block.mixer, f"blocks.{index}."
        yield _Setting(f"{at}attn.q", "number of heads", attn.n_heads, "head_count")
        yield _Setting(f"{at}attn.q", "head size", attn.d_head, "key_length")
        yield _Setting(f"{at}attn.k", "number of KV heads", attn.n_kv_heads, "head_count")
        z = f"{at}attn.z"
        yield from _rotary(f"{at}attn.rot_q" if right.mixer.rotary else z, attn.rotary, length)
        yield _Setting(z, "clamp on Q, K and V", attn.clip_qkv, "clamp_kqv")
        yield _Setting(z, "attention scale", attn.scale, "attention.scale")
        yield _Setting(z, "attention soft cap", attn.softcap, "attn_logit_softcapping")
        bias = attn.alibi.bias_max if attn.alibi else None
        yield _Setting(z, "largest ALiBi bias", bias, "alibi")
        # A window that is longer than the run hides no key.
        window = attn.window if attn.window and attn.window < length else None
        yield _Setting(z, "sliding window", window, "sliding_window")
        order = "parallel" if block.parallel else "sequential"
        site = f"{at}mlp.pre" if right.shared_norm else f"{at}ln2"
        yield _Setting(site, "order of attention and MLP", order, "use_parallel_residual")
        yield _Setting(f"{at}mlp.pre", "MLP width", block.feed_forward.width)
    step = spec.logit_softcap or spec.logit_scale
    yield _Setting("logits", "logit scale or cap", step, "final_logit_softcapping")


def _rotary(site: str, rotary: Rotary | None, length: int) -> Iterator[_Setting]:
    dims = rotary.dims if rotary else None
    yield _Setting(site, "number of rotary dimensions", dims, "dimension_count")
    if rotary is None:
        return
    yield _Setting(site, "rotary base", rotary.base, "freq_base")
    long = rotary.threshold is not None and length > rotary.threshold
    divisors = (long and rotary.long_divisors) or rotary.divisors or [1.0] * (rotary.dims // 2)
    for pair, divisor in enumerate(divisors):
        yield _Setting(site, f"rotary scaling for pair {pair}", divisor, "scal")
    yield _Setting(site, "rotary amplitude", rotary.amplitude, "scal")


def _same(a: Value, b: Value) -> bool:
    if isinstance(a, float) and isinstance(b, float | int):
        return math.isclose(a, b, rel_tol=_TOLERANCE)
    return a == b


def _shown(value: Value) -> str:
    if isinstance(value, int | float):
        return f"{value:,.0f}" if value == round(value) else f"{value:,.7g}"
    return value or "none"
