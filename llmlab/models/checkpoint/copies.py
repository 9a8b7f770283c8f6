"""Opens a loaded checkpoint again on another machine, and proves that the copy is the same.

The notebook is the process that called `load`, and a node is one that runs some of the blocks.

1. The notebook sends an `Address`. With it, `open_copy` compares the configs and the headers.
2. Before a node reads some tensors, the notebook sends the `stamps` of their files.
3. The node answers with the SHA-256 of those that are `unproved`.
4. The notebook checks the answer with `require_same`.
"""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llmlab.errors import CheckpointError
from llmlab.models.architecture.param import Params
from llmlab.models.checkpoint import summary
from llmlab.models.checkpoint.formats.tensor_file import Stamp, TensorFile
from llmlab.models.checkpoint.matching import match, some
from llmlab.models.checkpoint.opening import open_commit, open_source
from llmlab.models.checkpoint.source import Source
from llmlab.nodes import here

_ADVICE = "Copy or download the checkpoint again, so that every machine has the same files."


@dataclass(frozen=True)
class Address:
    """Where a checkpoint is, and enough of its configs and headers to tell if a copy's differ."""

    source: str  # an absolute path, not resolved through links, or a hub id with its inner path
    revision: str | None  # the commit, for the hub
    options: Mapping[str, str] = field(repr=False, hash=False)
    indices: Mapping[str, summary.Index] = field(repr=False, hash=False)  # by file name


def address_of(source: Source, tensors: Mapping[str, TensorFile]) -> Address:
    """It reads no file, and is the same before and after `match`."""
    where = source.name if source.commit else str(source.weights_file or source.folder)
    return Address(where, source.commit, summary.brief_options(source.options()), _indices(tensors))


def open_copy(address: Address) -> tuple[Mapping[str, TensorFile], Params]:
    """On a node: the tensors and parameters, as `load` found them, without its warnings."""
    source = _open(address)
    options = summary.brief_options(source.options())
    _refuse(address, "config", summary.changed_options(options, address.options))
    tensors = source.bare_tensors(on_demand=True)
    changes = summary.changed_files(_indices(tensors), address.indices)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            params = match(tensors, *source.describe(), source.name, _ADVICE)
    except CheckpointError as error:  # it can name the tensors, which a summary cannot
        _refuse(address, "tensors", changes, str(error))
        raise
    _refuse(address, "tensors", changes)
    return tensors, params


def stamps(files: Mapping[str, TensorFile], names: Iterable[str]) -> dict[str, Stamp]:
    """By name, of each file that holds bytes of these tensors. It reads and downloads none."""
    wanted = _holding(files, names)
    return {file: shard.stamp() for file, shard in _by_name(files).items() if shard in wanted}


def unproved(
    files: Mapping[str, TensorFile], names: Iterable[str], theirs: Mapping[str, Stamp]
) -> dict[str, str]:
    """On a node: the SHA-256 of each file that is not the very one that the notebook stamped.

    It covers the files of these tensors and all that are stamped, and downloads them if need be.
    The two sets can differ if the copies do, as when only one has a head equal to its embedding.
    """
    wanted, digests = _holding(files, names), {}
    for file, shard in _by_name(files).items():
        if shard in wanted or file in theirs:
            here.beat()
            shard.fetch()
            stamp = shard.stamp()
            if not stamp.inode or stamp != theirs.get(file):  # some file systems number no files
                digests[file] = shard.sha256()
    return digests


def require_same(files: Mapping[str, TensorFile], digests: Mapping[str, str]) -> None:
    """In the notebook: raise unless its own files have these digests. It downloads none."""
    shards = _by_name(files)
    for file, digest in digests.items():
        if file not in shards:
            raise CheckpointError(f"The loaded checkpoint has no file {file}. {_ADVICE}")
        if (own := shards[file].sha256()) != digest:
            raise CheckpointError(
                f"The copy of {file} differs from the one that was loaded: its SHA-256 is "
                f"{digest}, not {own}. {_ADVICE}"
            )


def fetch(files: Mapping[str, TensorFile], names: Iterable[str]) -> None:
    """Download the files of these tensors now, and not at their first read."""
    for shard in sorted(_holding(files, names), key=lambda shard: shard.path):
        shard.fetch()


def _open(address: Address) -> Source:
    if address.revision:
        return open_commit(address.source, address.revision)
    if not os.path.lexists(address.source):
        raise CheckpointError(
            f"{address.source} does not exist. Copy or mount the checkpoint at that path on every "
            "machine, or load it by its hub id."
        )
    return open_source(Path(address.source))


def _refuse(address: Address, what: str, changes: list[str], advice: str = _ADVICE) -> None:
    if changes:
        raise CheckpointError(
            f"The copy of {address.source} differs in its {what} from the one that was loaded: "
            f"{some(changes)}. {advice}"
        )


def _indices(files: Mapping[str, TensorFile]) -> dict[str, summary.Index]:
    return {file: summary.index_of(shard) for file, shard in _by_name(files).items()}


def _holding(files: Mapping[str, TensorFile], names: Iterable[str]) -> set[TensorFile]:
    return {shard for file in {files[name] for name in names} for shard in file.shards}


def _by_name(files: Mapping[str, TensorFile]) -> dict[str, TensorFile]:
    """All the files, in order. A name includes its subfolder, if an index lists several."""
    shards = sorted(_holding(files, files), key=lambda shard: shard.path)
    folder = os.path.commonpath([shard.path.parent for shard in shards]) if shards else ""
    return {shard.path.relative_to(folder).as_posix(): shard for shard in shards}
