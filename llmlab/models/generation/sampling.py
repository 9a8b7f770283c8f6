"""Picks the next token, in float32 on the CPU, without touching PyTorch's global generator."""

import math
import secrets
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from llmlab.errors import LlmlabError, flag, is_number, whole_number


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop_at_eos: bool = True
    repetition_penalty: float | None = None

    def checked(self) -> "Sampling":
        """The same as plain numbers, with a seed drawn if sampling needs one."""
        if not is_number(self.temperature) or not 0 <= self.temperature < math.inf:
            raise LlmlabError(f"temperature must be 0 (greedy) or more, not {self.temperature!r}.")
        if self.top_p is not None and not (is_number(self.top_p) and 0 < self.top_p <= 1):
            raise LlmlabError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        penalty = self.repetition_penalty
        if penalty is not None and not (is_number(penalty) and 0 < penalty < math.inf):
            raise LlmlabError(f"repetition_penalty must be above 0, not {penalty!r}.")
        seed = None if self.seed is None else whole_number("seed", self.seed, 0)
        if seed is None and self.temperature:
            seed = secrets.randbelow(2**31)
        return Sampling(
            float(self.temperature),
            None if self.top_k is None else whole_number("top_k", self.top_k, 1),
            None if self.top_p is None else float(self.top_p),
            seed,
            flag("stop_at_eos", self.stop_at_eos),
            None if penalty is None else float(penalty),
        )

    def row_seeds(self, rows: list[list[int]]) -> list[int | None]:
        """Each prompt samples as it would alone. Repeats of one prompt count up from the seed."""
        seen: Counter[tuple[int, ...]] = Counter()
        seeds: list[int | None] = []
        for row in map(tuple, rows):
            seeds.append(None if self.seed is None else self.seed + seen[row])
            seen[row] += 1
        return seeds

    def penalise(self, logits: Tensor, seen: Iterable[int]) -> None:
        """Lower, in place, the logits `[vocab]` of the tokens in a row so far, prompt included."""
        if (penalty := self.repetition_penalty) is not None:
            ids = torch.tensor(list(set(seen)), device="cpu")
            old = logits[ids]
            # An extreme penalty can leave float32's range, and `pick` needs finite logits.
            logits[ids] = torch.where(old < 0, old * penalty, old / penalty).nan_to_num()

    def pick(self, logits: Tensor, generator: torch.Generator) -> int:
        """One token from finite float32 logits `[vocab]`."""
        if self.temperature == 0:
            return int(logits.detach().numpy().argmax())  # several times faster than PyTorch's
        # With the largest at zero, no temperature can overflow.
        scaled = (logits - logits.max()) / max(self.temperature, torch.finfo(torch.float32).tiny)
        ids = torch.arange(len(scaled), device="cpu")
        if self.top_k is not None or self.top_p is not None:
            scaled, ids = scaled.topk(min(self.top_k or len(scaled), len(scaled)))
        probabilities = scaled.softmax(-1)
        if self.top_p is not None and self.top_p < 1:
            probabilities[1:][probabilities.cumsum(-1)[:-1] >= self.top_p] = 0
        return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
