"""Writes tiny checkpoints in each quantised format, and says what their weights should widen to.

compressed-tensors and bitsandbytes pack and widen their own formats. The others follow the formula,
without any of llmlab's code.
"""

import json
import sys
from functools import partial

import pytest
import torch

from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS
from tests.support import editing_config, editing_tensors

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
SIZES = {"intermediate_size": 160, "moe_intermediate_size": 64, "num_hidden_layers": 2}

# Each of these takes a weight, and gives its tensors by what follows the module's name, and its
# widened values. Scales are random, so that one in a wrong place shows.


def scales_like(weight, largest_code, *shape):
    return (1 + torch.rand(shape)) * weight.std() / largest_code


def fp8(weight, tile=(None, None), name="weight_scale", power=None):
    rows, columns = (size or whole for size, whole in zip(tile, weight.shape, strict=True))
    scales = scales_like(weight, 50, -(-len(weight) // rows), -(-weight.shape[1] // columns))
    stored = scales if tile != (None, None) else scales.view(())
    if power:
        exponents = torch.randint(116, 120, scales.shape)
        scales, stored = 2.0 ** (exponents - 127), exponents.byte().view(power)
    each = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
    codes = (weight / each).to(E4M3)
    return {"weight": codes, name: stored, "input_scale": torch.ones(())}, codes.float() * each


def pairs(weight):
    codes = torch.randint(16, weight.shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes]


def nvfp4(weight):
    (codes, values), whole = pairs(weight), scales_like(weight, 400)
    scales = (200 * torch.rand(len(weight), weight.shape[1] // 16)).to(E4M3)
    wide = values * (scales.float() * whole).repeat_interleave(16, 1)
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": whole}, wide


def words(codes, bits, order=None):
    """Packs the last axis, with a word's `n`th code in its field `order[n]`."""
    shifts = bits * torch.tensor(order or range(32 // bits))
    return (codes.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).int()


def gptq(weight, bits=4, group=32, less=1, shuffled=False, awq=False):
    rows, columns = weight.shape
    groups = (torch.randperm(columns) if shuffled else torch.arange(columns)) // (group or columns)
    shape = int(groups.max()) + 1, rows
    codes, zeros = torch.randint(2**bits, (columns, rows)), torch.randint(2**bits, shape)
    scales = scales_like(weight, 2**bits, *shape).half()
    wide = ((codes - zeros[groups]) * scales[groups].float()).T
    if awq:
        order = [0, 4, 1, 5, 2, 6, 3, 7]
        stored = {"qweight": words(codes, 4, order), "qzeros": words(zeros, 4, order)}
    else:
        stored = {"qweight": words(codes.T, bits).T, "g_idx": groups.int()}
        stored["qzeros"] = words((zeros - less) % 2**bits, bits)
    return {**stored, "scales": scales}, wide


def compressed(weight, form, **options):
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.lifecycle.initialize import (
        initialize_module_for_quantization,
    )

    module = torch.nn.Linear(*weight.shape[::-1], bias=False).requires_grad_(False)
    module.weight.copy_(weight)
    scheme = q.QuantizationScheme(targets=["Linear"], weights=q.QuantizationArgs(**options))
    initialize_module_for_quantization(module, scheme)
    shape, bits = module.weight_scale.shape, options["num_bits"]
    if form.startswith("mx"):
        scales = 2.0 ** torch.randint(-7, -4, shape)
    elif form.startswith("nv"):  # the library widens to bfloat16, which holds these exactly
        scales = torch.randint(8, 16, shape).float()
        module.weight_global_scale.data.fill_(256)
    else:
        scales = scales_like(weight, 2 ** (bits - 2), *shape)
    module.weight_scale.data = scales
    if not options.get("symmetric", True):
        module.weight_zero_point.data = torch.randint(-3, 4, shape, dtype=torch.int8)
    compress_module(module, form)
    stored = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    decompress_module(module, form)
    return stored, module.weight.data.float()


def bitsandbytes():
    """With the `kernels` package in sight, importing it would fetch a kernel from the hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)
        from bitsandbytes import functional
    return functional


def four_bit(weight, kind="nf4", nested=False):
    functional = bitsandbytes()
    codes, state = functional.quantize_4bit(weight, quant_type=kind, compress_statistics=nested)
    stored = {f"weight.{name}": each.clone() for name, each in state.as_dict(packed=True).items()}
    return {"weight": codes, **stored}, functional.dequantize_4bit(codes, state)


def eight_bit(weight):
    functional = bitsandbytes()
    codes, largest, _ = functional.int8_vectorwise_quant(weight.half())
    stored = {"weight": codes, "SCB": largest, "weight_format": torch.zeros((), dtype=torch.uint8)}
    return stored, functional.int8_vectorwise_dequant(codes, largest)


def by_compressed_tensors(form, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    options = {"config_groups": groups, "format": form, "ignore": ["lm_head", "re:.*gate$"]}
    write = partial(compressed, form=form, **weights)
    return write, {"quant_method": "compressed-tensors", **options}


def by_gptq(bits=4, group=32, less=1, shuffled=False):
    options = {"quant_method": "gptq", "bits": bits, "group_size": group or -1}
    options |= {"desc_act": shuffled, "checkpoint_format": "gptq" if less else "gptq_v2"}
    return partial(gptq, bits=bits, group=group, less=less, shuffled=shuffled), options


_TILES = {"quant_method": "fp8", "weight_block_size": [24, 64]}  # which leaves short ones
_IN_TILES = partial(fp8, tile=(24, 64), name="weight_scale_inv")
_INTS = {"type": "int", "strategy": "group", "group_size": 32}
_MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FORMATS = {  # each has its writer, and its options. Those without a method go in ModelOpt's file.
    "fp8 block": (_IN_TILES, _TILES),
    "fp8 block e8m0": (partial(_IN_TILES, power=torch.float8_e8m0fnu), _TILES),
    "fp8 row": (partial(fp8, tile=(1, None)), {"quant_method": "fbgemm_fp8"}),
    "fp8 tensor": (fp8, {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}),
    "nvfp4": (nvfp4, {"quant_algo": "NVFP4", "group_size": 16}),
    "gptq": by_gptq(),
    "gptq v2, act-order": by_gptq(less=0, shuffled=True, group=64),
    "gptq 8 bits, by row": by_gptq(bits=8, group=None),
    "gptq 2 bits": by_gptq(bits=2),
    "awq": (partial(gptq, awq=True), {"quant_method": "awq", "group_size": 32, "version": "GEMM"}),
    "ct int4": by_compressed_tensors("pack-quantized", num_bits=4, **_INTS),
    "ct int4 zeros": by_compressed_tensors("pack-quantized", num_bits=4, symmetric=False, **_INTS),
    "ct int8 packed": by_compressed_tensors("pack-quantized", num_bits=8, strategy="channel"),
    "ct int8": by_compressed_tensors(
        "int-quantized", num_bits=8, strategy="channel", symmetric=False
    ),
    "ct fp8 row": by_compressed_tensors(
        "float-quantized", num_bits=8, type="float", strategy="channel"
    ),
    "ct fp8 block": by_compressed_tensors(
        "float-quantized", num_bits=8, type="float", strategy="block", block_structure=[16, 32]
    ),
    "ct nvfp4": by_compressed_tensors(
        "nvfp4-pack-quantized",
        **{"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
        scale_dtype="torch.float8_e4m3fn",
    ),
    "ct mxfp4": by_compressed_tensors("mxfp4-pack-quantized", num_bits=4, **_MX),
    "ct mxfp8": by_compressed_tensors("mxfp8-quantized", num_bits=8, **_MX),
    "nf4": (four_bit, _BNB),
    "nf4 nested": (partial(four_bit, nested=True), _BNB),
    "fp4": (partial(four_bit, kind="fp4"), _BNB | {"bnb_4bit_quant_type": "fp4"}),
    "bnb int8": (eight_bit, {"quant_method": "bitsandbytes", "load_in_8bit": True}),
}


def state(folder, options):
    if "quant_method" in options:
        with editing_config(folder) as config:
            config["quantization_config"] = options
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": options}))


def quantised(folder, format, layout="llama", choose=None, **sizes):
    """Writes a checkpoint in `folder`, and gives the widened weights by name.

    `choose` gives a module its format, or None. By default all in the blocks but routers have one.
    """
    folder.mkdir(exist_ok=True)
    write_checkpoint(folder, CONFIGS[layout] | SIZES | sizes, seed=0)
    widened = {}
    with editing_tensors(folder) as tensors, torch.random.fork_rng():
        torch.manual_seed(0)
        for name, weight in sorted(tensors.items()):
            module = name.removesuffix(".weight")
            usual = format if ".layers." in name and not module.endswith("gate") else None
            if weight.ndim == 2 and (own := choose(module) if choose else usual):
                stored, widened[name] = FORMATS[own][0](tensors.pop(name))
                tensors |= {f"{module}.{part}": t.contiguous() for part, t in stored.items()}
    state(folder, FORMATS[format][1])
    return widened


def plain(folder, widened, layout="llama", **sizes):
    """The same model, with its weights stored widened."""
    folder.mkdir(exist_ok=True)
    write_checkpoint(folder, CONFIGS[layout] | SIZES | sizes, seed=0)
    with editing_tensors(folder) as tensors:
        tensors |= {name: weight.contiguous() for name, weight in widened.items()}
    return folder


def gpt_oss(folder):
    """Its experts in MXFP4. `down_proj` is square, as in the published models."""
    write_checkpoint(folder, CONFIGS["gpt_oss"] | SIZES | {"intermediate_size": 96}, seed=0)
    with editing_tensors(folder) as tensors, torch.random.fork_rng():
        torch.manual_seed(0)
        for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
            blocks = pairs(tensors.pop(name).mT)[0].unflatten(-1, (-1, 16))
            tensors[f"{name}_blocks"] = blocks
            tensors[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1]).byte()
    state(folder, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
