"""Weights as bitsandbytes saves them, in four bits or in eight."""

import json
import math

import torch

from llmlab.kernels.formats.packed import Parts
from llmlab.kernels.formats.scaled import Integers, Table
from llmlab.models.checkpoint.formats.tensor_file import Scale
from llmlab.models.checkpoint.quantised.group import REALS, Shape, Unreadable, Weight, count

STATE = ".quant_state.bitsandbytes__"  # then "nf4" or "fp4"
_LARGEST_STATE = 4096  # bytes


class FourBitWeight(Weight):
    """Indices into a table. Groups run through the flattened matrix, and may have nested scales."""

    format: Table

    def _take_all(self, marker: str) -> None:
        name = self.name
        kind = next((k for k in ("nf4", "fp4") if name + STATE + k in self._files), "nf4")
        state = self._state(name + STATE + kind)
        match state:
            case {"shape": [int(rows), int(columns)], "blocksize": int(size)} if (
                min(rows, columns, size) > 0 and columns % 2 == size % 2 == 0
            ):
                self.shape, self._size = (rows, columns), size
            case _:
                raise Unreadable(f"{name}{STATE}{kind} gives no even width and block size")
        self.format, groups = Table(kind, math.gcd(size, columns)), count(rows * columns, size)
        storage = self._take(name, (torch.uint8, *REALS)).dtype  # FSDP needs its bytes as floats
        self._codes = self._take(name, [storage], (count(rows * columns // 2, storage.itemsize),))
        self._table = self._take(f"{name}.quant_map", REALS, (16,))
        self._nested = "nested_offset" in state
        self._scales = self._take(
            f"{name}.absmax", [torch.uint8] if self._nested else REALS, (groups,)
        )
        self.scale_tensors = (self._scales,)
        if self._nested:
            match state:
                case {"nested_blocksize": int(run), "nested_offset": float(offset)} if run > 0:
                    self._run, self._offset = run, offset
                case _:
                    raise Unreadable(f"{name}{STATE}{kind} gives no nested block size and offset")
            self._outer = self._take(f"{name}.nested_absmax", REALS, (count(groups, run),))
            self._outer_table = self._take(f"{name}.nested_quant_map", REALS, (256,))
            self.scale_tensors = (self._outer, self._outer_table)

    def _state(self, name: str) -> dict[str, object]:
        text = self._take(name, [torch.uint8]).peek().flatten()[:_LARGEST_STATE]
        try:
            state = json.loads(bytes(text.tolist()))
        except (ValueError, RecursionError):
            state = None
        if not isinstance(state, dict):
            raise Unreadable(f"{name} holds no settings in JSON")
        return state

    def _parts(self, matrix: int | None) -> Parts:
        rows, columns = self.shape
        codes = self._codes.view().view(torch.uint8)[: rows * columns // 2].view(rows, -1)
        if self._nested:
            outer = self._outer.values()[
                torch.arange(*self._scales.shape, device="cpu") // self._run
            ]
            scales = self._outer_table.values()[self._scales.view().int()] * outer + self._offset
        else:
            scales = self._scales.values()
        starts = torch.arange(0, rows * columns, self.format.group, device="cpu")
        return {
            "codes": codes >> 4 | codes << 4,  # here the first code of a byte is the high one
            "scales": scales[starts // self._size].view(rows, -1),
            "table": self._table.values(),
        }

    def scales_of(self, index: Shape) -> list[Scale]:
        group = (index[0] * self.shape[1] + index[1]) // self._size
        if not self._nested:
            return [self._scales.scale(group)]
        code = int(self._scales.view()[group])
        return [self._outer.scale(group // self._run), self._outer_table.scale(code)]


class EightBitWeight(Weight):
    """Signed bytes, and each row's largest magnitude."""

    def _take_all(self, marker: str) -> None:
        self._codes = self._take_codes(self.name, torch.int8, 2)
        self.shape = rows, columns = self._codes.shape
        self.format = Integers(8, columns, torch.float32)
        self._scales = self._take(self.name.removesuffix("weight") + "SCB", REALS, (rows, 1))
        self.scale_tensors = (self._scales,)
        order = f"{self.name}_format"
        if order in self._files and self._take(order, [torch.uint8], ()).peek().any():
            raise Unreadable(f"{order} says that the codes are in one GPU's order, and not by row")

    def _parts(self, matrix: int | None) -> Parts:
        codes = self._codes.view().view(torch.uint8) ^ 128
        return {"codes": codes, "scales": self._scales.values() / 127}

    def scales_of(self, index: Shape) -> list[Scale]:
        return [self._scales.scale(index[0], 0)]
