"""Finds the GGUF files that make up one model, and opens them."""

import io
import re
from pathlib import Path

from llmlab.errors import CheckpointError
from llmlab.models.architecture.config import Config
from llmlab.models.checkpoint.folder import Folder
from llmlab.models.checkpoint.gguf.file import GgufFile, Outline
from llmlab.models.checkpoint.gguf.header import MAGIC

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)
_PEEKS = (2**20, 2**24, 2**27)  # bytes to fetch, in turn; the vocabulary makes a header long


def starts_as_gguf(path: Path) -> bool:
    """The suffix is not enough to go by: some model stores name their files by a hash."""
    try:
        with path.open("rb") as file:
            return file.read(4) == MAGIC
    except OSError:
        return False


def open_parts(folder: Folder, file: str, *, outline: bool) -> list[GgufFile]:
    """All parts of the model that `file` belongs to, in order. The first has its metadata."""
    open_one = _outline if outline else _open
    named = open_one(folder, file)
    count = _split(named).size("split.count", default=1, least=0, most=99_999)
    if count <= 1:
        return [named]
    part = _PART.fullmatch(file)
    if part is None or int(part["count"]) != count:
        raise CheckpointError(
            f"{named.path} is one of {count} parts, which are found by their names. Give each its "
            f"own again, as in model-00001-of-{count:05}.gguf."
        )
    names = [f"{part['stem']}-{n:05}-of-{count:05}{part['suffix']}" for n in range(1, count + 1)]
    listing = folder.listing()
    if missing := [name for name in names if name not in listing]:
        raise folder.lacks(
            f"{missing[0]}, one of the model's {count} parts", "Download all of them."
        )
    parts = [named if name == file else open_one(folder, name) for name in names]

    seen: set[str] = set()
    total = _split(parts[0]).size("split.tensors.count")
    for index, each in enumerate(parts):
        stated = [each.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if stated != [index, count, total] or not seen.isdisjoint(each.entries):
            raise CheckpointError(
                f"{each.path} is not part {index + 1} of this model's {count}. Download all the "
                "parts again."
            )
        seen.update(each.entries)
    if len(seen) != total:
        raise CheckpointError(
            f"The parts of {named.path} hold {len(seen)} of the model's {total} tensors. Download "
            "all of them again."
        )
    return parts


def _open(folder: Folder, file: str) -> GgufFile:
    return GgufFile(folder.require(file))


def _outline(folder: Folder, file: str) -> GgufFile:
    """Only the header of a file on the hub. If that cannot be fetched, the whole file."""
    for length in _PEEKS:
        if not (start := folder.peek(file, length)):
            break
        stream = io.BytesIO(start)
        try:
            return Outline(Path(folder.name, file), stream)
        except CheckpointError:
            if stream.tell() < len(start):  # the header is damaged, and not merely cut off
                raise
            if len(start) < length:
                break
    return _open(folder, file)


def _split(file: GgufFile) -> Config:
    return Config(file.metadata, str(file.path))
