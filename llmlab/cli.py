"""The `llmlab` command."""

import argparse
import runpy
import sys
from collections.abc import Sequence

from llmlab import __version__, kernels
from llmlab.errors import LlmlabError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="llmlab", description="Find out why a model goes wrong.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    check = commands.add_parser(
        "check",
        help="compare kernels with the ops in float64",
        epilog="Exits with 0 if all passed, 1 if a case failed, and 2 for an error or if a backend "
        "that was named cannot run here.",
    )
    check.add_argument("backends", nargs="*", metavar="BACKEND", help="default: all of them")
    check.add_argument("--op", help="default: all that a backend has")
    check.add_argument("--dtype", help="default: float32, float16 and bfloat16")
    check.add_argument("--device", help="default: a GPU that the backend runs on, else the CPU")
    check.add_argument("--file", help="a Python file to run first, which registers your kernels")
    check.set_defaults(command=_check)

    arguments = parser.parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except LlmlabError as error:
        print(f"llmlab: {error}", file=sys.stderr)
        return 2


def _check(arguments: argparse.Namespace) -> int:
    if arguments.file:
        try:
            runpy.run_path(arguments.file)
        except Exception as error:
            raise LlmlabError(f"Running {arguments.file} failed: {error!r}") from error
    reports = []
    for backend in arguments.backends or kernels.backends(arguments.op):
        reports.append(
            kernels.check(backend, arguments.op, dtype=arguments.dtype, device=arguments.device)
        )
        print(reports[-1], end="\n\n", flush=True)
    if any(report.failures for report in reports):
        return 1
    return 2 if arguments.backends and not all(report.passed for report in reports) else 0
