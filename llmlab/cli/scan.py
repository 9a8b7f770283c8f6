"""`llmlab scan`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from llmlab.cli import judging, options
from llmlab.inspect.scanning.result import Scan
from llmlab.inspect.scanning.scan import scan

_SAMPLING = {"temperature": float, "top_k": int, "top_p": float, "seed": int}


def add_to(add_parser: Callable[..., ArgumentParser]) -> None:
    about = "run many prompts, and measure NaNs, KL and perplexity"
    parser = add_parser("scan", help=about, epilog=judging.EPILOG)
    options.add_model(parser)
    add = parser.add_argument
    add("prompts", metavar="PROMPTS", help="a .jsonl file of prompts, or a text file")
    add("--reference", help="a checkpoint; default: MODEL in float32 with eager")
    add("--max-new-tokens", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--context", type=int, default=512, metavar="N", help="tokens in a piece of a text file")
    add("--max-kl", type=float, metavar="KL", help="fail if a prompt's mean KL is larger")
    for name, kind in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, help="as in generate")
    judging.add_to(parser, _scan)


def _scan(given: Namespace) -> Scan:
    names = ("reference", "max_new_tokens", "context", "max_kl", *_SAMPLING)
    chosen = {name: value for name in names if (value := getattr(given, name)) is not None}
    return scan(options.model_of(given), given.prompts, **chosen)
