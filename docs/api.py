"""Writes docs/api.md from the package's signatures and docstrings: `make api`."""

import dataclasses
import inspect
from functools import cached_property
from pathlib import Path

import llmlab
from llmlab.placement.memory import Memory

PAGE = Path(__file__).with_name("api.md")
HEAD = """# API reference

Made from the docstrings by `make api`. `help()` gives each in full, with its example. A name that
is not here, or that starts with an underscore, is private.
"""
MADE_BY_USERS = {"Lab", "SimulatedDevice", *llmlab.widgets.__all__}


def summary(thing):
    return " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split()).replace("|", "\\|")


def call(name, thing):
    signature = inspect.signature(thing)
    kept = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return f"`{name}{inspect.Signature(kept)}`".replace("'", '"')


def table(rows):
    return "| | |\n|---|---|\n" + "".join(f"| {name} | {words} |\n" for name, words in rows)


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("llmlab")]
    for name in dict.fromkeys(name for base in ours for name in vars(base) if name[0] != "_"):
        member = inspect.getattr_static(kind, name)
        if hasattr(Memory, name) and issubclass(kind, Memory):  # the runtime's side of a device
            continue
        if isinstance(member, property | cached_property):
            yield f"`.{name}`", summary(member)
        elif callable(member):
            yield call(f".{name}", getattr(kind, name)), summary(getattr(kind, name))


def section(name, kind):
    title = call(name, kind.__init__) if kind.__name__ in MADE_BY_USERS else f"`{name}`"
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = ", ".join(f"`{field.name}`" for field in fields if field.name[0] != "_")
    paragraphs = inspect.getdoc(kind).split("\n\n")
    prose = " ".join(" ".join(p.split()) for p in paragraphs if not p.startswith("  "))
    rows = list(members(kind))
    parts = [f"### {title}\n", f"{prose}{f' Fields: {names}.' * bool(names)}\n"]
    return "\n".join(parts + [table(rows)] * bool(rows))


def page():
    parts = [HEAD]
    for module in (llmlab, llmlab.kernels, llmlab.widgets):
        things = {name: getattr(module, name) for name in module.__all__}
        if module is llmlab.widgets:
            del things["Lab"]
        kinds = {name: thing for name, thing in things.items() if inspect.isclass(thing)}
        errors = {name: kind for name, kind in kinds.items() if issubclass(kind, Exception)}
        calls = [(call(n, f), summary(f)) for n, f in things.items() if inspect.isfunction(f)]
        parts += [f"## `{module.__name__}`\n", *[table(calls)] * bool(calls)]
        if errors:
            parts += ["### Errors\n", table((f"`{n}`", summary(e)) for n, e in errors.items())]
        parts += [section(name, kind) for name, kind in kinds.items() if name not in errors]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
