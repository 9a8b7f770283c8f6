"""Options that several commands take: a prompt, and a model with its settings."""

from argparse import ArgumentParser, Namespace

import torch

from llmlab.cli import kernel_file
from llmlab.errors import whole_number
from llmlab.inspect.tracing.tracing import USUAL_PROMPT
from llmlab.models.load import load
from llmlab.models.model import Model


def add_prompt(parser: ArgumentParser, new_tokens: int) -> None:
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", help=f"default: {USUAL_PROMPT!r}")
    prompt.add_argument("--ids", type=int, nargs="+", metavar="ID", help="the prompt as token ids")
    parser.add_argument(
        "--max-new-tokens", type=int, default=new_tokens, metavar="N", help="default: %(default)s"
    )


def prompt_of(given: Namespace) -> str | torch.Tensor:
    if given.ids:
        return torch.tensor([[whole_number("A token id", each, 0) for each in given.ids]])
    return USUAL_PROMPT if given.prompt is None else str(given.prompt)


def add_model(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, a folder or a file")
    add("--dtype", default="auto", help="default: the checkpoint's")
    for name, form in (("--kernels", "[OP=]BACKEND"), ("--placement", "[UNITS=]DEVICE")):
        add(name, action="append", default=[], metavar=form, help="may be repeated; default: auto")
    for name, form in (("--quantize", "[TENSORS=]FORMAT"), ("--cache", "[UNITS=]FORMAT")):
        add(name, action="append", default=[], metavar=form, help="may be repeated")
    add("--revision", help="a branch, tag or commit on the hub")
    kernel_file.add_to(parser)


def model_of(given: Namespace) -> Model:
    kernel_file.run(given.file)
    places = {units or "*": device for units, device in _pairs(given.placement)}
    placement = places["*"] if list(places) == ["*"] else places or "auto"
    model = load(given.model, dtype=given.dtype, placement=placement, revision=given.revision)
    for tensors, format in _pairs(given.quantize):
        model.quantize(format, tensors=tensors or "*")
    for units, format in _pairs(given.cache):
        model.cast_cache(format, units or "*")
    for op, backend in _pairs(given.kernels):
        model.use_kernels(backend, op=op or None)
    return model


def _pairs(options: list[str]) -> list[tuple[str, str]]:
    """`"a=b"` as `("a", "b")`, and `"b"` as `("", "b")`."""
    parts = (option.rpartition("=") for option in options)
    return [(key.strip(), value.strip()) for key, _, value in parts]
