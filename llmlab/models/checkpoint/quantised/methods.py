"""Reads each quantiser's options, and refuses by name those that llmlab does not have."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from llmlab.kernels.formats.blocks import Blocks
from llmlab.kernels.formats.packed import Format
from llmlab.kernels.formats.scaled import Fp8, Integers, Nvfp4, Table
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.checkpoint.folder import Folder
from llmlab.models.checkpoint.quantised import names
from llmlab.models.checkpoint.quantised.stated import WHOLE_ROW, Quantisation, Rule
from llmlab.models.checkpoint.unsupported import quantised
from llmlab.models.files import read_json

MODELOPT_CONFIG = "hf_quant_config.json"
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # of older quantisers
_SKIPPED = ("modules_to_not_convert", "ignored_layers")
_MODELOPT: Mapping[str, Format] = {
    "FP8": Fp8(),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8(),
    "FP8_PB_WO": Fp8(128, 128),
    "MXFP8": Fp8(1, 32),
    "NVFP4": Nvfp4(),
    "W4A16_NVFP4": Nvfp4(),
}
_WEIGHTS_ONLY = ("FP8_PB_WO", "W4A16_NVFP4")
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


class _Refused(Exception):
    """Its arguments are the kind of quantisation, and the options and key that show it."""


def read_quantisation(folder: Folder, config: Config) -> Quantisation | None:
    """From `config.json` and the quantiser's own file. None if they say of no quantisation."""
    found = []
    for method, options in _sections(folder, config):
        try:
            if method not in _METHODS:
                raise _Refused(_NAMES.get(method, method[:40]), options, "quant_method")
            stated = _METHODS[method](options, config)
        except _Refused as refused:
            families.family_of(config)  # without that, another copy would not help
            kind, where, key = refused.args
            value = where.values.get(key)
            evidence = f"says {key} = {json.dumps(value):.60}" if value is not None else "shows it"
            raise quantised(folder.name, kind, f"its config {evidence}") from None
        found.append(replace(stated, text=json.dumps(options.values)))
    if not found:
        return None
    return replace(  # ModelOpt may have packed some modules of a checkpoint that was FP8 already
        found[-1],
        rules=[rule for each in found for rule in each.rules],
        activations=any(each.activations for each in found),
        cache=any(each.cache for each in found),
        text="".join(each.text for each in found),
    )


def _sections(folder: Folder, config: Config) -> list[tuple[str, Config]]:
    """Each method that the checkpoint names, with its options."""
    found, listing = [], folder.listing()
    if MODELOPT_CONFIG in listing:
        whole = _file(folder, MODELOPT_CONFIG)
        nested = "quantization" in whole.values
        found.append(("modelopt", whole.section("quantization") if nested else whole))
    has_text = isinstance(config.values.get("text_config"), dict)
    for within in (config, config.section("text_config")) if has_text else (config,):
        for key in ("quantization", "quantization_config", "compression_config"):
            if within.values.get(key) and isinstance(within.values[key], dict):
                options = within.section(key)
                method = "mlx" if key == "quantization" else _method(options)
                return found if found and method == "modelopt" else [*found, (method, options)]
    own = [(method, _file(folder, file)) for file, method in _OWN_FILES.items() if file in listing]
    return found or [(str(each.values.get("quant_method", m)).lower(), each) for m, each in own[:1]]


def _file(folder: Folder, name: str) -> Config:
    path = folder.require(name)
    return Config(read_json(path), str(path))


