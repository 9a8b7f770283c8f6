"""One `torch.save` file, such as `pytorch_model.bin`.

It is a zip from PyTorch 1.6 on, and a bare stream before that. Both hold a pickle that describes
the tensors, and then the bytes of their storages. Only the pickle is read here, to find where each
tensor lies.
"""

import io
import math
import pickle
import re
import struct
import zipfile
import zlib
from typing import BinaryIO

import torch

from llmlab.dtypes import dtype_name
from llmlab.errors import CheckpointError
from llmlab.models.checkpoint.formats.mapped_file import FLOATS, MappedFile, Span
from llmlab.models.checkpoint.formats.torch_pickle import NotWeights, SavedTensor, Storage, unpickle

_LARGEST_PICKLE = 2**24  # bytes
_PROTOCOL_2 = b"\x80\x02"  # how a pickle starts in `torch.save`'s default protocol
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature; lengths of the name and the extra field
_ZIP_SIGNATURE = b"PK\x03\x04"
_SAVE_AGAIN = (
    "If you trust it, open it with torch.load, and save the model with save_pretrained or its "
    "state_dict() alone with torch.save"
)

_Storages = dict[str, range]  # by key: the bytes of the file that each takes


class TorchFile(MappedFile):
    def _index(self, file: BinaryIO, size: int) -> dict[str, Span]:
        head = file.read(32)
        file.seek(0)
        try:
            if head.startswith(_ZIP_SIGNATURE):
                saved, storages = self._index_zip(file, size)
            elif _STREAM_MAGIC.to_bytes(10, "little") in head:
                saved, storages = self._index_stream(file, size)
            else:
                raise self._damaged("is truncated or not a file of torch.save")
        except NotWeights as error:
            raise self._not_weights(f"it needs {error!s:.100}, and llmlab runs no code") from None
        except (CheckpointError, OSError):
            raise
        except Exception as error:  # unpickling damaged data can raise almost anything
            raise self._damaged(f"is truncated or damaged ({error!s:.100})") from None

        if not isinstance(saved, dict):
            raise self._not_weights("it holds no mapping of names to tensors")
        for name, value in saved.items():
            if not isinstance(name, str) or not isinstance(value, SavedTensor):
                raise self._not_weights(f"its entry {name!r:.100} is not a named tensor")
        return {name: self._span(name, t, storages[t.key]) for name, t in saved.items()}

    def _index_zip(self, file: BinaryIO, size: int) -> tuple[object, _Storages]:
        """What was saved, and where its storages are. `torch.load` makes none of these checks."""
        with zipfile.ZipFile(file) as archive:  # every record is in one folder, of any name
            records = {info.filename.partition("/")[2]: info for info in archive.infolist()}

        def seek(name: str) -> zipfile.ZipInfo:
            if name not in records:
                raise ValueError(f"it has no record {name}")
            record = records[name]
            if record.compress_type != zipfile.ZIP_STORED:
                raise self._damaged("has been compressed, so it cannot be mapped", _SAVE_AGAIN)
            file.seek(min(max(record.header_offset, 0), size))
            signature, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            start = file.seek(sum(lengths), io.SEEK_CUR)
            if signature != _ZIP_SIGNATURE or start + record.file_size > size:
                raise ValueError(f"its record {name} is not where it should be")
            return record

        if "byteorder" in records and file.read(min(seek("byteorder").file_size, 8)) != b"little":
            raise self._big_endian()
        record = seek("data.pkl")
        if record.file_size > _LARGEST_PICKLE:
            raise self._not_weights(f"its pickle is longer than {_LARGEST_PICKLE:,} bytes")
        pickled = file.read(record.file_size)
        if record.CRC not in (0, zlib.crc32(pickled)):  # PyTorch can be told to write none
            raise ValueError("the checksum of its list of tensors does not match")
        storages = {}
        for name in records:
            if name.startswith("data/"):
                nbytes = seek(name).file_size
                storages[name.removeprefix("data/")] = range(file.tell(), file.tell() + nbytes)
        if pickled.startswith(_PROTOCOL_2):
            return self._load_on_meta(file, storages), storages
        stated: dict[str, Storage] = {}
        saved = unpickle(io.BytesIO(pickled), stated)
        for key, storage in stated.items():
            if len(storages[key]) != storage.nbytes:
                raise ValueError(f"its storage {key} has the wrong size")
        return saved, storages

    def _load_on_meta(self, file: BinaryIO, storages: _Storages) -> object:
        """On the meta device, `torch.load` reads no values and notes each storage's offset."""
        file.seek(0)
        try:
            saved = torch.load(file, map_location="meta", weights_only=True, mmap=False)
        except pickle.UnpicklingError as error:
            if needed := re.search(r"GLOBAL (\S+)", str(error)):
                raise NotWeights(needed[1]) from None
            raise ValueError("its list of tensors cannot be unpickled") from None
        except NotImplementedError:
            raise NotWeights(
                "a kind of tensor that is not plain, such as a quantised one"
            ) from None
        if not isinstance(saved, dict):
            return saved
        keys = {place: key for key, place in storages.items()}  # all empty ranges are equal
        return {
            name: self._located(name, value, keys) if isinstance(value, torch.Tensor) else value
            for name, value in saved.items()
        }

    def _located(self, name: object, tensor: torch.Tensor, keys: dict[range, str]) -> SavedTensor:
        if tensor.is_neg() or tensor.layout != torch.strided:
            raise NotWeights("a negated view or a sparse tensor")
        storage = tensor.untyped_storage()
        start = getattr(storage, "_checkpoint_offset", None)
        if start is None:
            raise self._not_weights(f"{name!r:.100} was saved from the meta device, without values")
        # PyTorch calculates the offset from how its own writer lays out a zip, and does not look.
        key = keys.get(range(start, start + storage.nbytes()))
        if key is None:
            raise self._damaged(
                f"is damaged or was zipped again: {name!r:.100} has the wrong size or place",
                _SAVE_AGAIN,
            )
        offset = int(tensor.storage_offset())
        return SavedTensor(key, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def _index_stream(self, file: BinaryIO, size: int) -> tuple[object, _Storages]:
        """The stream is five pickles, and then each storage after its length.

        The fourth pickle is what was saved, and the fifth gives the order of the storages.
        """
        head = io.BytesIO(file.read(_LARGEST_PICKLE))
        storages: dict[str, Storage] = {}
        _, _, system, saved, keys = (unpickle(head, storages) for _ in range(5))
        if not isinstance(system, dict) or system.get("little_endian") is not True:
            raise self._big_endian()
        if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
            raise ValueError("it has no list of storages")
        if sorted(keys) != sorted(storages):
            raise ValueError("its list of storages does not match its tensors")
        end = head.tell() + sum(8 + storage.nbytes for storage in storages.values())
        if end != size:
            raise ValueError(f"it has {size:,} bytes, and should have {end:,}")
        places, position = {}, head.tell()
        for key in keys:
            file.seek(position)
            if int.from_bytes(file.read(8), "little") != storages[key].length:
                raise ValueError(f"its storage {key} has the wrong size")
            places[key] = range(position + 8, position + 8 + storages[key].nbytes)
            position = places[key].stop
        return saved, places

    def _span(self, name: str, tensor: SavedTensor, storage: range) -> Span:
        shape, strides, itemsize = tensor.shape, tensor.strides, tensor.dtype.itemsize
        last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        start = tensor.offset * itemsize
        end = start + (last + 1) * itemsize if all(shape) else start
        if end > len(storage):
            raise self._damaged(f"is damaged: {name} reaches past its storage")
        contiguous = all(
            shape[axis] == 1 or stride == math.prod(shape[axis + 1 :])
            for axis, stride in enumerate(strides)
        )
        return Span(
            shape,
            tensor.dtype if tensor.dtype in FLOATS.values() else None,
            dtype_name(tensor.dtype),
            storage.start + start,
            storage.start + end,
            None if contiguous else strides,
        )

    def _not_weights(self, why: str) -> CheckpointError:
        return self._damaged(f"is not plain weights: {why}", _SAVE_AGAIN)

    def _big_endian(self) -> CheckpointError:
        return self._damaged("was not saved on a little-endian machine", _SAVE_AGAIN)
