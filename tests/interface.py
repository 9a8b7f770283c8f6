"""Describes llmlab's public interface as plain data, and finds what a later one has broken.

`data/interface-0.1.0.json` is this script's output for commit c9135be. To describe a release:

    mkdir /tmp/release && git archive COMMIT | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release python -P tests/interface.py > tests/data/interface-VERSION.json
"""

import argparse
import dataclasses
import inspect
import json
from functools import cached_property
from unittest import mock

import llmlab
from llmlab.cli import main

# Users call these constructors. A dataclass's counts too, unless it needs a private argument.
MADE_BY_USERS = {"Lab", "SimulatedDevice", *llmlab.widgets.__all__}
PROTOCOLS = {
    f"__{name}__" for name in ("call", "getitem", "iter", "len", "contains", "enter", "exit")
}
# The ops of the first release. Users' kernels are written against their arguments.
OPS = (
    "linear",
    "rms_norm",
    "layer_norm",
    "rope",
    "attention",
    "softmax",
    "activation",
    "add",
    "copy",
)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def parameters(function):
    """`[name, kind]` for each parameter, and then the `repr` of its default if it has one."""
    return [
        [p.name, p.kind.name, *[repr(p.default)] * (p.default is not p.empty)]
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def describe_class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("llmlab")]
    bases = [
        base.__name__
        for base in kind.__mro__[1:-1]
        if base.__module__ in ("builtins", "collections.abc") or base.__name__ in llmlab.__all__
    ]
    found = {name: {"is": "class", "bases": bases}}
    if kind.__name__ in MADE_BY_USERS:
        found[name]["parameters"] = parameters(kind.__init__)
    if kind is llmlab.SimulatedDevice:  # its other members are the runtime's side of a device
        members = {"used", "peak"}
    else:
        members = {each for base in ours for each in vars(base)}
    for each in sorted(m for m in members if m[0] != "_" or m in PROTOCOLS):
        if isinstance(inspect.getattr_static(kind, each), property | cached_property):
            found[f"{name}.{each}"] = {"is": "attribute"}
        elif inspect.isroutine(method := getattr(kind, each)):
            # Python passes a protocol's arguments by position, so their names are free.
            named = each not in PROTOCOLS or each == "__call__"
            found[f"{name}.{each}"] = {"is": "function", "parameters": parameters(method) * named}
    if dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
        found[name]["fields"] = [field.name for field in fields if field.name[0] != "_"]
        found |= {f"{name}.{field}": {"is": "attribute"} for field in found[name]["fields"]}
        constructor = parameters(kind.__init__)
        if all(default for each, _, *default in constructor if each[0] == "_"):
            found[name]["parameters"] = [each for each in constructor if each[0][0] != "_"]
    return found


def describe_instances():
    """Attributes that are set in a constructor show only on an instance."""
    model = llmlab.tiny("llama", placement="cpu", kernels="eager")
    run = llmlab.trace(model, "Hi")
    instances = [model, run, llmlab.zoom(model, run, 0)]
    with model.hook("logits", lambda x, site: x * float("nan")):
        try:
            model.generate("Hi")
        except llmlab.NonFiniteError as error:
            instances.append(error)
    return {
        f"llmlab.{type(instance).__name__}.{name}": {"is": "attribute"}
        for instance in instances
        for name in vars(instance)
        if name[0] != "_"
    }


def describe_command(name, parser):
    found = {name: {"is": "command", "required": []}}
    position = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                found |= describe_command(f"{name} {command}", inner)
            continue
        position += not action.option_strings
        for flag in action.option_strings or [f"argument {position}"]:
            found[f"{name} {flag}"] = {
                "is": type(action).__name__,
                "nargs": action.nargs,
                "type": getattr(action.type, "__name__", None),
                "choices": action.choices and list(action.choices),
                "default": action.default,
            }
            if action.required:
                found[name]["required"].append(flag)
    return found


def describe_command_line():
    nothing = argparse.Namespace(command=lambda given: 0)
    with mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, return_value=nothing
    ) as parse:
        main([])
    return describe_command("$ llmlab", parse.call_args.args[0])


def describe():
    """Every public name, command and flag, and what its callers may rely on."""
    found = {}
    for module in (llmlab, llmlab.kernels, llmlab.widgets):
        for each in module.__all__:
            name, thing = f"{module.__name__}.{each}", getattr(module, each)
            if inspect.isclass(thing):
                found |= describe_class(name, thing)
            elif inspect.ismodule(thing):
                found[name] = {"is": "module"}
            else:
                found[name] = {"is": "function", "parameters": parameters(thing)}
    for op in OPS:
        found[f"kernel {op}"] = {"is": "function", "parameters": parameters(llmlab.kernels.get(op))}
    return found | describe_instances() | describe_command_line()


def broken_parameters(old, new):
    """The ways in which a call that fits `old` would fail under `new`, or mean something else."""
    now = {name: (index, kind, default) for index, (name, kind, *default) in enumerate(new)}
    for index, (name, kind, *default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in [each[1] for each in new]:
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        else:
            new_index, new_kind, new_default = now[name]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD"):
                yield f"{name} has become {new_kind}"
            elif kind in POSITIONAL and new_index != index:
                yield f"{name} has moved"
            if default and new_default != default:
                yield f"{name} no longer defaults to {default[0]}"
    known = [each[0] for each in old]
    for name, kind, *default in new:
        if name not in known and not default and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def broken(released, today):
    """A sentence for each promise of `released` that `today` does not keep."""
    for name, old in released.items():
        if name not in today:
            yield f"{name} is gone"
            continue
        for key, was in old.items():
            now = today[name].get(key)
            if key == "parameters" and now is not None:
                yield from (f"{name}: {problem}" for problem in broken_parameters(was, now))
                continue
            if key in ("bases", "fields") and now is not None:  # these may grow, in the same order
                now = [each for each in now if each in was]
            if now != was:
                yield f"{name}: {key} was {was}, and is now {now}"


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
