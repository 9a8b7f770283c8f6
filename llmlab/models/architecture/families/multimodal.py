"""The text model within a checkpoint that also has towers for images or sound. They are skipped."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from llmlab.models.architecture.config import Config
from llmlab.models.architecture.families import common
from llmlab.models.architecture.layout import Layout
from llmlab.models.architecture.spec import Spec

Describe = Callable[[Config], tuple[Spec, Layout]]
_NESTED = "model.language_model."


@dataclass(frozen=True)
class Multimodal:
    """A family whose `text_config` is another family's config."""

    texts: Mapping[str, Describe]  # by that config's model_type; the first is the default
    siblings: tuple[str, ...]  # the modules beside the text model
    llava_names: bool = False  # its files say `language_model.model.`, the other way round

    def __call__(self, config: Config) -> tuple[Spec, Layout]:
        text = config.section("text_config")
        common.check_is_causal_decoder(text)
        kind = text.choice("model_type", self.texts, default=next(iter(self.texts)))
        spec, layout = self.texts[kind](text.overriding(model_type=config.values["model_type"]))
        layout = replace(layout, prefix=_NESTED, nested_prefix=_NESTED, siblings=self.siblings)
        if self.llava_names:
            layout = replace(layout, prefix="language_model.model.", head="language_model.lm_head")
        return replace(spec, tied=config.flag("tie_word_embeddings", default=spec.tied)), layout
