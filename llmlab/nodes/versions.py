"""The versions of what decides a node's numbers."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

_PACKAGES = (
    *("llmlab", "torch", "numpy", "numba", "llvmlite", "safetensors", "gguf"),
    *("triton", "cupy-cuda12x", "cupy-cuda13x", "liger-kernel"),
)
_SOURCE = "llmlab's source"


@cache
def own() -> dict[str, str]:
    """Python's and Ray's are left out, since Ray itself requires them to match."""
    found = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return found | {_SOURCE: digest.hexdigest()[:8]}


def differing(theirs: Mapping[str, str]) -> dict[str, str]:
    """Of a node's versions. A package that only one side has, such as Triton, is no difference."""
    ours = own()
    found = {
        name: version for name, version in theirs.items() if ours.get(name, version) != version
    }
    if "llmlab" in found:
        found.pop(_SOURCE, None)
    return found


def words(node: str, differences: Mapping[str, str]) -> str:
    each = [f"{name} {version}, not {own()[name]}" for name, version in differences.items()]
    return f"The Ray node {node!r} has other versions than the notebook: {'; '.join(each)}"
