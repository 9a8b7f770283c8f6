"""`llmlab lab`."""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from llmlab.errors import LlmlabError
from llmlab.inspect.tracing.reproduce import literal
from llmlab.inspect.wording import file_stem

_FOLDER = "llmlab-notebooks"
_STARTER = """# Workbench

Choose **Run ▸ Run All Cells**. The model loads, and the Lab runs its prompt. Then change a \
kernel, a dtype or the device split, and it runs again."""


def add_to(add_parser: Callable[..., ArgumentParser]) -> None:
    parser = add_parser(
        "lab",
        help="open JupyterLab on a starter notebook",
        usage="%(prog)s [-h] [MODEL] [JUPYTER OPTION ...]",
        epilog=f"The notebooks go into ./{_FOLDER}, and none that is there is overwritten. Options "
        "such as --no-browser and --port 8889 go to JupyterLab.",
    )
    about = "a hub id, a folder or a file; without one, the tutorial opens"
    parser.add_argument("model", nargs="?", metavar="MODEL", help=about)
    parser.set_defaults(command=_lab)


def split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and Jupyter's. Left to argparse, the 8889 of `--port 8889` is the model."""
    if argv[:1] != ["lab"] or {"-h", "--help"} & set(argv):
        return argv, []
    first = next((i for i, word in enumerate(argv) if word.startswith("-")), len(argv))
    return argv[:first], argv[first:]


def _lab(arguments: Namespace) -> int:
    folder = Path(_FOLDER)
    try:
        folder.mkdir(exist_ok=True)
        tutorial = _copy_tutorial(folder)
        notebook = tutorial if arguments.model is None else _starter(folder, arguments.model)
    except OSError as error:
        raise LlmlabError(
            f"Cannot write the notebooks into {folder.resolve()}: {error.strerror}. Run this in a "
            "folder of your own."
        ) from None
    command = [sys.executable, "-m", "jupyterlab", str(notebook), *arguments.jupyter_options]
    if sys.platform == "win32":
        return subprocess.call(command)
    if os.geteuid() == 0 and "--allow-root" not in command:  # GPU containers have no other user
        command.append("--allow-root")
    return os.execv(sys.executable, command)


def _copy_tutorial(folder: Path) -> Path:
    package = Path(__file__).parents[1]
    installed = package / "notebooks"  # in a checkout, they lie beside the package
    sources = sorted(
        (installed if installed.is_dir() else package.parent / "notebooks").glob("*.ipynb")
    )
    for source in sources:
        _write_new(folder / source.name, source.read_bytes())
    return folder / sources[0].name


def _starter(folder: Path, model: str) -> Path:
    """The notebook for this model, which is written unless the user has it already."""
    if os.path.exists(path := os.path.expanduser(model)):  # the kernel starts in another folder
        model = os.path.abspath(path)
    code = [f"import llmlab\n\nmodel = llmlab.load({literal(model)})\nmodel", "llmlab.Lab(model)"]
    unrun: dict[str, object] = {"cell_type": "code", "execution_count": None, "outputs": []}
    cells = [unrun | {"source": source} for source in code]
    cells.insert(0, {"cell_type": "markdown", "source": _STARTER})
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = {
        "cells": [{**cell, "id": f"cell-{i}", "metadata": {}} for i, cell in enumerate(cells)],
        "metadata": {"kernelspec": kernel, "llmlab": {"model": model}},
        "nbformat": 4,
        "nbformat_minor": 5,
    }
    for number in count(1):
        file = folder / f"{file_stem(model)}{f'-{number}' * (number > 1)}.ipynb"
        _write_new(file, json.dumps(notebook, indent=1).encode())
        with suppress(ValueError, LookupError, TypeError, OSError):  # the name is another file's
            if json.loads(file.read_bytes())["metadata"]["llmlab"]["model"] == model:
                break
    return file


def _write_new(path: Path, content: bytes) -> None:
    with suppress(FileExistsError), path.open("xb") as file:
        file.write(content)
