"""The formats of packed weights. `packed.py` has the value that holds one, whatever its format."""

from collections.abc import Mapping

from llmlab.errors import unknown
from llmlab.kernels.formats.blocks import Blocks, block_names
from llmlab.kernels.formats.packed import Format
from llmlab.kernels.formats.scaled import Fp8, Nvfp4

# Those that llmlab can make from floats, widest first. It can read many more.
PACKABLE: Mapping[str, Format] = {
    each.name: each
    for each in (
        Blocks("q8_0"),
        Fp8(),
        *map(Blocks, ("q5_1", "q5_0", "q4_1")),
        Nvfp4(),
        *map(Blocks, ("q4_0", "mxfp4")),
    )
}


def check_name(name: object) -> str:
    """The name of any format that llmlab reads."""
    known = [*PACKABLE, "int2", "int4", "int8", "nf4", "fp4", *block_names()]
    if not isinstance(name, str) or name.strip().lower() not in known:
        raise unknown("format", name, dict.fromkeys(known))
    return name.strip().lower()


def packable(name: object) -> Format:
    if not isinstance(name, str) or name.strip().lower() not in PACKABLE:
        raise unknown("format", name, PACKABLE)
    return PACKABLE[name.strip().lower()]
