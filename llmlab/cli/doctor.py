"""`llmlab doctor`.

It imports nothing but the standard library. Whatever touches PyTorch or a device runs in a child
process, so a broken library, a crash or a hang is one more line of the report.
"""

import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from importlib import metadata

from llmlab import __version__

_LIBRARIES = (
    *("torch", "triton", "cupy", "cupy-cuda12x", "cupy-cuda13x", "liger-kernel", "numba", "numpy"),
    *("pandas", "matplotlib", "safetensors", "tokenizers", "huggingface_hub", "gguf"),
    *("transformers", "jupyterlab", "ipython", "ipywidgets", "anywidget"),
)
_VARIABLES = (  # those that change which devices and kernels there are; none holds a secret
    *("CUDA_VISIBLE_DEVICES", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TRITON_INTERPRET"),
    *("PYTORCH_ENABLE_MPS_FALLBACK", "OMP_NUM_THREADS"),
)
_PATIENCE = 300  # seconds for one child. The first run on a machine compiles kernels
USABLE = "usable"  # what follows the name of a device that works, in the probe's listing
FOUND_BROKEN = 10  # the status of a probe that ran to its end, and has said what failed


def add_to(add_parser: Callable[..., ArgumentParser]) -> None:
    parser = add_parser(
        "doctor",
        help="print versions, devices and backends, and check each device",
        epilog="Exits with 0 if all is well, and 1 if something is broken. A backend that is not "
        "installed is not broken.",
    )
    parser.set_defaults(command=_doctor)


def _doctor(_: Namespace) -> int:
    print(f"llmlab {__version__}, Python {platform.python_version()}, {platform.platform()}")
    versions = {name: _version(name) for name in _LIBRARIES}
    print("Installed:", ", ".join(f"{name} {v}" for name, v in versions.items() if v) or "nothing")
    print("Not installed:", ", ".join(name for name, v in versions.items() if not v) or "nothing")
    for name in _VARIABLES:
        if name in os.environ:
            print(f"{name}={os.environ[name]}")
    results = []
    if shutil.which("nvidia-smi"):
        query = "--query-gpu=name,driver_version,memory.used,memory.total"
        results.append(_run("nvidia-smi", ["nvidia-smi", query, "--format=csv,noheader"]))

    probe = [sys.executable, "-u", "-X", "utf8", "-m", "llmlab.cli.probe"]
    results += [_run("Libraries", [*probe, "libraries"]), _run("Devices", [*probe, "devices"])]
    devices = [
        found[1] for line in results[-1][1] if (found := re.match(rf"(\S+): {USABLE}", line))
    ]
    results += [_run(f"Self-check of {device}", [*probe, device]) for device in devices]
    well = all(passed for passed, _ in results)
    print("\nAll is well." if well else "\nSomething is broken: see the lines with FAILED.")
    return int(not well)


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
    except Exception as error:  # a damaged record of the installation
        return f"(unreadable: {error!r})"


def _run(title: str, command: list[str]) -> tuple[bool, list[str]]:
    """Print what a child printed, and how it ended if that was badly. Gives its lines too."""
    print(f"\n{title}", flush=True)
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PATIENCE, check=False)
        out, err, code = done.stdout, done.stderr, done.returncode
        ending = f"was killed: {signal.strsignal(-code)}" if code < 0 else f"had the status {code}"
    except subprocess.TimeoutExpired as hung:
        out, err, code, ending = hung.stdout or b"", b"", 1, f"hung for {_PATIENCE} s"
    except OSError as error:
        out, err, code, ending = b"", b"", 1, f"could not start: {error}"
    lines, errors = (text.decode(errors="replace").splitlines() for text in (out, err))
    if code not in (0, FOUND_BROKEN):
        lines += [f"FAILED: this step {ending}", *errors[-3:]]
    print(*(f"  {line}" for line in lines), sep="\n", flush=True)
    return code == 0, lines
