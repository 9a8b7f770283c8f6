"""The errors that a user can cause. Each says what to do next."""

import difflib
import numbers
import operator
import sys
from collections.abc import Collection, Iterable
from typing import Any, TypeGuard


class LlmlabError(Exception):
    """Base of every error that llmlab raises for bad input."""


class CheckpointError(LlmlabError):
    """A checkpoint is missing, damaged, changed on disk or not one that llmlab implements."""


class OutOfMemoryError(LlmlabError):
    """Something does not fit on a device."""


class NodeError(LlmlabError):
    """A node of a Ray cluster has died, hangs, ran out of memory or cannot be found.

    `node` is its name. Under `llmlab.trace`, `trace` holds the passes before the failure, if there
    were any; otherwise it is `None`. The error for memory is an `OutOfMemoryError` too.
    """

    trace: Any = None

    def __init__(self, message: str, node: str = "") -> None:
        super().__init__(message)
        self.node = node


class NodeOutOfMemoryError(NodeError, OutOfMemoryError):
    """Callers catch it as either of its bases."""


class UnsupportedError(LlmlabError):
    """A device or a chosen kernel cannot run what the settings ask.

    `op` names the op, if any, and `reason` is the cause in a few words, if there is a short one.
    """

    def __init__(self, message: str, op: str | None = None, reason: str | None = None) -> None:
        super().__init__(message)
        self.op, self.reason = op, reason


class UnknownNameError(LlmlabError, KeyError):
    """A name that does not exist. It is a `KeyError` so that `in` and `.get` work on mappings."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the message in quotes


class KernelError(LlmlabError):
    """A kernel raised, changed its input, or returned the wrong shape, dtype or device.

    `shapes` are those of its tensor arguments. Under `llmlab.trace`, `trace` holds everything
    recorded before the failing call; otherwise it is `None`.
    """

    site: str
    op: str
    backend: str
    shapes: tuple[tuple[int, ...], ...]
    trace: Any = None


class NonFiniteError(LlmlabError):
    """Generation met logits that are NaN or infinite.

    `text` and `token_ids` are what had been generated in the failing `row`, and `trace_call` is
    the code that repeats the run under a trace.
    """

    step: int
    row: int
    seed: int | None
    text: str
    token_ids: list[int]
    trace_call: str


def unknown(kind: str, name: object, known: Iterable[str], advice: str = "") -> UnknownNameError:
    """The error for a misspelt name, with the nearest known one."""
    names = list(known)
    parts = [f"Unknown {kind} {name!r}."]
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    if nearest:
        parts.append(f"Did you mean {by_lower_case[nearest[0]]!r}?")
    parts.append(advice or f"Choose from: {', '.join(names)}.")
    return UnknownNameError(" ".join(parts))


def one_of(kind: str, name: object, known: Collection[str]) -> str:
    """`name`, or the error for a misspelt one."""
    if not isinstance(name, str) or name not in known:
        raise unknown(kind, name, known)
    return name


def as_int(value: Any) -> int | None:
    """An integer of Python, NumPy or PyTorch as an int. Anything else, a bool too, gives `None`."""
    try:
        number = operator.index(value)
    except (TypeError, RuntimeError):  # arrays and tensors have `__index__`, and mostly refuse it
        return None
    plain = value.item() if hasattr(value, "item") else value
    return None if isinstance(plain, bool) else number


def whole_number(name: str, value: object, minimum: int, maximum: int = 2**63 - 1) -> int:
    """`value` as an int, or an error that names the argument."""
    number = as_int(value)
    if number is None or not minimum <= number <= maximum:
        too_large = number is not None and number > maximum
        open_ended = maximum == 2**63 - 1 and not too_large
        limit = f"of at least {minimum}" if open_ended else f"from {minimum} to {maximum}"
        raise LlmlabError(f"{name} must be a whole number {limit}, not {value!r:.80}.")
    return number


def is_number(value: object) -> TypeGuard[float]:
    """Whether it is a real number that `float` takes."""
    if isinstance(value, int):
        return not isinstance(value, bool) and abs(value) <= sys.float_info.max
    return isinstance(value, numbers.Real)


def flag(name: str, value: object) -> bool:
    """`value`'s truth, or an error if it has none, as an array has not."""
    try:
        return bool(value)
    except (TypeError, ValueError, RuntimeError):
        raise LlmlabError(f"{name} must be True or False, not {value!r:.80}.") from None


def several(value: object) -> tuple[Any, ...]:
    """An argument that may be one thing or many. A string is one."""
    scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    return tuple(value) if isinstance(value, Iterable) and not scalar else (value,)
