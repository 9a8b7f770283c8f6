"""What the commands that give a verdict share: the report, the JSON and the exit status."""

import json
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from llmlab.errors import LlmlabError
from llmlab.inspect.comparing.comparison import Comparison, comparison_record
from llmlab.inspect.scanning.result import Scan, scan_record

EPILOG = "Exits with 0 if the run passed, 1 if it failed, and 2 if it could not be judged."
_STATUSES = ("passed", "failed", "not judged")  # by exit status
_OF_A_COMPARISON = ["passed", "first", "onset", "kl", "top1", "costs", "notes"]
_OF_A_SCAN = ["passed", "kl", "top1", "perplexity", "reference_perplexity", "worst_index", "worst"]


def add_to(parser: ArgumentParser, judge: Callable[[Namespace], Comparison | Scan]) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and no more")
    parser.add_argument("--report", metavar="FILE", help="write an HTML report")
    parser.set_defaults(command=partial(_run, judge))


def _run(judge: Callable[[Namespace], Comparison | Scan], given: Namespace) -> int:
    try:
        # A user's kernel or another library may print, and that would spoil the JSON.
        with redirect_stdout(sys.stderr if given.json else sys.stdout):
            result = judge(given)
            record = scan_record(result) if isinstance(result, Scan) else comparison_record(result)
            if not given.json:
                print(record.title, record.verdict(), sep="\n")
            if given.report is not None:
                result.report(given.report)
                print(f"Wrote {given.report}")
    except (Exception, SystemExit) as error:
        if given.json:
            words = str(error) if isinstance(error, LlmlabError) else repr(error)
            _print_json({"status": _STATUSES[2], "passed": False, "error": words})
        raise
    status = 0 if result.passed else 1 if record.failed else 2
    if given.json:
        names = _OF_A_SCAN if isinstance(result, Scan) else _OF_A_COMPARISON
        about = {"status": _STATUSES[status], "title": record.title, "verdict": record.headline()}
        _print_json(about | {name: getattr(result, name) for name in names})
    return status


def _print_json(document: dict[str, Any]) -> None:
    print(json.dumps(_plain(document), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    """Strict JSON has no NaN and no infinity, so they become null."""
    if is_dataclass(value):
        public = {f.name: getattr(value, f.name) for f in fields(value) if f.name[0] != "_"}
        return _plain(public | {"text": str(value)})
    if isinstance(value, Mapping):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
