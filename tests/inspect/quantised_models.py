"""Tiny quantised models, and checkpoints that were rounded from a known original."""

import shutil
import warnings

import torch

from llmlab.kernels.formats import PACKABLE
from llmlab.models.model import engine_of
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.models.checkpoint.gguf.converting import convert
from tests.models.checkpoint.quantised import writing
from tests.support import editing_tensors, load

SIZES = {"intermediate_size": 160, "moe_intermediate_size": 64, "num_hidden_layers": 2}


def original(folder, layout="llama", **sizes):
    """A checkpoint of two blocks, whose rows are whole blocks of 32."""
    folder.mkdir(exist_ok=True)
    config = CONFIGS[layout] | {k: v for k, v in SIZES.items() if k in CONFIGS[layout]} | sizes
    if "layer_types" in config:
        config["num_hidden_layers"] = len(config["layer_types"])
    write_checkpoint(folder, config, seed=0)
    return folder


def live(folder, format, layout="llama", **options):
    model = load(original(folder, layout), **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A row of")
        model.quantize(format)
    return model


def resident(model, name):
    """The bytes of a packed weight, as the model holds them."""
    held = engine_of(model).residency.tensors
    return next(tensor for key, tensor in held.items() if key.param.name == name)


def as_gguf(folder, kind, damage=lambda draft: None):
    draft = convert(folder).quantise(kind)
    damage(draft)
    return draft.write(folder.parent / f"{kind}.gguf")


def _integers(weight, awq=False):
    """Four bits with a zero for each 32, each value rounded to the nearest."""
    low, high = weight.unflatten(1, (-1, 32)).aminmax(dim=2)
    scales = ((high - low) / 15).half()
    zeros = (-low / scales).round().clamp(1, 15).long()
    steps, shifts = (x.repeat_interleave(32, 1) for x in (scales, zeros))
    codes = ((weight / steps).round() + shifts).clamp(0, 15).long()
    if awq:
        order = [0, 4, 1, 5, 2, 6, 3, 7]
        stored = {
            "qweight": writing.words(codes.T, 4, order),
            "qzeros": writing.words(zeros.T, 4, order),
        }
    else:
        stored = {"qweight": writing.words(codes, 4).T, "qzeros": writing.words(zeros.T - 1, 4)}
        stored["g_idx"] = (torch.arange(weight.shape[1]) // 32).int()
    return {**stored, "scales": scales.T}


def _nvfp4(weight):
    parts = PACKABLE["nvfp4"].pack(weight)
    scales = {"weight_scale": parts["scales"].view(writing.E4M3)}
    return {"weight": parts["codes"], **scales, "weight_scale_2": parts["scale"].view(())}


ROUNDED = {
    "gptq": _integers,
    "awq": lambda weight: _integers(weight, awq=True),
    "nvfp4": _nvfp4,
    **{
        name: lambda weight, name=name: writing.FORMATS[name][0](weight)[0]
        for name in ("fp8 block", "fp8 tensor", "nf4")
    },
}


def as_safetensors(folder, format, before=lambda tensors: None):
    """A copy with the blocks' matrices rounded, and the rest in float16. `before` comes first."""
    copy = shutil.copytree(folder, folder.parent / "quantised", dirs_exist_ok=True)
    with editing_tensors(copy) as tensors, torch.random.fork_rng():
        torch.manual_seed(0)
        before(tensors)
        for name, weight in sorted(tensors.items()):
            module = name.removesuffix(".weight")
            if weight.ndim == 2 and ".layers." in name and not module.endswith("gate"):
                stored = ROUNDED[format](tensors.pop(name))
                tensors |= {f"{module}.{part}": x.contiguous() for part, x in stored.items()}
            else:
                tensors[name] = weight.half()
    writing.state(copy, writing.FORMATS[format][1])
    return copy
