"""Decoding and tracing a random 1B model, beside transformers."""

import importlib.util
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

import llmlab
from benchmarks.cpu.timing import medians
from benchmarks.gpu.common import ONE_BILLION, Table, arguments, refusal
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.layout import parameters
from llmlab.models.tiny_configs import CONFIGS
from tests.support import random_ids

Generate = Callable[[torch.Tensor, int], object]  # a prompt, and the number of new tokens
_LABS_SITES = ["embed", "*.resid_post", "logits"]


def write_model(folder: Path, device: str) -> None:
    config = ONE_BILLION if device != "cpu" else CONFIGS["llama"] | {"vocab_size": 256}
    generator, tensors = torch.Generator(device).manual_seed(0), {}
    for unit in parameters(*families.describe(Config(config, "the benchmark"))).values():
        for param in unit.values():
            noise = torch.randn(param.shape, generator=generator, device=device)
            weight = 1 + 0.2 * noise if noise.ndim == 1 else noise * param.shape[1] ** -0.5
            tensors[param.name] = weight.half().cpu()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def ours(model: llmlab.Model, **tracing: object) -> Generate:
    call = partial(llmlab.trace, model, **tracing) if tracing else model.generate
    return lambda ids, new: call(ids, max_new_tokens=new, stop_at_eos=False)


def theirs(folder: str, device: str) -> Generate:
    """Their defaults, but without cuDNN's attention, which plans anew for each key length."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16).to(device)
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

    def generate(ids: torch.Tensor, new: int) -> object:
        with sdpa_kernel(backends):
            options = {"max_new_tokens": new, "do_sample": False, "eos_token_id": None}
            return model.generate(ids.to(device), **options).tolist()

    return generate


def compare(runs: dict[str, tuple[Generate, str | None]], prompt: int, new: int) -> None:
    """Each run names the one that it is set against."""
    ids = random_ids(1, prompt)
    timed = {
        f"{n} {name}": partial(run, ids, n) for name, (run, _) in runs.items() for n in (1, new)
    }
    ms = {name: 1e3 * seconds for name, seconds in medians(timed, rounds=3).items()}
    token = {name: (ms[f"{new} {name}"] - ms[f"1 {name}"]) / (new - 1) for name in runs}
    print(f"\nA prompt of {prompt:,} tokens and {new} new ones, in float16:\n")
    table = Table(
        "", "prompt, ms", "each token, ms", "against", "a token's time", "the whole run's"
    )
    for name, (_, peer) in runs.items():
        ratios = ["", "", ""]
        if peer in runs:
            whole = ms[f"{new} {name}"] / ms[f"{new} {peer}"]
            ratios = [str(peer), f"{token[name] / token[peer]:.2f}", f"{whole:.2f}"]
        table.row(name, f"{ms[f'1 {name}']:.1f}", f"{token[name]:.2f}", *ratios)


def main() -> None:
    device = arguments(__doc__).device
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), device)
        model = llmlab.load(folder, dtype="float16", placement=device)
        print(f"`auto` chose {', '.join(sorted(set(model.kernels.loc[0][:-1]) - {''}))}.")
        runs: dict[str, tuple[Generate, str | None]] = {}
        if importlib.util.find_spec("transformers"):
            runs["transformers"] = theirs(folder, device), None
        else:
            print("transformers is not installed, so it is left out.")
        runs["generate"] = ours(model), "transformers"
        runs["trace"] = ours(model, keep=None), "generate"
        runs["trace, keeping what the Lab does"] = ours(model, keep=_LABS_SITES), "generate"
        compare(runs, *((4, 3) if device == "cpu" else (32, 65)))
        if device == "cpu":
            return
        del runs["trace, keeping what the Lab does"]
        compare(runs, 4096, 33)

        del runs["trace"], runs["generate"]
        start = model.settings

        variants = {"sdpa attention": start.with_kernels("sdpa")}
        variants["eager alone"] = start.with_kernels("eager")
        if not refusal("triton", device):
            variants["no CuPy"] = variants["eager alone"].with_kernels("triton", op="attention")
        for name, settings in variants.items():
            model.apply(settings)
            some = {f"generate, {name}": (ours(model), "transformers")}
            some[f"trace, {name}"] = ours(model, keep=None), f"generate, {name}"
            compare(runs | some, 32, 17)


if __name__ == "__main__":
    main()
