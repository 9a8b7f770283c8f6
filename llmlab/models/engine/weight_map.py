"""`model.weights`."""

from collections.abc import Iterator, MutableMapping

import torch
from torch import Tensor

from llmlab.errors import LlmlabError, unknown
from llmlab.models.engine.engine import Engine
from llmlab.placement.memory import HOST


class Weights(MutableMapping[str, Tensor]):
    """The model's tensors, with the names, shapes and dtypes that they have in the checkpoint.

        w = model.weights[name]     # a copy: editing it changes nothing
        w[0, 0] = 1.0
        model.weights[name] = w     # overlays the checkpoint, through every move and cast
        del model.weights[name]     # back to the checkpoint's

    The checkpoint's files are never written.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._store = engine, engine.store

    def __getitem__(self, name: str) -> Tensor:
        return self._store.read(self._known(name))

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        shape = self._store.shapes[self._known(name)]
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            given = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise LlmlabError(f"{name} must be set to a floating-point torch.Tensor, not {given}.")
        if tensor.shape != shape:
            raise LlmlabError(f"{name} has the shape {list(shape)}, not {list(tensor.shape)}.")
        if tensor.is_meta:
            raise LlmlabError(
                f"{name} cannot be set to a tensor on the meta device, which has no values."
            )
        with torch.inference_mode(False):
            self._engine.set_weight(name, HOST.take(tensor.detach().to_dense()))

    def __delitem__(self, name: str) -> None:
        if self._known(name) not in self._store.overlay:
            raise LlmlabError(
                f"{name} has not been set, and a checkpoint's tensor cannot be removed."
            )
        self._engine.set_weight(name, None)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._store.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self._store.shapes)

    def __len__(self) -> int:
        return len(self._store.shapes)

    def __repr__(self) -> str:
        edited = f"; set: {', '.join(self._store.overlay)}" if self._store.overlay else ""
        return f"<{len(self)} weights{edited}>"

    def _known(self, name: str) -> str:
        if name not in self:
            raise unknown("weight", name, self, "list(model.weights) has them all.")
        return name
