"""Hooks that copy a model's sites to the CPU, pass by pass."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from llmlab.errors import LlmlabError
from llmlab.inspect.engines.transformers import attention
from llmlab.inspect.engines.transformers.structure import Structure
from llmlab.inspect.engines.transformers.taps import MakeMode, modes, taps
from llmlab.models.architecture.sites import Site
from llmlab.placement.units import Unit

MOST_SCORES = 2**26  # elements of `attn.qk` over all blocks; a longer run goes without scores


@contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an instance an attribute, and then puts back what it had, which may be none."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    try:
        attributes[name] = value
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


class Recorder:
    """A site is kept only if every pass showed it exactly once, in the shape that it must have."""

    def __init__(self, structure: Structure, batch: int, tokens: int) -> None:
        self._structure, self._spec = structure, structure.spec
        self._batch, self._tokens = batch, tokens  # of the whole run
        heads = sum(site.heads for site in structure.sites.values() if site.holds == "qk")
        scores = batch * tokens**2 * heads
        self._keeps_scores = scores <= MOST_SCORES
        self._thread = threading.get_ident()
        self._seen: dict[Unit, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        self._passes: list[dict[str, Tensor]] = []
        self._length = self._new = 0  # the tokens up to the end of this pass, and those within it
        self._in_block, self._in_mode = ExitStack(), ExitStack()
        self.prefilled = 0  # the tokens up to the end of the last pass that took several

    @contextmanager
    def attached(self) -> Iterator[None]:
        structure = self._structure
        with ExitStack() as stack:
            stack.enter_context(self._in_block)
            stack.enter_context(self._in_mode)

            def hook(path: str, before: Any = None, after: Any = None) -> None:
                module = structure.hookable(path)
                if module is not None and before:
                    add = module.register_forward_pre_hook
                    stack.enter_context(add(self._ours(before), with_kwargs=True))
                if module is not None and after:
                    stack.enter_context(module.register_forward_hook(self._ours(after)))

            for tap in taps(structure):
                picks = tap.before, tap.after
                hook(
                    tap.path, *(each and partial(self._keep_all, tap.unit, each) for each in picks)
                )
            for block in range(self._spec.n_blocks):
                path = structure.block_path(block)
                hook(path, partial(self._enter_block, block), partial(self._leave_block, block))
                for path, mode in modes(structure, block):
                    hook(path, partial(self._enter_mode, block, mode), self._leave_mode)
            # Not a hook, which `Module.compile` would take into its graph.
            model = structure.model
            name = "_call_impl" if model._compiled_call_impl is None else "_compiled_call_impl"
            stack.enter_context(overriding(model, name, partial(self._run, getattr(model, name))))
            yield

    def sites(self) -> dict[str, Tensor]:
        """Each site over the whole sequence, in execution order."""
        if self._length != self._tokens:
            raise LlmlabError(
                f"This module's generate ran it on {self._length} tokens, where greedy decoding "
                f"takes {self._tokens}, so its activations cannot be matched to tokens. Undo the "
                "patch to generate, or save the activations yourself and verify those."
            )
        joined = {}
        for name, site in self._structure.sites.items():
            pieces = [each.pop(name) for each in self._passes if name in each]
            if len(pieces) == len(self._passes):
                if site.axes == "scores":  # a key that did not exist yet has zero
                    pieces = [functional.pad(x, (0, self._tokens - x.shape[-1])) for x in pieces]
                joined[name] = torch.cat(pieces, -2)
        for block in range(self._spec.n_blocks):
            attention.restore_pairs(joined, self._spec, block)
            attention.drop_unrotated_keys(joined, self._spec, block)
        return joined

    def _ours(self, fn: Callable[..., None]) -> Callable[..., None]:
        """A hook that ignores other threads' use of the model."""

        def hook(module: nn.Module, *args: Any) -> None:
            if threading.get_ident() == self._thread:
                fn(*args)

        return hook

    def _run(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return call(*args, **kwargs)
        self._start_pass((args[0] if args else kwargs["input_ids"]).shape[1])
        if "logits_to_keep" in kwargs:  # a family may put its config's value in place of ours
            kwargs["logits_to_keep"] = 0
        out = call(*args, **kwargs)
        self._keep("head", "logits", out.logits)
        self._end_pass()
        return out

    def _keep(self, unit: Unit, name: str, value: object) -> None:
        if name in ("attn.qk", "attn.pattern") and not self._keeps_scores:
            return
        if isinstance(value, Tensor) and value.is_floating_point():
            with torch._C.DisableTorchFunction():
                self._seen[unit][name].append(value.detach().to("cpu", copy=True))

    def _keep_all(self, unit: Unit, pick: Callable[..., Mapping[str, object]], *args: Any) -> None:
        with torch._C.DisableTorchFunction():
            for name, value in pick(*args).items():
                self._keep(unit, name, value)

    def _keep_stream(self, block: int, name: str, values: Iterable[object]) -> None:
        """A block that hands on two such tensors leaves their sum for later, so neither counts."""
        for x in values:
            if isinstance(x, Tensor) and x.shape == (self._batch, self._new, self._spec.d_model):
                self._keep(block, name, x)

    def _enter_block(self, block: int, args: Any, kwargs: dict[str, Any]) -> None:
        values = (*args, *kwargs.values())
        self._keep_stream(block, "resid_pre", values)
        if inputs := self._spec.layer_inputs:
            for x in values:
                if isinstance(x, Tensor) and x.shape == (self._batch, self._new, inputs.width):
                    self._keep(block, "layer_input", x)
        for cache in values:
            if hasattr(cache, "get_seq_length") and hasattr(cache, "update"):
                update = partial(self._update, block, cache.update)
                self._in_block.enter_context(overriding(cache, "update", update))

    def _update(self, block: int, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keys are taken on their way into the cache, so that its faults are not rotary's."""
        self._keep(block, "cached", args[0] if args else kwargs.get("key_states"))
        self._keep(block, "cached values", args[1] if args[1:] else kwargs.get("value_states"))
        return update(*args, **kwargs)

    def _leave_block(self, block: int, args: object, out: object) -> None:
        self._in_block.close()
        self._keep_stream(block, "resid_post", out if isinstance(out, tuple | list) else [out])

    def _enter_mode(self, block: int, mode: MakeMode, args: object, kwargs: object) -> None:
        self._in_mode.enter_context(mode(partial(self._report, block)))

    def _report(self, block: int, name: str, value: Tensor) -> None:
        attn = self._spec.blocks[block].attention
        if name == "attn.pattern" and attn and attn.sinks:  # the sink's share is the last
            value = value[..., :-1]
        self._keep(block, name, value[..., -self._new :, :] if name == "keys" else value)

    def _leave_mode(self, args: object, out: object) -> None:
        self._in_mode.close()

    def _start_pass(self, tokens: int) -> None:
        if tokens > 1 and tokens == self._length + 1 and self.prefilled:
            self._passes.clear()  # the whole sequence again, as when longrope changes every key
            self._length = 0
        self._length += tokens
        self._new = tokens
        if tokens > 1 or not self._passes:
            self.prefilled = self._length

    def _end_pass(self) -> None:
        sites = self._structure.sites
        found: dict[str, Tensor] = {}
        for unit, seen in self._seen.items():
            prefix = f"blocks.{unit}." if isinstance(unit, int) else ""
            once = {name: values[0] for name, values in seen.items() if len(values) == 1}
            shaped = self._shaped(prefix, once)
            if isinstance(unit, int):
                others = {name: x for name, x in once.items() if prefix + name not in sites}
                inner = attention.inner_sites(
                    self._spec, unit, shaped | others, first=not self._passes
                )
                shaped = self._shaped(prefix, inner)
            found |= {prefix + name: x for name, x in shaped.items()}
        if self._spec.embed_scale is not None:  # which some versions apply outside of the module
            found.pop("embed", None)
            if "blocks.0.resid_pre" in found and not {"pos_embed", "embed_ln"} & sites.keys():
                found["embed"] = found["blocks.0.resid_pre"]
        self._passes.append(found)
        self._seen.clear()

    def _shaped(self, prefix: str, values: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those of the values that are sites and have a site's shape, in its layout."""
        sites = self._structure.sites
        return {
            name: fitted
            for name, x in values.items()
            if prefix + name in sites and (fitted := self._fit(sites[prefix + name], x)) is not None
        }

    def _fit(self, site: Site, x: Tensor) -> Tensor | None:
        rows, tokens = self._batch, self._new
        if site.holds == "positions" and x.shape[:-1] == (1, tokens):
            x = x.expand(rows, -1, -1)
        if x.ndim == 2 and x.shape in (
            (rows * tokens, site.heads * site.width),
            (rows * tokens * site.heads, site.width),
        ):  # a router and a gated norm take the tokens of all rows as one list
            x = x.reshape(rows, tokens, -1)
        if site.axes == "channels":
            return x if x.shape == (rows, tokens, site.width) else None
        if x.shape == (rows, tokens, site.heads * site.width):
            return site.shaped(x)
        width = self._length if site.axes == "scores" else site.width
        return x if x.shape == (rows, site.heads, tokens, width) else None
