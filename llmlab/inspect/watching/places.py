"""Names the parts of a module, and finds its blocks."""

import re

from torch import nn

from llmlab.inspect.watching.record import Place

_NUMBERED = re.compile(r"((?:.*?\.)??)(\d+)(?:\.|$)")
NO_MODULE = Place("", "the code outside the module")


def places(module: nn.Module, prefix: str) -> dict[nn.Module, Place]:
    """A block is the first numbered module on a path, as in `model.layers.5.mlp`."""
    parts = [
        (path, part, _NUMBERED.match(path)) for path, part in module.named_modules(None, prefix)
    ]
    lists = {match[1] for _, _, match in parts if match}
    found = {}
    for path, part, match in parts:
        kind = type(part).__name__
        label = f"module {path}" if path[:1].isdigit() else path or kind
        is_norm = "norm" in kind.lower()
        if match:
            layer = match[1] + match[2]
            row = match[2] if len(lists) == 1 else layer
            found[part] = Place(path, label, int(match[2]), row, path == layer, is_norm)
        else:
            top = None if lists else label.split(".")[0]
            found[part] = Place(path, label, None, top, False, is_norm)
    return found


def parameter_places(parts: dict[nn.Module, Place]) -> dict[int, tuple[str, Place]]:
    """Each parameter's name and module, by its `id`. A tied parameter has its first name."""
    return {
        id(weight): (f"{place.path}.{name}".lstrip("."), place)
        for part, place in reversed(parts.items())
        for name, weight in part.named_parameters(recurse=False)
    }
