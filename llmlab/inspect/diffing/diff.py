"""`llmlab.diff`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from llmlab.dtypes import dtype_name
from llmlab.errors import LlmlabError
from llmlab.inspect.diffing import coverage
from llmlab.inspect.diffing.diff_record import DiffRecord
from llmlab.inspect.diffing.examining import Examination
from llmlab.inspect.diffing.findings import Findings
from llmlab.inspect.diffing.measuring import Layout, Tokens
from llmlab.inspect.diffing.onsets import first_onset
from llmlab.inspect.diffing.outputs import distance
from llmlab.inspect.diffing.pairing import Twins, is_inside, pair
from llmlab.inspect.diffing.recording import ROOT, float_dtypes
from llmlab.inspect.diffing.result import Diff, as_diff
from llmlab.inspect.diffing.running import Runner, is_compiled, tensors_of
from llmlab.inspect.diffing.values import Key, leaves, named
from llmlab.inspect.diffing.weights import mismatches
from llmlab.inspect.wording import distinct
from llmlab.models.model import Model
from llmlab.progress import progress_line


def diff(module: nn.Module, reference: nn.Module, inputs: Any) -> Diff:
    """Find the submodule in which any PyTorch module departs from a reference of like structure.

        result = llmlab.diff(merged, original, tokenizer("Hello", return_tensors="pt"))
        result.first  # its site, and whether its weights or its code is the cause

    `inputs` is a tensor, a tuple of arguments, or a mapping of keyword arguments. Each of the
    reference's submodules is run on its twin's inputs, and the tolerance follows from the dtypes.
    Neither module is changed.
    """
    _check_module("module", module)
    _check_module("reference", reference)
    args, kwargs = _arguments(inputs)
    theirs = Runner(module, args, kwargs, _casts(reference, module))
    ours = Runner(reference, args, kwargs, _casts(module, reference))
    pairs = pair(module, reference)
    arguments = named(pairs[""].reference_core, args, kwargs)
    layout = _layouts(arguments, {"encoder", "decoder"} <= {s.rpartition(".")[2] for s in pairs})

    with progress_line("Comparing", "run") as tick, torch.device("cpu"), torch.no_grad():
        tick("running both modules")
        output, notes = _first_runs(theirs, ours, pairs)
        weights = mismatches(pairs)
        exams = [Examination(theirs, ours, pairs, layout, tick)]
        found = [Findings(exams[0], weights)]
        if not _same(output, exams[0].recording.calls[ROOT].outputs):
            # Recording ran plain PyTorch in place of compiled or fused code. Judge that too.
            exams.append(Examination(theirs, ours, _opaque(pairs), layout, tick, as_it_is=True))
            found.append(Findings(exams[1], weights, ", only when compiled or fused"))
            notes.append("Compiled or fused code was judged as a whole, and also in plain PyTorch")
        onset = first_onset(theirs, exams)
        apart = distance(output, leaves(exams[0].reference_output), layout(""), reference)
        shown = next((each for each in found if each.faults), found[0])
        doubts = [words for each in found for words in coverage.doubts(each, apart)]
        record = DiffRecord(
            first=shown.faults[0] if shown.faults else None,
            kl=apart.kl,
            error=apart.error,
            onset=onset,
            notes=(*notes, *coverage.notes(shown, apart)),
            title=f"{_name(pairs[''].their_core)} against {_name(pairs[''].reference_core)}",
            inputs=_describe(arguments, layout("").tokens),
            doubts=tuple(dict.fromkeys(doubts)),
            faults=tuple(shown.faults),
            rows=tuple(shown.rows()),
            weights=tuple(map(str, weights)),
        )
        return as_diff(record)


def _check_module(name: str, module: object) -> None:
    if not isinstance(module, nn.Module):
        hint = "For a pipeline, give its .model"
        if isinstance(module, Model | str):
            hint = "To judge against a checkpoint or an llmlab model, use verify or compare"
        raise LlmlabError(
            f"{name} must be a torch.nn.Module, not a {type(module).__name__}. {hint}."
        )
    if any(nn.parameter.is_lazy(x) for x in tensors_of(module)):
        raise LlmlabError(f"{name} has lazy parameters with no values yet. Call it once first.")


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping) and all(isinstance(name, str) for name in inputs):
        return (), dict(inputs)
    if isinstance(inputs, Tensor | tuple):
        return tuple(inputs) if isinstance(inputs, tuple) else (inputs,), {}
    hint = 'For text, give tokenizer(text, return_tensors="pt")'
    if not isinstance(inputs, str):
        hint = "To pass it as the only argument, write (inputs,)"
    raise LlmlabError(
        "inputs must be a tensor, a tuple of arguments, or a mapping from names to keyword "
        f"arguments, not this {type(inputs).__name__}. {hint}."
    )


def _casts(source: nn.Module, target: nn.Module) -> dict[torch.dtype, torch.dtype]:
    """Inputs in the dtype of one module are cast for the other."""
    a, b = (
        next((x.dtype for x in tensors_of(module) if float_dtypes([x])), None)
        for module in (source, target)
    )
    return {a: b} if a and b and a.is_complex == b.is_complex else {}


def _layouts(arguments: Mapping[Any, Any], has_decoder: bool) -> Callable[[str], Layout]:
    """By site. An encoder and its decoder have different tokens."""
    tokens, decoder = Tokens.of(arguments), Tokens.of(arguments, "decoder_")
    if decoder is None:  # given only labels, the model makes its decoder's inputs from them
        labelled = has_decoder and "labels" in arguments
        decoder = Tokens.of({"input_ids": arguments["labels"]}) if labelled else tokens
    if tokens is not None and not tokens.kept.any():
        raise LlmlabError("The mask leaves no token to compare. It marks real tokens with 1.")
    return lambda site: Layout(tokens if "encoder" in site.split(".") else decoder)


def _first_runs(
    theirs: Runner, ours: Runner, pairs: Mapping[str, Twins]
) -> tuple[dict[Key, Tensor], list[str]]:
    """Runs both as the user would. Gives their output, and notes about randomness."""
    notes = []
    output = _plain_output("module", theirs)
    _plain_output("reference", ours)
    if (theirs.is_random or ours.is_random) and theirs.module.training and ours.module.training:
        # Two implementations of dropout need not drop the same values.
        odd = {id(x) for t in pairs.values() if t[2].training != t[3].training for x in t}
        for runner in (theirs, ours):
            runner.to_eval = [part for part in runner.module.modules() if id(part) not in odd]
        notes.append("Both draw random numbers in training mode, so both were run in eval mode")
        output = _plain_output("module", theirs)
        _plain_output("reference", ours)
    if theirs.is_random or ours.is_random:
        notes.append("Random numbers were drawn; each run started from the same generator state")
    return output, notes


def _plain_output(name: str, runner: Runner) -> dict[Key, Tensor]:
    with _blaming(name):
        out = runner(as_it_is=True)
    if not (tensors := leaves(out)):
        raise LlmlabError(
            f"The {name} returned a {type(out).__name__} with no tensor that can be read. Wrap it "
            "in a module that returns dense tensors, alone or in tuples, mappings or dataclasses."
        )
    return {key: x.cpu() for key, x in tensors.items()}


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise LlmlabError(
            f"The {name} failed on these inputs, with {type(error).__name__}: {error}\n"
            "diff calls both as module(tensor), module(*tuple) or module(**mapping)."
        ) from error


def _same(a: Mapping[Key, Tensor], b: Mapping[Key, Tensor]) -> bool:
    """Bit for bit, so that NaN equals NaN."""

    def bits(x: Tensor) -> Tensor:
        return x.resolve_conj().resolve_neg().flatten().contiguous().view(torch.uint8)

    return a.keys() == b.keys() and all(torch.equal(bits(a[key]), bits(b[key])) for key in a)


def _opaque(pairs: Mapping[str, Twins]) -> dict[str, Twins]:
    """Without what is inside compiled modules. If none is in sight, it may be anywhere."""
    compiled = [
        site
        for site, twins in pairs.items()
        if any(is_compiled(x) and twins.their_core in x.modules() for x in twins.theirs.modules())
    ]
    return {s: t for s, t in pairs.items() if not any(is_inside(s, c) for c in compiled or [""])}


def _name(module: nn.Module) -> str:
    dtypes = distinct(dtype_name(x.dtype) for x in module.parameters())
    return type(module).__name__ + (f" in {dtypes}" if dtypes else "")


def _describe(arguments: Mapping[Any, Any], tokens: Tokens | None) -> str:
    """The inputs that the verdict covers."""
    if tokens is None:
        shapes = [str(list(x.shape)) for x in leaves(arguments).values()]
        return f"inputs of shape {', '.join(shapes[:3])}" if shapes else "these inputs"
    padding = int((~tokens.kept).sum())
    return f"{int(tokens.kept.sum()):,} tokens" + (
        f", leaving out {padding:,} of padding" * bool(padding)
    )
