"""The steps of `llmlab doctor` that can crash. Each runs as a process of its own.

A step prints a line for each thing that it tries, and exits with `FOUND_BROKEN` if one failed.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module

from llmlab.cli.doctor import FOUND_BROKEN, USABLE

Trial = tuple[str, Callable[[], str]]  # a name, and what gives its line or raises

_NEEDED = ("numpy", "torch", "safetensors.torch", "tokenizers", "huggingface_hub", "pandas")
_FOR_VIEWS = ("matplotlib.figure", "anywidget")


class _Broken(Exception):
    pass


def _libraries() -> Iterator[Trial]:
    def imports(name: str) -> str:
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            if name not in _FOR_VIEWS or error.name != name.partition(".")[0]:
                raise
            return "is not installed; only the views and plots need it"
        return "imports"

    for name in (*_NEEDED, *_FOR_VIEWS, "llmlab.public"):
        yield name.partition(".")[0], partial(imports, name)


def _devices() -> Iterator[Trial]:
    import torch

    from llmlab import gpus
    from llmlab.placement.memory import Memory
    from llmlab.sizes import format_size

    def describe(name: str) -> str:
        if name == "cpu":
            what = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
        elif why := gpus.problem(name):
            if name in gpus.listed():
                raise _Broken(f"it is skipped, because {why}")
            return f"none, since {why}"
        elif name == "mps":
            what = "Apple GPU"
        else:
            major, minor = torch.cuda.get_device_capability(name)
            what = f"{torch.cuda.get_device_name(name)}, sm_{major}{minor}"
        return f"{USABLE}; {what}, {format_size(Memory(name).available())} free"

    runtimes = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    built = [f"{name} {version}" for name, version in runtimes.items() if version] or ["no CUDA"]
    yield "PyTorch", lambda: f"{torch.__version__}, built with {built[0]}"
    for name in ("cpu", *(gpus.listed() or ["cuda:0"])):
        yield name, partial(describe, name)


def _self_check(name: str) -> Iterator[Trial]:
    """Small cases of each backend in float16, and then a tiny model under `"auto"`."""
    import torch

    import llmlab
    from llmlab.inspect.tracing.queueing import kernel_problem
    from llmlab.kernels import registry
    from llmlab.kernels.conformance.checking import quick_failure

    device = torch.device(name)

    def backend(backend: str) -> str:
        kernels = [registry.find(op, backend) for op in registry.ops_of(backend)]
        refusals = [kernel.refusal(device, torch.float16, ()) for kernel in kernels]
        if all(refusals):
            if "fails to import" in str(refusals[0]):
                raise _Broken(f"it {refusals[0]}")
            return f"not available: it {refusals[0]}"
        for kernel in kernels:
            if failure := quick_failure(kernel, device, torch.float16):
                raise _Broken(str(failure))
        return "passed"

    def model() -> str:
        start, prompt = time.perf_counter(), ["hi", "hello"]
        model = llmlab.tiny("llama", dtype="float16", placement=name)
        trace = partial(llmlab.trace, model, prompt, max_new_tokens=3, stop_at_eos=False)
        run = trace()
        if fault := run.onset or llmlab.compare(model, prompt, max_new_tokens=3).first:
            raise _Broken(str(fault))
        with model.hook("*.resid_pre", lambda x, site: None):  # so that no step is replayed
            if trace().token_ids != run.token_ids:
                raise _Broken("a replayed step gave other tokens than the ops do one by one")
        backends = sorted(set(run.stats.backend.dropna()) - {""})
        return f"passed with {', '.join(backends)}, in {time.perf_counter() - start:.1f} s"

    def statistics() -> str:
        if (problem := kernel_problem(device)) and "failed its check" in problem:
            raise _Broken(problem)
        return f"by PyTorch's ops, which is slower, because {problem}" if problem else "one kernel"

    for each in registry.backends():
        yield each, partial(backend, each)
    if name != "cpu":
        yield "a trace's statistics", statistics
    yield "a tiny model", model


def main(step: str) -> int:
    warnings.filterwarnings("error", module="llmlab")  # such as that a kernel failed its check
    steps = {"libraries": _libraries, "devices": _devices}
    status = 0
    for name, trial in steps[step]() if step in steps else _self_check(step):
        print(name, end=": ", flush=True)  # first, so that a crash shows where it happened
        try:
            print(trial())
        except Exception as error:
            words = str(error) if isinstance(error, _Broken) else f"{type(error).__name__}: {error}"
            print("FAILED:", " ".join(words.split()))
            status = FOUND_BROKEN
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
