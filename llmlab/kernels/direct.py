"""A built-in kernel as `llmlab.kernels.get` hands it out, to be called from users' code.

A model passes a kernel only plain tensors and the options that it names. Users may pass anything.
"""

from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

from torch import Tensor

from llmlab.errors import UnsupportedError, unknown
from llmlab.kernels.contract.op import Op
from llmlab.kernels.contract.plain import NotPlainError, plain


class MissingOptionError(UnsupportedError, NotImplementedError):
    """It is a `NotImplementedError` so that the conformance check counts it as "not supported"."""


def for_direct_calls(
    fn: Callable[..., Any], op: Op, backend: str, supported: Collection[str], *, native: bool
) -> Callable[..., Any]:
    """`fn`, which now also takes an option that it lacks, as long as that changes nothing.

    It keeps the signature of `fn`, so registering it again claims no more options. A `native`
    kernel reads its tensors by address.
    """
    names = list(op.arguments)

    def readable(name: str, value: Any) -> Any:
        if not native or not isinstance(value, Tensor):
            return value
        ready = plain(value)
        if (
            op.arguments.get(name) in ("output", "next") and value.is_neg()
        ):  # it would fill only a copy
            raise NotPlainError(f"The {backend} {op.name} kernel cannot fill a negated view.")
        return ready

    @wraps(fn)
    def kernel(*args: Any, **named: Any) -> Any:
        lacking = {n: named.pop(n) for n in list(named) if n not in supported and n not in names}
        if lacking:
            _require_defaults(op, backend, lacking, args[0] if args else named.get(names[0]))
        given = [*map(readable, names, args), *args[len(names) :]]
        return fn(*given, **{name: readable(name, value) for name, value in named.items()})

    return kernel


def _require_defaults(op: Op, backend: str, options: dict[str, Any], first: Any) -> None:
    for name in options.keys() - op.options.keys():
        raise unknown(f"{op.name} option", name, op.options, "" if op.options else "It has none.")
    if needed := op.needs(options, first.dtype, first.shape[-1]):
        name = needed[0]
        raise MissingOptionError(
            f"The {backend} {op.name} kernel lacks the option {name}, so it can take only "
            f"{name}={op.options[name]!r}, and was given {options[name]!r:.40}. For such a call, "
            f'use llmlab.kernels.get("{op.name}", "eager").',
            op.name,
            f"{backend} lacks the option {name}",
        )
