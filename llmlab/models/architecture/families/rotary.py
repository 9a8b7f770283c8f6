"""Rotary positions and their scaling, as transformers 4 and 5 spell them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from llmlab.kernels.positions import Rotary
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families.common import FULL, SLIDING
from llmlab.models.architecture.spec import Spec

TRAINED = "original_max_position_embeddings"


class Positions(NamedTuple):
    rotary: Rotary
    context: int | None  # scaling can reach past max_position_embeddings


def options_of(config: Config) -> Config:
    """A non-empty `rope_scaling` replaces `rope_parameters` whole, as it does in transformers."""
    return config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )


def for_text(config: Config) -> Config:
    """Without the sections of multimodal positions, whose three axes are all the same for text."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    return config.overriding(**{key: options_of(config).overriding(mrope_section=None).values})


def options_by_layer_type(config: Config) -> tuple[Config, Config]:
    """For the blocks without a window, and for those with one. `rope_scaling` is for the first."""
    config.size("sliding_window")  # without one, no block would be of the second type
    by_type = config.section("rope_parameters")
    for key in by_type.values.keys() - {FULL, SLIDING}:
        raise by_type.error(key, f"must be under {FULL} or {SLIDING}. Move it")
    full, scaling = by_type.section(FULL), config.section("rope_scaling")
    if scaling.values:
        kept = {k: v for k, v in full.values.items() if k not in ("rope_type", "type")}
        full = scaling.defaulting(**kept)
    return full, by_type.section(SLIDING)


def with_windows(spec: Spec, windows: list[int | None], config: Config, options: Config) -> Spec:
    """`spec` with these windows, and with rotary positions of their own in the windowed blocks."""
    attention = spec.attentions[0]
    own = read(config, attention.d_head, options=options).rotary
    return spec.with_mixers(
        window=windows, rotary=[own if w else attention.rotary for w in windows]
    )


def interleaved(spec: Spec) -> Rotary:
    """Its rotary positions, with neighbouring channels as the pairs."""
    found = spec.attentions[0].rotary
    assert found is not None
    return replace(found, interleaved=True)


def read(
    config: Config, d_head: int, *, share: float | None = None, options: Config | None = None
) -> Positions:
    """Half-split rotary. `share` is the default part that rotates; `None` allows only all of it."""
    options = options or options_of(config)
    for key in ("mrope_section", "short_mscale", "long_mscale", "alpha", "llama_4_scaling_beta"):
        options.only(key)
    for key, value in options.values.items():
        if isinstance(value, dict):
            raise options.error(key, "sets rotary by layer type, which this family does not have")
    key = "type" if options.values.get("rope_type") is None else "rope_type"
    kind = options.choice(key, ("default", *_SCALINGS), default="default")
    if share is None:
        config.only("partial_rotary_factor", 1)
        options.only("partial_rotary_factor", 1)
    base = config.positive("rope_theta", "rotary_emb_base", default=10_000.0)
    share = config.number("partial_rotary_factor", "rotary_pct", default=share or 1.0)
    dims = int(d_head * options.number("partial_rotary_factor", default=share))
    if dims % 2 or not 0 < dims <= d_head:
        given = [key for key in ("rotary_pct", "partial_rotary_factor") if key in config.values]
        raise config.error(
            given[0] if given else "rope_parameters",
            f"rotates {dims} of a head's {d_head} dimensions; that must be an even number of them",
        )
    plain = Rotary(dims, options.positive("rope_theta", default=base))
    context = config.size("max_position_embeddings", default=2048)

    if kind == "default":
        if options.values.get(key) is None:  # a factor of no kind would be lost
            options.only("factor", 1)
        return Positions(plain, context)
    trained = config.size(TRAINED, default=options.size(TRAINED, default=context, least=2), least=2)
    return _SCALINGS[kind](plain, options, trained, context)


def _linear(plain: Rotary, options: Config, trained: int, context: int) -> Positions:
    factor = options.positive("factor")
    # Some configs state the length before scaling, and some the length after.
    reach = max(context, int(context * factor))
    return Positions(replace(plain, divisors=(factor,) * (plain.dims // 2)), reach)


def _dynamic(plain: Rotary, options: Config, trained: int, context: int) -> Positions:
    factor = options.positive("factor")
    return Positions(replace(plain, threshold=context, dynamic_factor=factor), None)


def _llama3(plain: Rotary, options: Config, trained: int, context: int) -> Positions:
    """Pairs that turned fewer than `low` times in training are slowed, and past `high` kept."""
    low, high = options.positive("low_freq_factor"), options.positive("high_freq_factor")
    if high < low:
        raise options.error("high_freq_factor", "must be at least low_freq_factor")
    turns = [trained / math.tau / plain.base ** (i / plain.dims) for i in range(0, plain.dims, 2)]
    slowed = [1 - _ramp(each, low, high) for each in turns]
    return Positions(replace(plain, divisors=_blend(slowed, options.positive("factor"))), context)


def _yarn(plain: Rotary, options: Config, trained: int, context: int) -> Positions:
    """As `llama3`, but the blend is linear in a pair's index, and the tables are amplified."""
    if plain.base <= 1:
        raise options.overriding(rope_theta=plain.base).error("rope_theta", "must be above 1")
    factor = options.positive("factor", default=context / trained)

    def pair_that_turns(key: str, default: int) -> float:
        turns = options.number(key, default=0) or default
        return plain.dims / 2 * math.log(trained / math.tau / turns, plain.base)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if options.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, plain.dims - 1)
    slowed = [_ramp(pair, first, last) for pair in range(plain.dims // 2)]

    growth = 0.1 * math.log(max(factor, 1))
    above, below = (options.number(key, default=0) for key in ("mscale", "mscale_all_dim"))
    amplitude = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    amplitude = options.positive("attention_factor", default=amplitude)
    rotary = replace(plain, divisors=_blend(slowed, factor), amplitude=amplitude)
    return Positions(rotary, max(context, int(trained * factor)))


def _longrope(plain: Rotary, options: Config, trained: int, context: int) -> Positions:
    factor = options.positive("factor", default=context / trained)
    amplitude = math.sqrt(1 + math.log(max(factor, 1), max(trained, 2)))
    rotary = replace(
        plain,
        divisors=options.positives("short_factor", plain.dims // 2),
        long_divisors=options.positives("long_factor", plain.dims // 2),
        threshold=trained,
        amplitude=options.positive("attention_factor", default=amplitude),
    )
    return Positions(rotary, max(context, int(trained * factor)))


def _ramp(x: float, start: float, end: float) -> float:
    """0 up to `start`, and 1 from `end` on."""
    return float(x > start) if start == end else min(max((x - start) / (end - start), 0), 1)


def _blend(slowed: list[float], factor: float) -> tuple[float, ...]:
    """The divisors that slow each share of a frequency by `factor`, and keep the rest."""
    return tuple(1 / (1 - share + share / factor) for share in slowed)


_SCALINGS: dict[str, Callable[[Rotary, Config, int, int], Positions]] = {
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
