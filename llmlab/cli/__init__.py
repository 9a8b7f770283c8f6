"""The `llmlab` command."""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence

from llmlab import __version__
from llmlab.cli import check, lab, trace
from llmlab.errors import LlmlabError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="llmlab", description="Find out why a model goes wrong.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (lab, trace, check):
        command.add_to(commands.add_parser)
    ours, jupyters = lab.split(list(sys.argv[1:] if argv is None else argv))
    arguments = parser.parse_args(ours, argparse.Namespace(jupyter_options=jupyters))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a token may be any character
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(arguments.command(arguments))
    except LlmlabError as error:
        print(f"llmlab: {error}", file=sys.stderr)
    except (Exception, SystemExit):  # a status of 0 or 1 would pass for a verdict
        traceback.print_exc()
    return 2
