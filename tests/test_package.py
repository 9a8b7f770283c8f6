import ast
import dataclasses
import inspect
import subprocess
import sys
import textwrap

import pytest

import llmlab


def test_importing_loads_no_heavy_library():
    code = "import sys; from llmlab import trace; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"transformers", "pandas", "matplotlib", "ipywidgets", "huggingface_hub"}
    assert loaded & (heavy | {"cupy", "triton", "liger_kernel", "numba"}) == set()


def is_documented(thing):
    """Reads the source, because Python makes up a `__doc__` for a dataclass that has none."""
    if inspect.ismodule(thing):
        return bool(thing.__doc__)
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(thing))).body
    return bool(ast.get_docstring(definition))


@pytest.mark.parametrize("package", ["llmlab", "kernels", "widgets"])
def test_every_public_name_exists_and_is_documented(package):
    module = llmlab if package == "llmlab" else getattr(llmlab, package)
    assert [name for name in module.__all__ if not is_documented(getattr(module, name))] == []


@dataclasses.dataclass
class Documented:
    """A point."""

    x: int


@dataclasses.dataclass
class Undocumented(Documented):
    y: int


def test_a_dataclass_without_a_docstring_is_noticed():
    assert Undocumented.__doc__  # the signature, which Python wrote
    assert not is_documented(Undocumented)
    assert is_documented(Documented)
