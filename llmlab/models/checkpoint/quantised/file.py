"""Presents the tensors of each quantised weight as one, under the weight's plain name."""

import re
from collections.abc import Mapping
from typing import BinaryIO

import torch
from torch import Tensor

from llmlab.kernels.formats.packed import Format, Packed
from llmlab.models.checkpoint.formats.tensor_file import Entry, Malformed, Scale, TensorFile
from llmlab.models.checkpoint.quantised.bitsandbytes import STATE, EightBitWeight, FourBitWeight
from llmlab.models.checkpoint.quantised.floats import Fp8Weight, Mxfp4Weight, Nvfp4Weight
from llmlab.models.checkpoint.quantised.group import DTYPES, E4M3, Stored, Unreadable, Weight
from llmlab.models.checkpoint.quantised.integers import AwqWeight, CompressedWeight, GptqWeight
from llmlab.models.checkpoint.quantised.stated import Quantisation

_UNUSED = re.compile(
    r"(\.(input|output|[qkv]|kv|prob)_(scale|global_scale|scale_ub|zero_point)"
    r"|[._]activation_scale|_proj\.[kv]_bias)$"
)
_READERS: Mapping[torch.dtype | None, type[Weight]] = {  # of codes under the weight's own name
    E4M3: Fp8Weight,
    torch.uint8: Nvfp4Weight,
    torch.int8: CompressedWeight,
}


class QuantisedFile(TensorFile):
    """The weights whose tensors lie in these shards. `read` and `view` widen them to float32."""

    entries: dict[str, Entry]

    def __init__(self, shards: tuple[TensorFile, ...]) -> None:
        self.path, self._shards, self.entries = shards[0].path, shards, {}
        self._weights: dict[str, Weight] = {}

    @property
    def shards(self) -> tuple[TensorFile, ...]:
        return self._shards

    def add(self, weight: Weight) -> None:
        self._weights[weight.name] = weight
        self.entries[weight.name] = Entry(weight.shape, torch.float32, weight.format.name)

    def verify(self) -> None:
        for shard in self._shards:
            shard.verify()

    def unmap(self) -> None:
        for shard in self._shards:
            shard.unmap()

    def read(self, name: str) -> Tensor:
        self.verify()
        try:
            tensor = self.view(name)
        finally:
            self.unmap()
        self.verify()
        return tensor

    def view(self, name: str, rows: Tensor | None = None) -> Tensor:
        """`rows` index the first axis, which is the experts in a stack. Only those are widened."""
        weight = self._weights[name]
        if len(weight.shape) == 2:
            return weight.packed().widened() if rows is None else weight.packed().rows(rows)
        matrices = range(weight.shape[0]) if rows is None else rows.tolist()
        wide = torch.empty(len(matrices), *weight.shape[1:], dtype=torch.float32, device="cpu")
        for room, matrix in zip(wide, matrices, strict=True):
            room.copy_(weight.packed(matrix).widened())
        return wide

    def format_of(self, name: str) -> Format | None:
        return self._weights[name].format if name in self._weights else None

    def packed(self, name: str, matrix: int | None = None) -> Packed:
        weight = self._weights[name]
        if matrix is not None or len(weight.shape) == 2:
            return weight.packed(matrix)
        data = torch.stack([weight.packed(each).data for each in range(weight.shape[0])])
        return Packed(weight.format, weight.shape, data)

    def turn(self, name: str) -> None:
        """The other formats are packed along the inputs, so they are `[out, in]` already."""
        if isinstance(weight := self._weights.get(name), Fp8Weight):
            weight.turn()
            self.add(weight)

    def scales_of(self, name: str, index: tuple[int, ...]) -> list[Scale]:
        return self._weights[name].scales_of(index)

    def scale_tensors(self, name: str) -> tuple[Stored, ...]:
        return self._weights[name].scale_tensors if name in self._weights else ()

    def _index(self, file: BinaryIO, size: int) -> Mapping[str, Entry]:
        raise NotImplementedError("Its shards have the indices.")

    def _read(self, file: BinaryIO, name: str) -> Tensor:
        raise NotImplementedError("It reads through its shards.")


def presented(files: Mapping[str, TensorFile], stated: Quantisation) -> dict[str, TensorFile]:
    """The checkpoint's tensors, with one for each quantised weight.

    A weight that cannot be read has a `Malformed` entry, since the model may not need it.
    """
    found = {name: file for name, file in files.items() if not is_unused(name)}
    by_shards: dict[tuple[TensorFile, ...], QuantisedFile] = {}
    for marker, shard in files.items():
        if not (kind := _recognised(marker, files, stated)):
            continue
        name, reader = kind
        try:
            weight = reader(name, marker, files, stated)
            if name in files and name not in weight.members:
                raise Unreadable(f"{name} is stored both as it is and as {marker}")
        except Unreadable as problem:
            found[name] = broken = QuantisedFile((shard,))
            broken.entries[name] = Malformed((), None, "malformed", str(problem))
            continue
        for member in weight.members:
            found.pop(member, None)
        shards = tuple(dict.fromkeys(member.file for member in weight.members.values()))
        found[name] = file = by_shards.setdefault(shards, QuantisedFile(shards))
        file.add(weight)
    for shard in set(files.values()):
        shard.unmap()
    return found


def is_unused(name: str) -> bool:
    """Whether it is a scale of activations or of the KV cache, which llmlab does not quantise."""
    return bool(_UNUSED.search(name))


def _recognised(
    name: str, files: Mapping[str, TensorFile], stated: Quantisation
) -> tuple[str, type[Weight]] | None:
    """If this tensor holds codes, the name of their weight, and its reader."""
    dtype = _dtype(files, name)
    if name.endswith(".qweight") and stated.method in ("GPTQ", "AWQ"):
        reader = GptqWeight if stated.method == "GPTQ" else AwqWeight
        return name.removesuffix("qweight") + "weight", reader
    if name.endswith("_blocks") and dtype == torch.uint8:
        return name.removesuffix("_blocks"), Mxfp4Weight
    if name.endswith(".weight_packed"):
        plain = name.removesuffix("_packed")
        if dtype != torch.uint8:
            return plain, CompressedWeight
        nvfp4 = f"{plain}_global_scale" in files or _dtype(files, f"{plain}_scale") == E4M3
        return plain, Nvfp4Weight if nvfp4 else Mxfp4Weight
    if not name.endswith((".weight", "_proj")):
        return None
    if stated.method == "bitsandbytes":
        if dtype == torch.uint8 or any(name + STATE + kind in files for kind in ("nf4", "fp4")):
            return name, FourBitWeight
        return (name, EightBitWeight) if dtype == torch.int8 else None
    return (name, _READERS[dtype]) if dtype in _READERS else None


def _dtype(files: Mapping[str, TensorFile], name: str) -> torch.dtype | None:
    """Of a tensor that is not of ordinary floats."""
    return DTYPES.get(files[name].entries[name].stored_as) if name in files else None
