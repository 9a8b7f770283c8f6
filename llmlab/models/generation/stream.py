"""What `model.stream` returns."""

from collections.abc import Generator
from typing import Any

from llmlab.models.generation.run import Run, Token


class Stream(Generator[Token, None, None]):
    """A generator of a run's tokens. Unlike Python's own, it can go on after a `NodeError`."""

    def __init__(self, run: Run) -> None:
        self._run, self._tokens, self._open = run, run.tokens(), True

    def send(self, value: None) -> Token:
        try:
            return self._tokens.send(value)
        except BaseException:
            if self._open and self._run.can_go_on:
                self._tokens = self._run.tokens()
            raise

    def throw(self, *error: Any) -> Token:
        self._open = False
        return self._tokens.throw(*error)
