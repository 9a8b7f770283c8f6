"""`llmlab trace`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from llmlab.cli import options
from llmlab.inspect.tracing.trace import trace_record
from llmlab.inspect.tracing.tracing import USUAL_LENGTH, trace


def add_to(add_parser: Callable[..., ArgumentParser]) -> None:
    parser = add_parser(
        "trace",
        help="run a prompt, and say where it stops being finite",
        epilog="Exits with 0 if the run is finite, 1 for an onset, and 2 for an error.",
    )
    options.add_model(parser)
    options.add_prompt(parser, USUAL_LENGTH)
    add = parser.add_argument
    add("--temperature", type=float, default=0.0, help="default: 0, which is greedy")
    add("--top-k", type=int)
    add("--top-p", type=float)
    add("--repetition-penalty", type=float)
    add("--seed", type=int)
    add("--report", metavar="FILE", help="write an HTML report")
    add("--save", metavar="FILE", help="write the trace, for llmlab.load_trace")
    parser.set_defaults(command=_trace)


def _trace(given: Namespace) -> int:
    model, prompt = options.model_of(given), options.prompt_of(given)
    names = "temperature", "top_k", "top_p", "repetition_penalty", "seed"
    sampling = {name: getattr(given, name) for name in names}
    run = trace(model, prompt, max_new_tokens=given.max_new_tokens, **sampling)

    record = trace_record(run)
    print(record.verdict(), *record.notes(), sep="\n")
    if run.token_ids:
        print(f"Text: {run.text!r}" if model.tokenizer else f"Tokens: {run.token_ids}")
    if run.seed is not None:
        print(f"Seed: {run.seed}")
    for path, write in ((given.report, run.report), (given.save, run.save)):
        if path is not None:
            write(path)
            print(f"Wrote {path}")
    return 1 if run.onset else 0
