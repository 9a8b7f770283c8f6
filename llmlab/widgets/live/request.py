"""What to run: the prompt, the length and the sampling."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from llmlab.errors import LlmlabError, whole_number
from llmlab.inspect.tracing.tracing import USUAL_LENGTH, USUAL_PROMPT
from llmlab.models.generation.sampling import Sampling
from llmlab.models.model import Model

_IDS = "1 2 3 4 5 6 7 8"
_NUMBERS = {"max_new_tokens": int, "temperature": float, "top_k": int, "top_p": float, "seed": int}

LABELS = {
    "max_new_tokens": "New tokens",
    "temperature": "Temperature",
    "top_k": "Top-k",
    "top_p": "Top-p",
    "seed": "Seed",
}


@dataclass(frozen=True)
class Request:
    text: str
    max_new_tokens: int = USUAL_LENGTH
    sampling: Sampling = field(default_factory=Sampling)

    @staticmethod
    def default(model: Model) -> "Request":
        return Request(_IDS if model.tokenizer is None else USUAL_PROMPT)

    def prompt(self, model: Model) -> str | Tensor:
        if model.tokenizer is not None:
            return self.text
        if not re.fullmatch(r"[\s,\[]*([0-9]{1,9}\b[\s,\]]*)+", self.text):
            raise LlmlabError(f'This model has no tokenizer. Give token ids, such as "{_IDS}".')
        return torch.tensor([list(map(int, re.findall("[0-9]+", self.text)))], device="cpu")

    def fields(self) -> dict[str, str]:
        """The numbers, as a form shows them."""
        values = {**vars(self.sampling), "max_new_tokens": self.max_new_tokens}
        return {n: "" if values[n] is None else str(values[n]).removesuffix(".0") for n in _NUMBERS}

    def with_fields(self, typed: Mapping[str, str]) -> "Request":
        values: dict[str, Any] = {}
        for name, text in (self.fields() | dict(typed)).items():
            try:
                values[name] = _NUMBERS[name](text) if text.strip() else None
            except ValueError:
                kind = "whole number" if _NUMBERS[name] is int else "number"
                raise LlmlabError(f"{name} must be a {kind}, not {text!r:.40}.") from None
        length = whole_number("max_new_tokens", values.pop("max_new_tokens") or 0, 0)
        sampling = Sampling(values.pop("temperature") or 0.0, **values)
        sampling.checked()
        return replace(self, max_new_tokens=length, sampling=sampling)
