"""The token loop that `generate`, `stream` and `trace` share."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmlab.errors import NodeError, NonFiniteError, whole_number
from llmlab.kernels.heap import empty
from llmlab.models.engine.engine import Engine
from llmlab.models.generation.history import History
from llmlab.models.generation.passes_made import Made, make_again
from llmlab.models.generation.prompts import PromptLike, plain, read_prompt
from llmlab.models.generation.sampling import Sampling
from llmlab.models.program.events import Batch, Observer
from llmlab.models.program.hooks import Selection
from llmlab.models.program.settings import Settings, steps_changed
from llmlab.models.tokenizer import TextStream, Tokenizer
from llmlab.nodes.travel import any_lost


@dataclass(frozen=True)
class Token:
    """One streamed token. `text` is empty while a character is incomplete."""

    token_id: int
    text: str
    row: int = 0


@dataclass(frozen=True)
class Generation:
    """New tokens only. An end-of-text token that stopped the run is in the ids but not the text."""

    text: str
    token_ids: list[int]
    seed: int | None


@dataclass
class _Row:
    seed: int | None
    stream: TextStream
    generator: torch.Generator
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    done: bool = False


class Step(NamedTuple):
    """One pass of a run, and the token that each unfinished row took from it."""

    batch: Batch
    logits: Tensor
    tokens: list[Token]


class Run:
    """One prompt's passes, with the KV cache between them. Use it in a `with` block."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        eos_ids: frozenset[int],
        prompt: PromptLike,
        max_new_tokens: int,
        sampling: Sampling,
    ) -> None:
        self.max_new_tokens = whole_number("max_new_tokens", max_new_tokens, 0)
        self.sampling = sampling.checked()
        self.prompt = read_prompt(prompt, engine.spec, tokenizer, self.max_new_tokens)
        self.step = -1  # of the latest pass
        self.ended = False
        self._engine, self._given = engine, prompt
        self.history = History(engine.spec)
        self._settings: list[Settings] = []  # at each step
        self._eos_ids = eos_ids if self.sampling.stop_at_eos else frozenset()
        self._pads = torch.tensor(self.prompt.pads, device="cpu")[:, None]
        self._rows = [
            _Row(seed, TextStream(tokenizer, ids), torch.Generator().manual_seed(seed or 0))
            for ids, seed in zip(
                self.prompt.rows, self.sampling.row_seeds(self.prompt.rows), strict=True
            )
        ]
        total = self.prompt.length + self.max_new_tokens
        self.cache_limit = min(total, engine.spec.context or total) if self.max_new_tokens else 0
        self.states = engine.new_states(self.cache_limit) if self.cache_limit else {}
        self._made: list[Made] = []
        self._failed: Batch | None = None  # the pass that a node failed in, which is yet to run

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.states.clear()

    @property
    def finished(self) -> bool:
        return self.max_new_tokens == 0 or all(row.done for row in self._rows)

    def forward(
        self,
        batch: Batch,
        observer: Observer | None = None,
        selection: Selection | None = None,
        *,
        last_only: bool = False,
    ) -> Tensor:
        """A pass of the live model. If a node has taken states with it, they are made again."""
        engine = self._engine
        if self._failed or (engine.used_nodes and any_lost(self.states.values())):
            self._failed = batch
            self.states.clear()
            self.states |= engine.new_states(self.cache_limit)
            make_again(engine, self._made, self.states, lambda n: _if_any(self._padding(n)))
        made, self._failed = Made.now(engine, batch), None
        try:
            logits = engine.forward(batch, self.states, observer, selection, last_only=last_only)
        except NodeError:
            self._failed = batch
            raise
        if not batch.past:
            self._made.clear()
        self._made.append(made)
        return logits

    @property
    def can_go_on(self) -> bool:
        """After an error: whether it came of a node's failure, so that the pass can be retried."""
        return self._failed is not None

    def steps(
        self,
        forward: Callable[[Batch], Tensor],
        usable: Callable[[Batch, Tensor], bool] = lambda batch, logits: True,
    ) -> Iterator[Step]:
        """The one token loop: a pass through `forward`, then a token for each row, until the end.

        If a pass is not `usable`, the run ends there without sampling. `ended` is already true
        when the last step is yielded.
        """

        def step() -> Step:  # a function, so that the loop holds no logits while it waits
            batch = self._failed or self.next_batch()
            logits = forward(batch)
            goes_on = not self.finished and usable(batch, logits)
            tokens = self.sample(logits) if goes_on else []
            self.ended = self.finished or not goes_on
            return Step(batch, logits, tokens)

        while not self.ended:
            yield step()

    def next_batch(self) -> Batch:
        """The prompt first, and then each row's latest token."""
        self.step += 1
        self._settings.append(self._engine.settings)
        if self.step == 0:
            past, ids = 0, self.prompt.padded()
        else:
            past = self.prompt.length + self.step - 1
            ids = self._pads.new_tensor([row.token_ids[-1:] for row in self._rows])
        columns = torch.arange(past + ids.shape[1], device="cpu")
        padding = self._padding(len(columns))
        idle = padding[:, past:] | padding.new_tensor([[row.done] for row in self._rows])
        positions = (columns[past:] - self._pads).clamp(min=0)
        batch = Batch(self.step, past, ids, positions, _if_any(padding), _if_any(idle))
        return self.history.extend(batch)

    def _padding(self, length: int) -> Tensor:
        return torch.arange(length, device="cpu") < self._pads

    def sample(self, logits: Tensor) -> list[Token]:
        """Extend every unfinished row by one token."""
        last = empty(logits[:, -1].shape, torch.float32).copy_(logits[:, -1])
        for index, finite in enumerate(np.isfinite(last.detach().numpy()).all(-1)):
            if not finite and not self._rows[index].done:
                raise self._non_finite(index)
        tokens = []
        for index, (prompt, row) in enumerate(zip(self.prompt.rows, self._rows, strict=True)):
            if not row.done:
                self.sampling.penalise(last[index], chain(prompt, row.token_ids))
                tokens.append(self._extend(index, self.sampling.pick(last[index], row.generator)))
        return tokens

    def tokens(self) -> Generator[Token, None, None]:
        with self:
            if not self.finished:
                forward = partial(self.forward, last_only=True)
                yield from chain.from_iterable(map(attrgetter("tokens"), self.steps(forward)))

    def generations(self) -> list[Generation]:
        for row in self._rows:
            row.text += row.stream.flush()
        return self.so_far()

    def so_far(self) -> list[Generation]:
        """Without a character that is not yet whole, so that the run can go on."""
        return [Generation(row.text, list(row.token_ids), row.seed) for row in self._rows]

    def _extend(self, index: int, token_id: int) -> Token:
        row = self._rows[index]
        row.token_ids.append(token_id)
        text = "" if token_id in self._eos_ids else row.stream.push(token_id)
        row.done = token_id in self._eos_ids or len(row.token_ids) == self.max_new_tokens
        if row.done:
            text += row.stream.flush()
        row.text += text
        return Token(token_id, text, index)

    def _non_finite(self, index: int) -> NonFiniteError:
        given, defaults = self._given, asdict(Sampling())
        prompt = (
            f"torch.tensor({self.prompt.rows})" if isinstance(given, Tensor) else repr(plain(given))
        )
        options = f"max_new_tokens={self.max_new_tokens}" + "".join(
            f", {name}={value!r}"
            for name, value in asdict(self.sampling).items()
            if value != defaults[name]
        )
        so_far = self.generations()[index]
        changed = steps_changed(self._settings)
        error = NonFiniteError(
            f"The logits are not finite at step {self.step}"
            + (f" in row {index}" if len(self._rows) > 1 else "")
            + (f", after the text {so_far.text!r}" if so_far.text else "")
            + (
                f". The settings changed at the steps {changed}, which a new trace will not repeat"
                if changed
                else ""
            )
            + ". To find where that starts, run: "
            + f"llmlab.trace(model, {prompt if len(prompt) < 400 else 'prompt'}, {options})"
        )
        error.step, error.row, error.seed = self.step, index, self.sampling.seed
        error.text, error.token_ids = so_far.text, so_far.token_ids
        error.trace_call = f"llmlab.trace(model, {prompt}, {options})"
        return error


def _if_any(mask: Tensor) -> Tensor | None:
    return mask if mask.any() else None
