"""How a `WeightStore` reaches a Ray node: the node opens the checkpoint, and is sent the edits."""

import weakref
from collections.abc import Iterable, Mapping
from functools import cached_property

from torch import Tensor

from llmlab.errors import CheckpointError
from llmlab.models.architecture.param import Params, stored_shapes
from llmlab.models.checkpoint import copies
from llmlab.models.checkpoint.formats.tensor_file import Stamp, TensorFile
from llmlab.models.checkpoint.source import Source
from llmlab.models.weights.spool import Spool
from llmlab.nodes import here
from llmlab.nodes.link import Link
from llmlab.nodes.travel import Contents, Twinned, reissue
from llmlab.placement.units import Unit


class Checkpoint(Twinned):
    """The files behind a store and all its copies. Its twin on a node has that node's files."""

    def __init__(
        self, files: Mapping[str, TensorFile], params: Params, source: Source | None
    ) -> None:
        self.files, self.params, self.shapes = files, params, stored_shapes(params)
        self.used = {name: files[name] for name in self.shapes}  # by the parameters
        self.distinct, self.spool = set(self.used.values()), Spool()
        self._source = source
        self._proved: weakref.WeakKeyDictionary[Link, set[Unit]] = weakref.WeakKeyDictionary()

    @cached_property
    def _address(self) -> copies.Address:
        assert self._source is not None
        return copies.address_of(self._source, self.files)

    def twin_contents(self) -> Contents:
        return {"address": self._address}

    def become_twin(self, contents: Contents) -> None:
        with here.patiently():
            Checkpoint.__init__(self, *copies.open_copy(contents["address"]), None)

    def is_open_on(self, link: Link) -> bool:
        return bool(self._proved.get(link))

    def prove(self, link: Link, units: Iterable[Unit]) -> None:
        """Have a node get the files of these units, and raise unless they equal the notebook's."""
        proved = self._proved.setdefault(link, set())
        if not (units := [unit for unit in units if unit not in proved]):
            return
        names = list(stored_shapes({unit: self.params[unit] for unit in units}))
        digests = link.call(Checkpoint._unproved, self, names, copies.stamps(self.files, names))
        try:
            copies.require_same(self.files, digests)
        except CheckpointError as error:
            if not proved:  # the node uses none of it yet, and can open a mended copy afresh
                reissue(self, link)
            raise CheckpointError(f"On the Ray node {link.name!r}: {error}") from None
        proved.update(units)

    @here.patiently()
    def _unproved(self, names: list[str], stamps: Mapping[str, Stamp]) -> dict[str, str]:
        return copies.unproved(self.files, names, stamps)


class _Edit(Twinned):
    """So that a node is sent each tensor once, however many others are set after it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Overlay(dict[str, Tensor], Twinned):
    """The tensors that a user has set, by name. It is never changed: `edited` makes another."""

    def __init__(self, edits: Mapping[str, _Edit] | None = None) -> None:
        self._edits = dict(edits or {})
        super().__init__({name: edit.tensor for name, edit in self._edits.items()})

    def edited(self, name: str, tensor: Tensor | None) -> "Overlay":
        others = {other: edit for other, edit in self._edits.items() if other != name}
        return Overlay(others if tensor is None else others | {name: _Edit(tensor)})

    def differences(self, other: "Overlay") -> set[str]:
        return {name for name in {*self, *other} if self.get(name) is not other.get(name)}

    def become_twin(self, contents: Contents) -> None:
        Overlay.__init__(self, contents["_edits"])
