"""The tokens of another engine's run, and how a verdict speaks of them."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch

from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.wording import token_words
from llmlab.models.program.events import Batch


@dataclass(frozen=True)
class TheirRun:
    engine: str
    ids: torch.Tensor
    prompt_length: int
    token_text: Callable[[int], str]

    @staticmethod
    def of(dump: Dump, token_text: Callable[[int], str]) -> "TheirRun":
        prompt_length = dump.prompt_length or dump.token_ids.shape[1]
        return TheirRun(dump.engine, dump.token_ids, prompt_length, token_text)

    @property
    def n_tokens(self) -> int:
        return self.ids.shape[1]

    @property
    def passes(self) -> list[slice]:
        """The prompt's tokens, and then each decoded one."""
        decoded = (slice(at, at + 1) for at in range(self.prompt_length, self.n_tokens))
        return [slice(0, self.prompt_length), *decoded]

    def step_of(self, token: int) -> int:
        return max(0, token - self.prompt_length + 1)

    def words(self, row: int, token: int) -> str:
        batch = Batch(0, 0, self.ids, self.ids, None, None)
        step = f"step {step}, " if (step := self.step_of(token)) else ""
        return step + token_words(batch, row, token, self.token_text)

    def quoted(self, token_id: int) -> str:
        text = self.token_text(token_id)
        return json.dumps(text, ensure_ascii=False) if text else f"the id {token_id}"
