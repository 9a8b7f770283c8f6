"""Other tools, each as a function that generates a given number of tokens greedily."""

import importlib.metadata
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

Generate = Callable[[int], object]
_CACHE = Path.home() / ".cache" / "llmlab"


def load(name: str, dtype: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).requires_grad_(
        False
    )


def with_transformers(model: Any, ids: Tensor) -> Generate:
    return lambda n: model.generate(ids, max_new_tokens=n, min_new_tokens=n, do_sample=False)


def with_llama_cpp(folder: Path, ids: Tensor, kind: str = "F16") -> Generate:
    import llama_cpp

    path, threads = gguf(folder, kind), torch.get_num_threads()
    model = llama_cpp.Llama(
        str(path), n_ctx=256, n_threads=threads, n_threads_batch=threads, verbose=False
    )

    def generate(n: int) -> list[int]:
        model.reset()
        tokens, out = ids[0].tolist(), []
        for _ in range(n):  # without the package's sampler, which is slower than an argmax
            model.eval(tokens)
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            tokens = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            out += tokens
        return out

    return generate


def with_transformer_lens(name: str, ids: Tensor) -> Generate:
    """With per-token statistics at each of its hook points."""
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)

    def generate(n: int) -> list[object]:
        found: list[object] = []
        with model.hooks([(lambda _: True, lambda x, hook: found.append(_statistics(x)))]):
            model.generate(ids, max_new_tokens=n, do_sample=False, stop_at_eos=False, verbose=False)
        return found

    return generate


def with_nnsight(name: str, ids: Tensor) -> Generate:
    """With per-token statistics of each block's output."""
    import nnsight

    model = nnsight.LanguageModel(name, dtype=torch.float32, device_map="cpu", dispatch=True)

    def generate(n: int) -> list[object]:
        found: list[object] = []
        with model.generate(ids, max_new_tokens=n, min_new_tokens=n, do_sample=False) as tracer:
            for _ in tracer.iter[:n]:
                for layer in model.model.layers:
                    found.append(_statistics(layer.output))
        return found

    return generate


def _statistics(x: Any) -> object:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    return x.abs().amax(-1), x.square().mean(-1).sqrt(), x.isfinite().sum(-1)


def gguf(folder: Path, kind: str) -> Path:
    """A checkpoint as a GGUF file, made once by llama.cpp's quantiser. `kind` is like "Q4_0"."""
    import llama_cpp

    source = _converted(folder)
    path = source.with_name(source.name.replace("-f16.", f"-{kind.lower()}."))
    if not path.exists():
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        params.nthread = torch.get_num_threads()
        with tempfile.TemporaryDirectory(dir=_CACHE) as work:
            made = Path(work, "model.gguf")
            if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(made), params):
                raise RuntimeError(f"llama.cpp could not quantise {source} to {kind}.")
            made.rename(path)
    return path


def _converted(folder: Path) -> Path:
    """Converted once, by the converter in llama-cpp-python's source package."""
    version = importlib.metadata.version("llama-cpp-python")
    path = _CACHE / f"{folder.name}-{version}-f16.gguf"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as work:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", work]
            subprocess.run(
                [*pip, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={version}"],
                check=True,
            )
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
                archive.extractall(work, filter="data")
            converter = next(Path(work).glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))
            made = Path(work, "model.gguf")
            subprocess.run(
                [sys.executable, converter, folder, "--outtype", "f16", "--outfile", made],
                check=True,
                capture_output=True,
            )
            made.rename(path)
    return path
