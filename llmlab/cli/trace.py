"""`llmlab trace`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

import torch

from llmlab.cli import kernel_file
from llmlab.errors import whole_number
from llmlab.inspect.tracing import USUAL_LENGTH, USUAL_PROMPT, trace
from llmlab.models.load import load


def add_to(add_parser: Callable[..., ArgumentParser]) -> None:
    parser = add_parser(
        "trace",
        help="run a prompt, and say where it stops being finite",
        epilog="Exits with 0 if the run is finite, 1 for an onset, and 2 for an error.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub id, a folder or a file")
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", default=USUAL_PROMPT, help="default: %(default)r")
    prompt.add_argument("--ids", type=int, nargs="+", metavar="ID", help="the prompt as token ids")
    add("--dtype", default="auto", help="default: the checkpoint's")
    for name, form in (("--kernels", "[OP=]BACKEND"), ("--placement", "[UNITS=]DEVICE")):
        add(name, action="append", default=[], metavar=form, help="may be repeated; default: auto")
    add("--revision", help="a branch, tag or commit on the hub")
    add(
        "--max-new-tokens", type=int, default=USUAL_LENGTH, metavar="N", help="default: %(default)s"
    )
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--top-k", type=int)
    add("--top-p", type=float)
    add("--seed", type=int)
    add("--report", metavar="FILE", help="write an HTML report")
    add("--save", metavar="FILE", help="write the trace, for llmlab.load_trace")
    kernel_file.add_to(parser)
    parser.set_defaults(command=_trace)


def _trace(given: Namespace) -> int:
    kernel_file.run(given.file)
    places = {units or "*": device for units, device in _pairs(given.placement)}
    placement = places["*"] if list(places) == ["*"] else places or "auto"
    model = load(given.model, dtype=given.dtype, placement=placement, revision=given.revision)
    for op, backend in _pairs(given.kernels):
        model.use_kernels(backend, op=op or None)
    ids = [whole_number("A token id", token_id, 0) for token_id in given.ids or ()]
    sampling = {name: getattr(given, name) for name in ("temperature", "top_k", "top_p", "seed")}
    prompt = torch.tensor([ids]) if ids else given.prompt
    run = trace(model, prompt, max_new_tokens=given.max_new_tokens, **sampling)

    print(run._verdict(), *run._notes(), sep="\n")
    if run.token_ids:
        print(f"Text: {run.text!r}" if model.tokenizer else f"Tokens: {run.token_ids}")
    if run.seed is not None:
        print(f"Seed: {run.seed}")
    for path, write in ((given.report, run.report), (given.save, run.save)):
        if path is not None:
            write(path)
            print(f"Wrote {path}")
    return 1 if run.onset else 0


def _pairs(options: list[str]) -> list[tuple[str, str]]:
    """`"a=b"` as `("a", "b")`, and `"b"` as `("", "b")`."""
    parts = (option.rpartition("=") for option in options)
    return [(key.strip(), value.strip()) for key, _, value in parts]
