"""Programs and shell scripts that were written against a release keep working."""

import argparse
import ast
import copy
import json
from pathlib import Path

import pytest

import llmlab
from llmlab.cli import options
from tests import interface

RELEASED = json.loads(
    (Path(__file__).parent / "data" / "interface-0.1.0.json").read_text(encoding="utf-8")
)


def default_sources(described):
    """`survey`'s first parameter, as `[name, kind, default]`."""
    return described["llmlab.survey"]["parameters"][0]


def broken(today):
    """`survey` runs every tiny layout by default, so that default may grow but not lose one."""
    today = copy.deepcopy(today)
    was, now = default_sources(RELEASED), default_sources(today)
    if set(ast.literal_eval(was[2])) <= set(ast.literal_eval(now[2])):
        now[2] = was[2]
    return list(interface.broken(RELEASED, today))


def test_everything_released_is_still_accepted():
    today = interface.describe()
    # The parser leaves `--prompt` unset, and the command fills it in.
    prompt = today["$ llmlab trace --prompt"]
    prompt["default"] = options.prompt_of(argparse.Namespace(ids=None, prompt=prompt["default"]))
    assert broken(today) == []


@pytest.mark.parametrize(
    ("signature", "problem"),
    [
        (lambda path, backend="eager", *, device="cpu": 0, None),
        (lambda path, backend="eager", new=1, *, newer=2, device="cpu": 0, None),
        (lambda path="call", backend="eager", device="cpu": 0, None),
        (lambda path, backend="eager": 0, "device is gone"),
        (lambda path, new=1, backend="eager", *, device="cpu": 0, "backend has moved"),
        (lambda path, *, backend="eager", device="cpu": 0, "backend has become KEYWORD_ONLY"),
        (lambda path, /, backend="eager", *, device="cpu": 0, "path has become POSITIONAL_ONLY"),
        (lambda path, backend="auto", *, device="cpu": 0, "backend no longer defaults to 'eager'"),
        (lambda path, backend="eager", *, device: 0, "device no longer defaults to 'cpu'"),
        (lambda path, backend="eager", *, device="cpu", new: 0, "new is new and required"),
    ],
)
def test_a_changed_signature_is_noticed_unless_old_calls_fit(signature, problem):
    changed = {"is": "function", "parameters": interface.parameters(signature)}
    expected = [f"llmlab.replay: {problem}"] if problem else []
    assert broken(RELEASED | {"llmlab.replay": changed}) == expected


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llmlab.Trace.onset", {"is": "function"}),
        ("llmlab.Generation", {"fields": ["token_ids", "text", "seed"]}),
        ("llmlab.KernelError", {"bases": ["Exception", "BaseException"]}),
        ("$ llmlab trace", {"required": ["argument 1", "--prompt"]}),
        ("$ llmlab trace --max-new-tokens", {"default": 0}),
        ("$ llmlab trace --kernels", {"is": "_StoreAction"}),
    ],
)
def test_other_changes_are_noticed(name, change):
    (problem,) = broken(RELEASED | {name: RELEASED[name] | change})
    assert problem.startswith(f"{name}: ")


def test_a_name_that_is_removed_is_noticed(monkeypatch):
    monkeypatch.delattr(llmlab.Trace, "save")  # the last, so that it goes back into its place
    assert "llmlab.Trace.save is gone" in broken(interface.describe())


def test_the_surveyed_layouts_may_grow_but_not_shrink():
    today = copy.deepcopy(RELEASED)
    sources = default_sources(today)
    layouts = ast.literal_eval(sources[2])
    sources[2] = repr(("new", *layouts))
    assert broken(today) == []
    sources[2] = repr(("new", *layouts[1:]))
    (problem,) = broken(today)
    assert "sources no longer defaults to" in problem
