"""The weights and settings in the GGUF file that llama.cpp runs."""

import warnings

from llmlab.errors import CheckpointError
from llmlab.inspect.engines.arithmetic import Mismatch, Stored
from llmlab.inspect.engines.llamacpp.engine import LlamaCpp
from llmlab.inspect.engines.llamacpp.mismatches import mismatches, other_choice
from llmlab.models.architecture.layout import parameters
from llmlab.models.architecture.param import stored_shapes
from llmlab.models.architecture.spec import Spec
from llmlab.models.checkpoint.gguf.source import GgufSource
from llmlab.models.checkpoint.source import Source
from llmlab.placement.units import Unit

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def our_name(ggml_type: str) -> str:
    return _DTYPES.get(ggml_type, ggml_type)


class FileParameters:
    """Read by llmlab's own GGUF reader, one tensor at a time. The run is of `length` tokens."""

    def __init__(self, engine: LlamaCpp, length: int) -> None:
        self._engine, self._length = engine, length
        folder = engine.path.parent
        source = GgufSource(str(engine.path), Source(str(folder), folder), engine.path.name)
        self.spec, layout = source.describe()
        self.params, self.paired = parameters(self.spec, layout), layout.paired
        self.tiled = source.tiled
        with warnings.catch_warnings():  # of options that llmlab would not apply; llama.cpp runs it
            warnings.filterwarnings("ignore", ".* has options that llmlab does not apply")
            self.tensors = source.tensors()
        others = self.tensors.keys() - stored_shapes(self.params).keys()
        if scale := min((name for name in others if name.endswith(".scale")), default=None):
            raise CheckpointError(
                f"{engine.path} keeps a matrix's scale apart, in {scale}, and llmlab cannot read "
                "such weights. Take another quantisation."
            )

    def get(self, unit: Unit, role: str) -> Stored | None:
        param = self.params.get(unit, {}).get(role)
        if param is None or (file := self.tensors.get(param.name)) is None:
            return None
        entry = file.entries[param.name]
        if entry.shape != param.stored_shape:
            return None
        tensor = param.view(file.read(param.name)).reshape(param.shape).float()
        return Stored(tensor, param.name, our_name(entry.stored_as))

    def mismatches(self, reference: Spec) -> list[Mismatch]:
        options = self._engine.options
        overridden = [*options, *options.get("kv_overrides", ())]
        found = mismatches(self.spec, reference, self._length, overridden)
        return found + other_choice(reference, options.get("kv_overrides", {}))