def _method(options: Config) -> str:
    values = options.values
    if isinstance(method := values.get("quant_method"), str):
        return "modelopt" if method.lower().startswith("modelopt") else method.lower()
    if values.get("load_in_8bit") or values.get("load_in_4bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in values else "an unnamed method"


def _only(options: Config, key: str, kind: str, *read: object) -> None:
    """Refuse an option unless it is absent, empty or as given. `{}` in `kind` is its value."""
    value = options.values.get(key)
    if value not in (None, {}, []) and (value.lower() if type(value) is str else value) not in read:
        raise _Refused(kind.format(f"{value!s:.40}"), options, key)


def _tile(options: Config, key: str) -> Fp8:
    match options.values.get(key):
        case [int(rows), int(columns)] if 0 < rows < 2**31 and 0 < columns < 2**31:
            return Fp8(rows, columns)
    raise options.error(key, "must be a tile's rows and columns, such as [128, 128]")


def _group(options: Config, *keys: str, default: int = 128) -> int:
    return max(WHOLE_ROW, options.size(*keys, default=default, least=-1))


def _fp8(options: Config, config: Config) -> Quantisation:
    _only(options, "fmt", "FP8 as {}", "e4m3", "float8_e4m3fn")
    format = (
        _tile(options, "weight_block_size") if options.values.get("weight_block_size") else Fp8()
    )
    rule = Rule(format, ignored=names.as_transformers(names.listed(options, *_SKIPPED)))
    return Quantisation("FP8", [rule], True, options.values.get("kv_cache_scheme") is not None)


def _mxfp4(options: Config, config: Config) -> Quantisation:
    ignored = names.as_transformers(names.listed(options, *_SKIPPED))
    return Quantisation("MXFP4", [Rule(Blocks("mxfp4"), ignored=ignored, kinds=["experts"])])


def _modelopt(options: Config, config: Config) -> Quantisation:
    def algorithm(of: Config) -> str:
        _only(of, "quant_algo", "ModelOpt's {}", *map(str.lower, _MODELOPT))
        name = str(of.values.get("quant_algo")).upper()
        if name not in _MODELOPT:
            raise of.error("quant_algo", "must name the quantisation, such as FP8")
        if "NVFP4" in name:
            _only(of, "group_size", "NVFP4 in groups of {}", 16)
        return name

    values = options.values
    ignored = names.as_modelopt(names.listed(options, "exclude_modules", "ignore"))
    cache = bool(values.get("kv_cache_quant_algo") or values.get("kv_cache_scheme"))
    modules: dict[str, list[str]] = {}  # by algorithm
    if values.get("quant_algo") == "MIXED_PRECISION":
        if not (layers := options.section("quantized_layers")).values:
            raise options.error("quantized_layers", "must give each module's quant_algo")
        for module in layers.values:
            modules.setdefault(algorithm(layers.section(module)), []).append(module)
        rules = [Rule(_MODELOPT[a], names.as_modelopt(m), ignored, ()) for a, m in modules.items()]
    elif cache and values.get("quant_algo") is None:
        rules = []
    else:
        modules = {algorithm(options): []}
        rules = [Rule(_MODELOPT[each], ignored=ignored) for each in modules]
    return Quantisation("ModelOpt", rules, bool(modules.keys() - _WEIGHTS_ONLY), cache)


def _compressed_tensors(options: Config, config: Config) -> Quantisation:
    _only(options, "transform_config", "compressed-tensors' transforms, such as Hadamard's")
    _only(options.section("sparsity_config"), "format", "compressed-tensors' sparsity", "dense")
    groups, ignored = (
        options.section("config_groups"),
        names.as_compressed_tensors(options, "ignore"),
    )
    rules, activations = [], False
    for group in map(groups.section, groups.values):
        activations |= any(group.values.get(f"{end}_activations") for end in ("input", "output"))
        if group.values.get("weights"):
            stored = group if group.values.get("format") else options
            _only(stored, "format", "compressed-tensors' format {}", *_COMPRESSED_FORMATS)
            packed = stored.values.get("format") == "pack-quantized"
            targets = names.listed(group, "targets")
            kinds = ["linear", "experts", "head"] * ("Linear" in targets)
            kinds += ["table"] * ("Embedding" in targets)
            format = _scheme(group.section("weights"), config, packed)
            rules.append(
                Rule(format, names.as_compressed_tensors(group, "targets"), ignored, kinds)
            )
    cache = bool(options.values.get("kv_cache_scheme"))
    return Quantisation("compressed-tensors", rules, activations, cache)


def _scheme(weights: Config, config: Config, packed: bool) -> Format:
    """The format of one of compressed-tensors' groups."""
    bits, group = weights.size("num_bits", default=8), _group(weights, "group_size", default=-1)
    strategy, symmetric = weights.values.get("strategy"), weights.flag("symmetric", default=True)
    if weights.choice("type", ("int", "float"), default="int") == "int":
        _only(weights, "num_bits", "compressed-tensors' integers of {} bits", 2, 4, 8)
        _only(weights, "strategy", "integers with a scale by {}", "tensor", "channel", "group")
        reordered = weights.values.get("actorder") in (True, "group", "dynamic")
        # The scales have the model's dtype. A plan needs only their size, and a file says the rest.
        wide = "float32" in (config.values.get("dtype"), config.values.get("torch_dtype"))
        dtype = torch.float32 if wide else torch.bfloat16
        return Integers(bits if packed else 8, group, dtype, not symmetric, reordered)
    _only(weights, "num_bits", "compressed-tensors' floats of {} bits", 4, 8)
    _only(weights, "symmetric", "floats that have zero points", True)
    if bits == 8:
        return _tile(weights, "block_structure") if strategy == "block" else Fp8(1, group or None)
    if group not in (16, 32):
        raise _Refused(f"FP4 in groups of {group}", weights, "group_size")
    return Nvfp4() if group == 16 else Blocks("mxfp4")


def _gptq(options: Config, config: Config) -> Quantisation:
    def format(of: Config) -> Integers:
        _only(of, "bits", "{}-bit GPTQ", 2, 4, 8)
        reordered = of.flag("desc_act", default=False)
        return Integers(of.size("bits"), _group(of, "group_size"), zeros=True, reordered=reordered)

    for key in ("checkpoint_format", "format"):
        _only(options, key, "GPTQ in the order of {}", "gptq", "gptq_v2")
    _only(options, "is_marlin_format", "GPTQ in the order of marlin", False)
    _only(options, "pack_dtype", "GPTQ packed in {}", "int32")
    _only(options, "rotation", "GPTQ after a rotation, such as Hadamard's")
    _only(options, "adapter", "GPTQ with an adapter")
    rules, skipped, changes = [], [], options.section("dynamic")
    for key in changes.values:  # "-:" and a pattern leaves modules out; "+:" changes their options
        pattern = names.regex(options, "dynamic", key.removeprefix("+:").removeprefix("-:"))
        if key.startswith("-:"):
            skipped.append(pattern)
        else:
            changed = options.overriding(**changes.section(key).values)
            rules.append(Rule(format(changed), pattern.match, kinds=()))
    kinds = ["linear", "experts"] + ["head"] * options.flag("lm_head", default=False)
    match options.values.get("modules_in_block_to_quantize"):
        case [*steps] if steps and all(isinstance(step, list) for step in steps):
            chosen = names.as_transformers(str(module) for step in steps for module in step)
            rules.append(Rule(format(options), chosen, kinds=kinds[2:]))
        case _:
            rules.append(Rule(format(options), kinds=kinds))

    def ignored(module: str) -> bool:
        return any(pattern.match(module) for pattern in skipped)

    version = options.values.get("checkpoint_format") or options.values.get("format")
    rules = [replace(rule, ignored=ignored) for rule in rules]
    return Quantisation("GPTQ", rules, zeros_less_one=str(version).lower() != "gptq_v2")


def _awq(options: Config, config: Config) -> Quantisation:
    for key in ("version", "format"):
        _only(options, key, "AWQ in the order of {}", "gemm")
    for key in ("bits", "w_bit"):
        _only(options, key, "{}-bit AWQ", 4)
    _only(options, "zero_point", "AWQ without zero points", True)
    if options.values.get("backend") == "llm-awq":
        raise _Refused("AWQ in the order of llm-awq", options, "backend")
    format = Integers(4, _group(options, "group_size", "q_group_size"), zeros=True)
    ignored = names.as_transformers(names.listed(options, *_SKIPPED))
    return Quantisation("AWQ", [Rule(format, ignored=ignored)])


def _bitsandbytes(options: Config, config: Config) -> Quantisation:
    ignored = names.as_transformers(names.listed(options, "llm_int8_skip_modules"))
    if options.values.get("load_in_8bit"):
        format = Integers(8, WHOLE_ROW, torch.float32)
        return Quantisation("bitsandbytes", [Rule(format, ignored=ignored)], activations=True)
    table = Table(options.choice("bnb_4bit_quant_type", ("nf4", "fp4"), default="fp4"), 64)
    return Quantisation("bitsandbytes", [Rule(table, ignored=ignored)])


_METHODS: Mapping[str, Callable[[Config, Config], Quantisation]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
}
_NAMES = {"exl2": "EXL2", "exl3": "EXL3", "mlx": "MLX", "hqq": "HQQ", "aqlm": "AQLM"}
