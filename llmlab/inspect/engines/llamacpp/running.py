"""Starts the child process, and turns whatever ends it into an error."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from llmlab.errors import LlmlabError
from llmlab.inspect.engines.llamacpp.engine import CACHE_TYPES, LlamaCpp

_CHILD = Path(__file__).with_name("child.py")
_LOG_LINES = 12
_N_UBATCH = 512  # llama.cpp's default


def run_child(engine: LlamaCpp, rows: list[list[int]], n_decoded: int, folder: Path) -> None:
    """Runs each row, then `n_decoded` greedy tokens. `child.py` says what it leaves in `folder`."""
    job = _job(engine, rows, n_decoded)
    (folder / "job.json").write_text(json.dumps(job))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))),
        "GGML_NO_BACKTRACE": "1",  # or a failed assertion attaches a debugger
    }
    command = [sys.executable, "-P", str(_CHILD), str(folder)]
    with (folder / "log.txt").open("wb") as file:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment
        )
        try:
            status = child.wait()
        finally:  # on an interrupt
            child.kill()
            child.wait()
    log = (folder / "log.txt").read_text(encoding="utf-8", errors="replace")
    if status:
        lines = [f"    {line:.300}" for line in log.splitlines() if line.strip(". ")]
        ending = [" Its log ends:", *lines[-_LOG_LINES:]] if lines else []
        raise LlmlabError(_why(engine, status, folder / "refusal.txt") + "\n".join(ending))
    used = [line for line in log.splitlines() if "Using metadata override" in line]
    for key in job["kv_overrides"]:
        if not any(f"'{key}'" in line for line in used):
            raise LlmlabError(
                f"llama.cpp ignored kv_overrides[{key!r}]. Check that this architecture reads that "
                "key, and that the value has its type: 10000.0, not 10000, for a float."
            )


def _job(engine: LlamaCpp, rows: list[list[int]], n_decoded: int) -> dict[str, Any]:
    context = dict(engine.options)
    model = {"n_gpu_layers": context.pop("n_gpu_layers", 0)}
    model["kv_overrides"] = context.pop("kv_overrides", {})
    length = max(map(len, rows)) + n_decoded
    if context.setdefault("n_ctx", length) < length:
        raise LlmlabError(
            f"The run has {length} tokens, and n_ctx is {context['n_ctx']}. Raise it, or leave it "
            "out."
        )
    for name in context.keys() & {"type_k", "type_v"}:
        context[name] = CACHE_TYPES[context[name]]
    context["flash_attn_type"] = int(context.pop("flash_attn", -1))  # -1 lets llama.cpp choose
    context["n_batch"] = context.setdefault("n_ubatch", _N_UBATCH)
    context["n_threads_batch"] = context.setdefault("n_threads", torch.get_num_threads())
    context["op_offload"] = context["offload_kqv"] = bool(model["n_gpu_layers"])
    run = {"path": str(engine.path), "rows": rows, "n_decoded": n_decoded}
    return run | model | {"context": context}


def _why(engine: LlamaCpp, status: int, refusal: Path) -> str:
    if refusal.exists():
        return f"{engine!r}: {refusal.read_text(encoding='utf-8')}"
    how = f"status {status}"
    if -status in signal.valid_signals():
        how = f"signal {-status} ({signal.strsignal(-status)})"
    return f"{engine!r}: llama.cpp's process ended with {how}."
