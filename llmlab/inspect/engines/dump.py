"""Another engine's run, as plain arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from llmlab.dtypes import DTYPES
from llmlab.errors import one_of, unknown
from llmlab.inspect import archive
from llmlab.inspect.engines.arithmetic import Arithmetic, Parameters
from llmlab.inspect.engines.formats import typical_error
from llmlab.inspect.engines.roundings import rounded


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

    def save(self, path: archive.PathLike) -> None:
        """Write a safetensors file, which `llmlab.verify` can judge later or elsewhere.

        The engine's weights and settings are not in it.
        """
        # Sites often share memory, as a block's output and the next one's input do.
        tensors = {name: tensor.clone() for name, tensor in self.items()}
        if self.prompt_length is not None:
            tensors["prompt_length"] = torch.tensor(self.prompt_length, device="cpu")
        arithmetic = {
            name: dict(value) if isinstance(value, Mapping) else value
            for name, value in vars(self.arithmetic).items()
        }
        archive.write(path, "dump", {"engine": self.engine, "arithmetic": arithmetic}, tensors)

    def _entries(self) -> dict[str, Tensor]:
        mask = {} if self.attention_mask is None else {"attention_mask": self.attention_mask}
        return {"token_ids": self.token_ids, **mask, **self.sites}

    def __getitem__(self, name: str) -> Tensor:
        entries = self._entries()
        return entries[one_of("entry", name, entries)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __len__(self) -> int:
        return len(self._entries())

    def __repr__(self) -> str:
        batch, tokens = self.token_ids.shape
        return f"<Dump of {self.engine}: {len(self.sites)} sites, {batch} × {tokens} tokens>"


def load_dump(path: archive.PathLike) -> Dump:
    """What `Dump.save` wrote. `read_dump` checks it against a model."""
    with archive.reading(path, "dump") as (document, tensors):
        length = tensors.pop("prompt_length", None)
        return Dump(
            engine=str(document["engine"]),
            token_ids=tensors.pop("token_ids"),
            attention_mask=tensors.pop("attention_mask", None),
            prompt_length=None if length is None else int(length),
            sites=tensors,
            arithmetic=_checked(Arithmetic(**document["arithmetic"])),
        )


def _checked(arithmetic: Arithmetic) -> Arithmetic:
    """Looks up each name in it, which raises if that is unknown."""
    for dtype in (arithmetic.dtype, arithmetic.attention_dtype):
        if dtype is not None and dtype not in (known := ("float64", *DTYPES)):
            raise unknown("dtype", dtype, known)
    for format in arithmetic.weights.values():
        typical_error(format)
    in_attention = (arithmetic.queries, arithmetic.keys, arithmetic.values)
    for rounding in (*arithmetic.inputs.values(), *(x for x in in_attention if x is not None)):
        rounded(torch.empty(0, device="cpu"), rounding)
    if not isinstance(arithmetic.gelu_table, bool):
        raise TypeError(f"gelu_table is {arithmetic.gelu_table!r}")
    return arithmetic
