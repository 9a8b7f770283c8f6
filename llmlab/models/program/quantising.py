"""The settings that say which matrices are packed in which format, and what a KV cache holds."""

from llmlab.dtypes import DTYPES, dtype_name, parse_dtype
from llmlab.errors import LlmlabError, unknown
from llmlab.kernels.formats import packable

# A glob of tensors' names, and their format. None is the checkpoint's own. A later rule wins.
Rule = tuple[str, str | None]
Rules = tuple[Rule, ...]
CACHE_FORMATS = ("fp8", "q8_0", "q4_0")  # besides the dtypes


def with_rule(rules: Rules, tensors: object, format: object) -> Rules:
    """Rules that no longer make a difference are dropped, so that undoing one leaves none."""
    if not isinstance(tensors, str) or not tensors.strip():
        raise LlmlabError(
            f'tensors must be a glob of names in model.weights, such as "*.down_proj.*", not '
            f"{tensors!r:.80}."
        )
    rule = tensors.strip(), None if format is None else packable(format).name
    kept = [*(each for each in rules if rule[0] not in ("*", each[0])), rule]
    while kept and kept[0][1] is None:
        del kept[0]
    return tuple(kept)


def parse_rules(listed: object) -> Rules:
    """From JSON."""
    if not isinstance(listed, list) or any(type(r) is not list or len(r) != 2 for r in listed):
        raise LlmlabError(f"A unit's formats must be pairs of glob and format, not {listed!r:.80}.")
    rules: Rules = ()
    for tensors, format in listed:
        rules = with_rule(rules, tensors, format)
    return rules


def parse_cache_format(format: object) -> str | None:
    if format is None:
        return None
    if isinstance(format, str) and format.strip().lower() in CACHE_FORMATS:
        return format.strip().lower()
    try:
        return dtype_name(parse_dtype(format))
    except LlmlabError:
        raise unknown("cache format", format, [*DTYPES, *CACHE_FORMATS]) from None
