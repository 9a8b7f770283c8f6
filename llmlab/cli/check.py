"""`llmlab check`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from llmlab import kernels
from llmlab.cli import kernel_file


def add_to(add_parser: Callable[..., ArgumentParser]) -> None:
    parser = add_parser(
        "check",
        help="compare kernels with the ops in float64",
        epilog="Exits with 0 if all passed, 1 if a case failed, and 2 for an error or if a backend "
        "that was named cannot run here.",
    )
    parser.add_argument("backends", nargs="*", metavar="BACKEND", help="default: all of them")
    parser.add_argument("--op", help="default: all that a backend has")
    parser.add_argument("--dtype", help="default: float32, float16 and bfloat16")
    parser.add_argument("--device", help="default: a GPU that the backend runs on, else the CPU")
    kernel_file.add_to(parser)
    parser.set_defaults(command=_check)


def _check(arguments: Namespace) -> int:
    kernel_file.run(arguments.file)
    reports = []
    for backend in arguments.backends or kernels.backends(arguments.op):
        reports.append(
            kernels.check(backend, arguments.op, dtype=arguments.dtype, device=arguments.device)
        )
        print(reports[-1], end="\n\n", flush=True)
    if any(report.failures for report in reports):
        return 1
    return 2 if arguments.backends and not all(report.passed for report in reports) else 0
