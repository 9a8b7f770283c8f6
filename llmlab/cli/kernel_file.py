"""The option `--file`."""

import runpy
from argparse import ArgumentParser

from llmlab.errors import LlmlabError


def add_to(parser: ArgumentParser) -> None:
    parser.add_argument("--file", help="a Python file to run first, which registers your kernels")


def run(file: str | None) -> None:
    try:
        if file:
            runpy.run_path(file)
    except (Exception, SystemExit) as error:
        raise LlmlabError(f"Running {file} failed: {error!r}") from error
