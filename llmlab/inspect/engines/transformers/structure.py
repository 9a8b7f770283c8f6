"""Finds a transformers model's family, and the module that computes each site."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import jit, nn

from llmlab.errors import CheckpointError, LlmlabError
from llmlab.inspect.engines.transformers.adapters import base_layer
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.layout import Layout, parameters
from llmlab.models.architecture.outline import unit_sites
from llmlab.models.architecture.param import Param, Params
from llmlab.models.architecture.sites import Site
from llmlab.models.architecture.spec import Spec
from llmlab.placement.units import Unit, all_units

_USE_DIFF = "To compare any two modules of like structure, use llmlab.diff(module, reference, ids)."


def causal_model(module: nn.Module) -> Any:
    """The transformers model itself, which may be inside PEFT's wrapper."""
    name = type(module).__name__
    if "_orig_mod" in module._modules:
        raise LlmlabError(
            "This is torch.compile's wrapper, whose generate runs the model uncompiled. Pass its "
            "._orig_mod. To judge the compiled logits, compile in place with model.compile()."
        )
    model: Any = module
    if hasattr(type(module), "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise LlmlabError(
                f"This {name} adds virtual tokens, which no checkpoint has, so its run cannot be "
                "judged against one. Pass its .get_base_model() to judge the model without them."
            )
        model = model.get_base_model()
    needed = ("config", "generate", "generation_config")
    if any(getattr(model, attribute, None) is None for attribute in needed):
        raise LlmlabError(
            f"A {name} is not a transformers causal language model, such as AutoModelForCausalLM "
            f"loads. If it wraps one, pass that. {_USE_DIFF}"
        )
    return model


def describe_module(module: nn.Module) -> tuple[Spec, Layout]:
    """A transformers model's features and tensor names, from its own config."""
    model = causal_model(module)
    values = json.loads(model.config.to_json_string(use_diff=False))
    values.pop("quantization_config", None)
    name = type(model).__name__
    if values.get("model_type") not in families.FAMILIES:
        raise LlmlabError(
            f"llmlab does not have the family of this {name}, {values.get('model_type')!r}. It "
            f"has: {', '.join(families.FAMILIES)}. {_USE_DIFF}"
        )
    try:
        return families.describe(Config(values, f"The config of this {name}"))
    except CheckpointError as error:
        raise LlmlabError(f"{error} {_USE_DIFF}") from None


@dataclass(frozen=True)
class Part:
    """The parameters of one op, and the module that holds them."""

    site: Site | None  # the one that the module returns, if there is any
    path: str
    params: dict[str, Param]  # "weight", and perhaps "bias"

    @property
    def is_layer(self) -> bool:
        """Whether the module is all about these, or has them as bare tensors beside much else."""
        return self.params["weight"].name.endswith(".weight")


class Structure:
    """Where a model's sites are. Paths are those of the modules that hold the family's tensors."""

    def __init__(self, model: nn.Module, spec: Spec, layout: Layout) -> None:
        self.model, self.spec = model, spec
        head = "lm_head" if "lm_head" in model._modules else layout.head
        self._layout = replace(layout.as_nested(), head=head)
        self.sites: dict[str, Site] = {}
        self.parts: dict[tuple[Unit, str], Part] = {}  # by unit, and role less ".weight"
        # Whatever the checkpoint had, the model holds its experts in one of the family's ways.
        ways = (parameters(replace(spec, tied=False), each) for each in self._layout.spellings())
        params = max(ways, key=self._held)
        for unit in all_units(spec.n_blocks):
            sites = unit_sites(spec, unit, None, transfer=False, fused=False)
            named = {site.local: site for site in sites if not site.part_of}
            self.sites |= {site.name: site for site in named.values()}
            for role, weight in params[unit].items():
                local, _, kind = role.rpartition(".")
                if kind == "weight":
                    own = {"weight": weight, "bias": params[unit].get(f"{local}.bias")}
                    self.parts[unit, local] = Part(
                        named.get(local),
                        weight.name.rpartition(".")[0],
                        {kind: param for kind, param in own.items() if param},
                    )

    def _held(self, params: Params) -> int:
        """How many of these the model has, under their names and in their shapes."""
        count = 0
        for param in (param for unit in params.values() for param in unit.values()):
            path, _, name = param.names[0].rpartition(".")
            if (module := self.find(path)) is not None:
                tensor = getattr(base_layer(module), name, None)
                count += 1 + (getattr(tensor, "shape", None) == param.stored_shape)
        return count

    def site(self, unit: Unit, local: str) -> Site:
        return self.sites[f"blocks.{unit}.{local}" if isinstance(unit, int) else local]

    def block_path(self, block: int) -> str:
        return self._layout.prefix + self._layout.block.format(block).rstrip(".")

    def find(self, path: str) -> nn.Module | None:
        """`None` if a patch has taken that module away."""
        found = list(self._descend(path))
        return found[-1] if len(found) == path.count(".") + 2 else None

    def hookable(self, path: str) -> nn.Module | None:
        """As `find`, but not within compiled code, where a hook would become part of the graph."""
        *parents, last = self._descend(path)
        hidden = any(map(is_compiled, parents)) or _compiles_its_hooks(last)
        return None if hidden else self.find(path)

    def _descend(self, path: str) -> Iterator[nn.Module]:
        """The model, and then each module on the path for as long as there is one."""
        module: nn.Module | None = self.model
        for name in (*path.split("."), ""):
            if module is not None:
                yield module
                module = module._modules.get(name)


def is_compiled(module: nn.Module) -> bool:
    return _compiles_its_hooks(module) or hasattr(module.forward, "_torchdynamo_orig_callable")


def _compiles_its_hooks(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or isinstance(module, jit.ScriptModule)
