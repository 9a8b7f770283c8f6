"""The options with which llama.cpp's `llama-quantize` gives each tensor the format chosen here."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from llmlab.inspect.shrinking.matrices import FORMATS, Choice, Matrix
from llmlab.kernels.formats.blocks import block_names
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.layout import Layout, parameters
from llmlab.models.architecture.param import Params
from llmlab.models.architecture.spec import Spec
from llmlab.models.checkpoint.gguf import names
from llmlab.models.checkpoint.gguf.architectures.stated import Stated
from llmlab.models.program.settings import Settings

_FLOATS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_OWN_OPTION = {
    "token_embd.weight": "--token-embedding-type",
    "output.weight": "--output-tensor-type",
}


class Recipe(NamedTuple):
    """`llama-quantize OPTIONS in.gguf out.gguf TYPE`, or else why there is no such command."""

    options: Sequence[str] = ()
    type: str = ""
    obstacle: str = ""


def recipe_for(
    files: Sequence[Params], matrices: Sequence[Matrix], choice: Choice, settings: Settings
) -> Recipe:
    """`files` are from `as_converted`."""
    types, n_blocks = dict[str, str](), len(settings.dtypes) - 2
    for matrix in matrices:
        format = choice[matrix.name] or matrix.own
        if format not in (*_FLOATS, *block_names()) or format == "nvfp4":  # GGUF's is another
            return Recipe(obstacle=f"{matrix.name} stays in {format}, which it cannot make")
        for use, file in product(matrix.uses, files):
            types[file[use.unit][use.role].name] = _FLOATS.get(format, format)
    for unit, own in files[0].items():  # llmlab does not pack a matrix for each head, and it would
        by_head = (param for param in own.values() if len(param.shape) == 3 and not param.routed)
        types |= {p.name: _FLOATS[settings.dtypes[unit]] for p in by_head if p.name not in types}

    # It ignores --tensor-type unless the type of the file is quantised, and none is all MXFP4.
    counts = Counter(kind for kind in types.values() if kind in FORMATS and kind != "mxfp4")
    base = counts.most_common(1)[0][0] if counts else "q8_0"
    is_packed = any(use.param.stored_format for matrix in matrices for use in matrix.uses)
    options = ["--pure", *["--allow-requantize"] * is_packed]
    blocks: dict[tuple[str, str], list[str]] = {}
    for name, kind in types.items():
        if name in _OWN_OPTION:
            options += [_OWN_OPTION[name], kind]
        elif not name.startswith("blk."):  # even in `base`, or it may follow the token embedding
            options += ["--tensor-type", f"^{_pattern(name)}$={kind}"]
        elif kind != base:
            _, block, rest = name.split(".", 2)
            blocks.setdefault((rest, kind), []).append(block)
    alike: dict[tuple[str, str], list[str]] = {}
    for (rest, kind), numbers in sorted(blocks.items()):
        which = "[0-9]+" if len(numbers) == n_blocks else _any_of(sorted(numbers, key=int))
        alike.setdefault((which, kind), []).append(_pattern(rest.removesuffix(".weight")))
    for (which, kind), modules in alike.items():
        options += ["--tensor-type", rf"^blk\.{which}\.{_any_of(modules)}\.weight$={kind}"]
    return Recipe(options, base.upper())


def _any_of(patterns: Sequence[str]) -> str:
    return f"({'|'.join(patterns)})" if patterns[1:] else patterns[0]


def _pattern(name: str) -> str:
    return re.escape(name).replace(r"\*", "[0-9]+")


@dataclass(frozen=True)
class _Converted(Stated):
    """Stands for a file that llama.cpp's converter writes without its --fuse options."""

    optional: Sequence[str] = ()  # those that it has, of the tensors that not all files have

    def has(self, name: str) -> bool:
        return name in self.optional


def as_converted(spec: Spec, params: Params) -> list[Params]:
    """The parameters in GGUF, twice: converters differ in which matrices they keep in one."""
    if params["embed"]["embed.weight"].name == "token_embd.weight":
        return [params]

    def fused(first: str, second: str) -> bool:
        pairs = ([own.get(f"{x}.weight") for x in (first, second)] for own in params.values())
        return any(a and b and a.name == b.name for a, b in pairs)

    always = ["attn_k_b.weight", *["ssm_ba.weight"] * fused("delta.b", "delta.a")]
    whole = ["ffn_gate_up_exps.weight"] * fused("moe.pre", "moe.pre_linear")
    if fused("delta.q", "delta.z"):
        whole.append("ssm_in.weight")
    elif not any(block.experts for block in spec.blocks):  # it joins these for a dense Qwen3.5
        whole += ["attn_qkv_gate.weight", "ssm_beta_alpha.weight"]
    architecture = "phi3" if spec.family == "phi3" else "llama"  # no other has names of its own
    options = Config({"block_count": spec.n_blocks}, "")
    files = (_Converted(architecture, options, {}, "", has) for has in (always, always + whole))
    inner = {"qkv": ""} if fused("attn.q", "attn.k") else {}
    original = Layout(prefix="", block="", outer={}, inner=inner)
    return [parameters(spec, names.converted(f, spec, original, quantised=False)) for f in files]
