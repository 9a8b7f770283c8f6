"""What a watch found, and what it covered, in words."""

from llmlab import colours, markup
from llmlab.inspect.onsets.onset import first_unabsorbed, verdict_of
from llmlab.inspect.watching.record import Log
from llmlab.inspect.wording import listed

_MOST_NAMED = 3


def verdict(log: Log) -> str:
    if not log.steps:
        return "The module has not been called"
    onsets = log.onsets
    words = verdict_of(onsets)
    if (onset := first_unabsorbed(onsets)) is not None:
        bad = log.bad_gradients.get(onset.step)
        if bad and onset.phase == "backward":
            words += f". Gradients that are not finite: {bad:,}"
    elif not onsets and log.unread:
        words = "No onset in what could be read"
    elif log.returned_mask:
        words = words if onsets else "No onset"
        words += "; the module returned -inf, but only where a mask put it"
    return words + (f"; {log.unread:,} outputs could not be read" if log.unread else "")


def scope(log: Log) -> str:
    passes = _count(log.passes["backward"], "backward pass", "es")
    updates = _count(log.passes["optimizer"], "optimiser step", "s")
    calls = _count(log.calls, "forward pass", "es")
    if log.backward:
        parts = [f"It saw {calls}, {passes} and {updates}"]
    else:
        parts = [f"It saw forward passes only, {log.calls:,} of them"]
        if unwatched := [words for words in (passes, updates) if not words.startswith("0")]:
            parts.append(f"{listed(unwatched)} ran unwatched: pass backward=True to cover them")
    if log.skipped:
        parts.append(f"A GradScaler skipped {_count(log.skipped, 'step', 's')}")
    if log.whole:
        names, more = list(log.whole)[:_MOST_NAMED], len(log.whole) - _MOST_NAMED
        names += [f"{more:,} more"] * (more > 0)
        parts.append(f"It saw only the outputs of {listed(names)}, not the ops inside")
    if log.sharded:
        parts.append("It read only this rank's shards")
    if first_unabsorbed(log.onsets) is None:
        parts.append("Finite values can still be wrong")
    return ". ".join(parts) + "."


def as_html(log: Log) -> str:
    onsets = log.onsets
    is_partial = log.unread or log.returned_mask or (log.passes.total() and not log.backward)
    mood = "bad" if first_unabsorbed(onsets) else "doubt" if onsets or is_partial else "good"
    return markup.verdict(verdict(log), colours.MOODS[mood if log.steps else "none"], scope(log))


def _count(n: int, noun: str, plural: str) -> str:
    return f"{n:,} {noun}{plural * (n != 1)}"
