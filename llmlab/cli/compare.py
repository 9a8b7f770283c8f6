"""`llmlab compare`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from llmlab.cli import judging, options
from llmlab.inspect.comparing.compare import compare
from llmlab.inspect.comparing.comparison import Comparison


def add_to(add_parser: Callable[..., ArgumentParser]) -> None:
    about = "run a prompt, and find the op that is finite but wrong"
    parser = add_parser("compare", help=about, epilog=judging.EPILOG)
    options.add_model(parser)
    options.add_prompt(parser, new_tokens=0)
    parser.add_argument(
        "--reference", help="a checkpoint or a saved trace; default: MODEL in float32 with eager"
    )
    judging.add_to(parser, _compare)


def _compare(given: Namespace) -> Comparison:
    model, prompt = options.model_of(given), options.prompt_of(given)
    return compare(model, prompt, reference=given.reference, max_new_tokens=given.max_new_tokens)
