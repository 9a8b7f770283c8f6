"""Where a model's config, tensors and tokenizer come from."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.layout import Layout, module_paths, parameters
from llmlab.models.architecture.param import Params
from llmlab.models.architecture.spec import Spec
from llmlab.models.checkpoint import unsupported
from llmlab.models.checkpoint.folder import CONFIG, Folder
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.models.checkpoint.matching import some
from llmlab.models.checkpoint.quantised.file import QuantisedFile, presented
from llmlab.models.checkpoint.quantised.methods import read_quantisation
from llmlab.models.checkpoint.quantised.stated import Quantisation
from llmlab.models.checkpoint.shards import USUAL_NAMES, is_gguf, open_files
from llmlab.models.files import read_json
from llmlab.models.tokenizer import Tokenizer
from llmlab.models.tokenizer.reading import read_eos_ids, read_tokenizer
from llmlab.placement.units import Unit


class Source(Folder):
    """A checkpoint as transformers saves it: `config.json`, weights and tokenizer in one folder.

    A format that holds its own config and tokenizer, as GGUF does, is a subclass. It overrides
    `config`, `options`, `bare_tensors`, `tensors`, `vocabulary` and `generation_config`, and also
    `describe` if it renames the tensors.
    """

    mismatch_advice = f"Check that {CONFIG} belongs to these weights."

    def __init__(self, name: str, folder: Path, weights_file: Path | None = None) -> None:
        super().__init__(name, folder)
        self.weights_file = weights_file  # set if the user named a file rather than the folder
        self._quantisation: Quantisation | None = None  # read with the config
        self.notes: list[str] = []  # for the model's display; `tensors` finds them

    def config(self) -> Config:
        return self._config

    @cached_property
    def _config(self) -> Config:
        listing, named = self.listing(), self.weights_file
        if unsupported.ADAPTER_CONFIG in listing and (
            CONFIG not in listing
            or (named.stem == "adapter_model" if named else listing.isdisjoint(USUAL_NAMES))
        ):
            path = self.find(unsupported.ADAPTER_CONFIG)
            base = read_json(path).get("base_model_name_or_path") if path else None
            raise unsupported.adapter(self.name, base)
        path = self.find(CONFIG)
        if path is None:
            raise self.lacks(CONFIG, self._advice_without_config())
        config = Config(read_json(path), str(path))
        self._quantisation = read_quantisation(self, config)
        return config

    def options(self) -> Mapping[str, object]:
        """All that its configs say, by key, for comparing two copies."""
        config, stated = self.config(), self._quantisation
        return {**config.values, "the quantiser's options": stated.text if stated else None}

    def describe(self) -> tuple[Spec, Layout]:
        """The model's features, and the names under which `tensors` has its parameters."""
        return families.describe(self.config())

    def parameters(self) -> Params:
        """As far as they can be told without the weights, which is what a plan goes by."""
        spec, layout = self.describe()
        params, stated = parameters(spec, layout), self._quantisation
        return stated.parameters(params, layout) if stated else params

    def modules(self) -> dict[Unit, list[str]]:
        """The modules of each unit in transformers' model."""
        return module_paths(*self.describe())

    def vocabulary(self) -> tuple[Tokenizer | None, frozenset[int]]:
        """The tokenizer, and the ids that end a text."""
        config = self.config()
        return read_tokenizer(self, config), read_eos_ids(self, config)

    def generation_config(self) -> Mapping[str, object]:
        """The options with which transformers would generate."""
        path = self.find("generation_config.json")
        return read_json(path) if path else {}

    def bare_tensors(self, on_demand: bool = False) -> Mapping[str, TensorFile]:
        """`tensors`, without its warnings, and without downloading a tokenizer."""
        config, stated = self.config(), self._quantisation
        files = open_files(
            self, config, self.weights_file, quantised=stated is not None, on_demand=on_demand
        )
        return presented(files, stated) if stated else files

    def tensors(self, on_demand: bool = False) -> Mapping[str, TensorFile]:
        """The file that holds each tensor, by name. This is where weights are downloaded.

        With `on_demand`, a safetensors file on the hub is opened from its header, and downloaded
        when one of its tensors is first read. Other formats are still downloaded whole.
        """
        files = self.bare_tensors(on_demand)
        if stated := self._quantisation:
            self._warn_of_quantisation(stated, files)
        if self.weights_file is None and unsupported.ADAPTER_CONFIG in self.listing():
            warnings.warn(
                f"{self.name} also holds a PEFT adapter, which llmlab does not apply. If the "
                "weights do not include it, merge it first with peft's merge_and_unload().",
                stacklevel=3,
            )
        if code := families.foreign_code(self.config()):
            warnings.warn(
                f"{self.name} names code of its own, {code:.100}, which llmlab never runs. It is "
                "run as its model_type says. If that code computes something else, load it with "
                "transformers: llmlab.verify(module, checkpoint, prompt) finds where it departs.",
                stacklevel=3,
            )
        return files

    def _warn_of_quantisation(self, stated: Quantisation, files: Mapping[str, TensorFile]) -> None:
        if stated.rules and not any(isinstance(file, QuantisedFile) for file in files.values()):
            warnings.warn(
                f"The config of {self.name} says that it is quantised with {stated.method}, but no "
                "weight is. They are loaded as they are stored, and take more than a plan counts.",
                stacklevel=4,
            )
        elif stated.unapplied:
            self.notes = [f"The checkpoint also asks for {stated.unapplied}: not applied."]
            warnings.warn(
                f"{self.name} also asks for {stated.unapplied}, which llmlab does not apply. Its "
                "weights are as stored, but an engine that does apply that has more error.",
                stacklevel=4,
            )

    def _advice_without_config(self) -> str:
        listing = self.listing()
        if self.weights_file is None:
            choices = sorted(filter(is_gguf, listing)) or self.checkpoints_within()
            if choices:
                example = f"{self.name.rstrip('/')}/{choices[0]}"
                return f"It holds {some(choices, 30)}. Name one, as in {example!r}."
        if "params.json" in listing:
            return "It is in Meta's or Mistral's own format. Give the version for transformers."
        return "Give a checkpoint as transformers saves it, with its config beside its weights."
