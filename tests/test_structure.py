"""Rules for how llmlab's files may depend on each other. import-linter checks the layers."""

import ast
import ctypes
from collections import namedtuple
from pathlib import Path

import grimp
import pytest
import torch

import llmlab

PACKAGE = Path(llmlab.__file__).parent
# Members are matched by name, so a name that these libraries also use is taken to be theirs.
OF_LIBRARIES = {
    *dir(torch.nn.Module()),
    *dir(torch.Tensor),
    *dir(ctypes.CDLL),
    *dir(namedtuple("T", [])),
}


def circles(graph):
    """For each import that is part of a circle, the modules of the shortest such circle."""
    found = set()
    for module in graph.modules:
        for imported in graph.find_modules_directly_imported_by(module):
            if chain := graph.find_shortest_chain(imported, module):
                found.add(tuple(sorted(chain)))
    return sorted(found)


def is_private(name):
    """`__dunder__` names and IPython's, such as `_repr_html_`, are protocols and not private."""
    return name.startswith("_") and not name.endswith("_")


def is_own_object(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def private_names(tree):
    """Those that a module defines, at its top level or as members of its classes."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names |= {node.attr} if is_own_object(node.value) else set()
        for line in node.body if isinstance(node, ast.Module | ast.ClassDef) else ():
            if isinstance(line, ast.FunctionDef | ast.ClassDef):
                names.add(line.name)
            elif isinstance(line, ast.Assign | ast.AnnAssign):
                targets = line.targets if isinstance(line, ast.Assign) else [line.target]
                names |= {n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)}
    return set(filter(is_private, names))


def reaches(sources):
    """Each use, as `file:line: name`, of a private name that only other modules define.

    A subclass may use what it inherits, through `self`, `cls` or `super()`. Types are not known
    here, so a reach goes unnoticed if its module has a private member of the same name.
    """
    trees = {path: ast.parse(text) for path, text in sources.items()}
    defined = {path: private_names(tree) for path, tree in trees.items()}
    everywhere = set().union(*defined.values()) - OF_LIBRARIES
    found = []
    for path, tree in trees.items():
        foreign = everywhere - defined[path]
        for node in ast.walk(tree):
            names = []
            if isinstance(node, ast.Attribute) and not is_own_object(node.value):
                names = [node.attr] if node.attr in foreign else []
            elif isinstance(node, ast.ImportFrom) and (node.level or "llmlab" in node.module):
                names = [alias.name for alias in node.names if is_private(alias.name)]
            found += [f"{path}:{node.lineno}: {name}" for name in names]
    return found


def test_no_files_import_each_other_in_a_circle():
    # grimp also counts imports inside functions and under TYPE_CHECKING.
    assert circles(grimp.build_graph("llmlab", cache_dir=None)) == []


def test_no_module_uses_the_private_members_of_another():
    sources = {p.relative_to(PACKAGE): p.read_text("utf-8") for p in sorted(PACKAGE.rglob("*.py"))}
    assert reaches(sources) == []


def test_a_circle_through_a_function_and_a_type_only_import_is_noticed(tmp_path, monkeypatch):
    (package := tmp_path / "circular").mkdir()
    files = {
        "__init__": "",
        "a": "import circular.b",
        "b": "def f():\n    from circular import c",
        "c": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import circular.a",
        "d": "import circular.a",
    }
    for name, text in files.items():
        (package / f"{name}.py").write_text(text, "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    graph = grimp.build_graph("circular", cache_dir=None)
    assert circles(graph) == [("circular.a", "circular.b", "circular.c")]


OWNER = """
_LIMIT = 1

class Thing:
    _field: int

    def __init__(self):
        self._first, self._second = 1, 2

    def _method(self): ...

    def _repr_html_(self): ...

def field_of(thing):
    return thing._field
"""


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("thing._field", "_field"),
        ("self.thing._second = 3", "_second"),
        ("make()._method()", "_method"),
        ("owner._LIMIT", "_LIMIT"),
        ("from llmlab.owner import _LIMIT", "_LIMIT"),
        ("self._method(), super()._method()", None),
        ("thing._repr_html_()", None),
        ("tensor._version, row._asdict()", None),
    ],
)
def test_a_reach_is_told_from_a_fair_use(code, name):
    assert reaches({"owner": OWNER, "user": code}) == ([f"user:1: {name}"] if name else [])
