"""A user's function on its way to a node: a hook or a kernel."""

import hashlib
import pickle
import warnings
from collections.abc import Callable
from typing import Any

from llmlab.errors import LlmlabError
from llmlab.nodes import here, imports
from llmlab.nodes.travel import Contents, Twinned

_used: set["Code"] = set()  # on a node: since the latest `warn_of_changes`


class Code(Twinned):
    """The function goes with all the variables that it reads, and again when one has changed.

    One that cannot be sent is an error only on a node that has to run it.
    """

    _loaded: tuple[int, Callable[..., Any]] | None = None  # with the generation of its imports

    def __init__(self, fn: Callable[..., Any], what: str) -> None:
        self._original, self._what, self._watched = fn, what, True

    def stamp(self) -> object:
        try:
            self._pickled, self._problem = _pickled(self._original), ""
        except Exception as error:  # pickling runs the user's own `__reduce__`
            self._pickled, self._problem = b"", f"{type(error).__name__}: {error}"
        return hashlib.sha256(self._pickled).digest()

    def twin_contents(self) -> Contents:
        return {name: value for name, value in vars(self).items() if name != "_original"}

    def become_twin(self, contents: Contents) -> None:
        vars(self).clear()
        vars(self).update(contents)

    def load(self) -> Callable[..., Any]:
        """On a node."""
        if self._loaded is None or self._loaded[0] != imports.generation:
            self._loaded = imports.generation, self._unpickled()
        return self._loaded[1]

    def _unpickled(self) -> Callable[..., Any]:
        if self._problem:
            raise LlmlabError(
                f"{self._what} cannot be sent there, since it uses something that cannot be "
                f"pickled ({self._problem}). Let it use only tensors, plain values and functions, "
                "and not the model itself."
            )
        try:
            with here.patiently(), imports.noticing(self._what):  # it may import large libraries
                fn: Callable[..., Any] = pickle.loads(self._pickled)
        except Exception as error:
            raise LlmlabError(
                f"{self._what} cannot be loaded there ({type(error).__name__}: {error}). Install "
                "the packages that it uses on that node."
            ) from None
        self._as_loaded = _pickled(fn)
        return fn

    def __call__(self, *args: Any, **options: Any) -> Any:
        fn = self.load()
        if self._watched:
            _used.add(self)
        here.beat()
        with imports.noticing(self._what):
            return fn(*args, **options)

    def warn_if_changed(self) -> None:
        """A hook that collects values in a list would otherwise leave the user's list empty."""
        try:
            changed = _pickled(self.load()) != self._as_loaded
        except Exception:  # it has stored something that it did not come with
            changed = True
        if changed:
            self._watched = False
            warnings.warn(
                f"{self._what} changed a variable that it brought along. It runs on a copy, so "
                "nothing else sees that, and setting the variable back in the notebook does not "
                "reach it. To get values back, use llmlab.trace(model, prompt, keep=sites).",
                stacklevel=1,
            )


def warn_of_changes() -> None:
    while _used:
        _used.pop().warn_if_changed()


def _pickled(fn: Callable[..., Any]) -> bytes:
    from llmlab.nodes.code_pickling import pickled_code

    return pickled_code(fn)
