"""The `llmlab` command."""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence

from llmlab import __version__
from llmlab.cli import doctor
from llmlab.errors import LlmlabError


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a token may be any character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    except Exception:
        traceback.print_exc()
        print("llmlab cannot start. `llmlab doctor` says what is broken.", file=sys.stderr)
        return 2
    try:
        return int(arguments.command(arguments))
    except LlmlabError as error:
        print(f"llmlab: {error}", file=sys.stderr)
    except (Exception, SystemExit):  # a status of 0 or 1 would pass for a verdict
        traceback.print_exc()
    return 2


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="llmlab", description="Find out why a model goes wrong.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    jupyters: list[str] = []
    if argv[:1] != ["doctor"]:  # the other commands import PyTorch, which may be what is broken
        from llmlab.cli import check, compare, lab, scan, trace, verify

        for command in (lab, trace, compare, scan, verify, check):
            command.add_to(commands.add_parser)
        argv, jupyters = lab.split(argv)
    doctor.add_to(commands.add_parser)
    return parser.parse_args(argv, argparse.Namespace(jupyter_options=jupyters))
