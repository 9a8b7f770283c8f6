"""What `model.stream` returns."""

from collections.abc import Generator
from typing import Any

from llmlab.errors import NodeError
from llmlab.models.generation.run import Run, Token


class Stream(Generator[Token, None, None]):
    """A generator of a run's tokens. Unlike Python's own, it can go on after a `NodeError`."""

    def __init__(self, run: Run) -> None:
        self._run, self._tokens = run, run.tokens()

    def send(self, value: None) -> Token:
        try:
            return self._tokens.send(value)
        except NodeError:
            self._tokens = self._run.tokens()
            raise

    def throw(self, *error: Any) -> Token:
        return self._tokens.throw(*error)
