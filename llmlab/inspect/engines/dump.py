"""Another engine's run, as plain arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from llmlab.inspect.engines.arithmetic import Arithmetic, Parameters


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Dump(Mapping[str, Tensor]):
    """What an engine computed: a mapping of `"token_ids"` and site names to tensors.

    Every site covers the whole sequence, the prompt and then the tokens that were decoded.
    """

    engine: str  # what to call it in a verdict
    token_ids: Tensor  # [batch, tokens], int64
    # On the CPU, in the layouts of `models.sites.Axes`. "logits" may have only the last tokens.
    sites: Mapping[str, Tensor]
    attention_mask: Tensor | None = None  # [batch, tokens], False at padding
    prompt_length: int | None = None  # the tokens after so many were decoded one at a time
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    parameters: Parameters | None = None  # not saved

    def _entries(self) -> dict[str, Tensor]:
        mask = {} if self.attention_mask is None else {"attention_mask": self.attention_mask}
        return {"token_ids": self.token_ids, **mask, **self.sites}

    def __getitem__(self, name: str) -> Tensor:
        return self._entries()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __len__(self) -> int:
        return len(self._entries())

    def __repr__(self) -> str:
        batch, tokens = self.token_ids.shape
        return f"<Dump of {self.engine}: {len(self.sites)} sites, {batch} × {tokens} tokens>"
