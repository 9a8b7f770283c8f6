"""Every public call, with one argument at a time replaced by something odd, works or raises an
`LlmlabError`.

The calls come from the public names. A new one is tried at once, and fails here until `Examples`
has a sound value for each of its required parameters.
"""

import inspect
import math
import random
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants

import llmlab
from llmlab.inspect.headroom.result import Headroom
from llmlab.models.engine.weight_map import Weights
from llmlab.models.generation.sampling import Sampling
from llmlab.models.tokenizer import Tokenizer
from tests.interface import MADE_BY_USERS
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.support import UP, load, tiny, use

PROTOCOLS = ("__call__", "__getitem__", "__setitem__", "__delitem__", "__contains__")
SAMPLE = 5  # odd values for each parameter, in the quick run


def odd_values():
    """Made afresh, since a call may use one up or change it."""
    return [
        *(None, True, -1, 0, 2**70, 10**400, 1.5, math.nan, math.inf, 1j, ...),
        *("", " ", "\0", "\ud800", "é" * 300, b"a", Path("no such/file")),
        *([], [None], [[]], [[1], ["a"]], (1, "a"), {1}, range(2), iter([0])),
        *({}, {None: None}, {"*": []}, [{"role": 1}], object(), lambda: 0, torch.int8),
        *(np.int64(1), np.array(1.5), np.array([0, 1]), np.array([]), np.array([["a", "b"]])),
        *(torch.tensor(1.5), torch.tensor([0, 1]), torch.tensor([[0, 1]], device="meta")),
        torch.tensor([[0, 1]]).to_sparse(),
    ]


def public_calls():
    """By name: the class whose instance has it, if any, and the function."""
    things = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (llmlab, llmlab.kernels, llmlab.widgets)
        for name in module.__all__
    }
    things |= {kind.__name__: kind for kind in (Headroom, Tokenizer, Weights)}  # public by use
    calls = {}
    for name, thing in things.items():
        if inspect.isfunction(thing) or thing.__name__ in (*MADE_BY_USERS, "LlamaCpp"):
            calls[name] = None, thing
        for base in reversed(thing.__mro__) if inspect.isclass(thing) else ():
            for member in vars(base) if base.__module__.startswith("llmlab") else ():
                method = getattr(thing, member, None)
                if callable(method) and (member[0] != "_" or member in PROTOCOLS):
                    calls[f"{name}.{member}"] = thing, method
    # The other methods of these two are the runtime's side of them.
    private = ("llmlab.SimulatedDevice.", "Headroom.of")
    return {
        name: call
        for name, call in calls.items()
        if not name.startswith(private) and inspect.signature(call[1]).parameters.keys() - {"self"}
    }


CALLS = public_calls()


class Examples:
    """Sound arguments by parameter, and an instance of each class. Each is made when needed."""

    def __init__(self):
        self.views = []

    @cached_property
    def model(self):
        model = tiny()
        (model.path / "chat_template.jinja").write_text("{{ messages[0].content }}")
        return load(model.path, kernels="eager")

    @cached_property
    def module(self):
        return torch.nn.Sequential(torch.nn.Linear(2, 2))

    @cached_property
    def run(self):
        return llmlab.trace(self.model, "Hi", max_new_tokens=2, keep="logits")

    def faulty(self, tool, value):
        use(self.model, "add", lambda a, b: a + b + value, 1)
        return tool(self.model, "Hi")

    def dump(self):
        return llmlab.Dump(
            engine="mine", token_ids=torch.tensor([[1, 2]]), sites={"logits": self.model([1, 2])}
        )

    def watched(self):
        with llmlab.watch(self.module) as watch:
            self.module(torch.ones(1, 2))
        return watch

    def instance(self, kind):
        if kind.__name__ in MADE_BY_USERS:
            self.views.append(kind(self.model))
            return self.views[-1]
        return {
            "Comparison": lambda: llmlab.compare(self.model, "Hi"),
            "Diff": lambda: llmlab.diff(self.module, self.module, torch.ones(1, 2)),
            "Dump": self.dump,
            "Fault": lambda: self.faulty(llmlab.compare, 99).first,
            "Model": lambda: self.model,
            "Onset": lambda: self.faulty(llmlab.trace, math.nan).onset,
            "Placement": lambda: self.model.placement,
            "Scan": lambda: llmlab.scan(self.model, ["Hi"]),
            "Settings": lambda: self.model.settings,
            "Survey": lambda: llmlab.survey(**self.arguments("llmlab.survey", llmlab.survey)),
            "Tokenizer": lambda: self.model.tokenizer,
            "Trace": lambda: self.run,
            "Watch": self.watched,
            "Weights": lambda: self.model.weights,
            "Zoom": lambda: llmlab.zoom(self.model, self.run, 1),
        }[kind.__name__]()

    def arguments(self, call, function):
        """For the required parameters, and for those whose default would be slow."""
        data = Path(__file__).parent / "data"
        by_name = {
            **dict.fromkeys(("model", "placed", "against"), lambda: self.model),
            **dict.fromkeys(("module", "diff.reference"), lambda: self.module),
            **dict.fromkeys(("prompt", "text"), lambda: "Hi"),
            **dict.fromkeys(("site", "sites", "key"), lambda: "logits"),
            **dict.fromkeys(("block", "unit", "token_id"), lambda: 1),
            **dict.fromkeys(("dtype", "dtypes"), lambda: "float32"),
            **dict.fromkeys(("backend", "kernels"), lambda: "eager"),
            **dict.fromkeys(("spec", "placement"), lambda: "cpu"),
            **dict.fromkeys(("family", "sources"), lambda: "llama"),
            "blame_by.what": lambda: "tensor",
            "capture.engine": self.transformers_model,
            "device_map": lambda: {"": "cpu"},
            "Dump.__getitem__.name": lambda: "logits",
            "fn": lambda: lambda x, site: None,
            "format": lambda: "fp8",
            "from_json.text": lambda: self.model.settings.to_json(),
            "ids": lambda: [1, 2],
            "inputs": lambda: torch.ones(1, 2),
            "LlamaCpp.path": lambda: convert(checkpoint(Path.cwd())).write(Path("tiny.gguf")),
            "load_trace.path": lambda: data / "trace-v1.safetensors",
            "max_new_tokens": lambda: 2,
            "memory": lambda: {"cpu": "1GiB"},
            "repair.max_new_tokens": lambda: 0,
            "compare.max_new_tokens": lambda: 1,
            "messages": lambda: [{"role": "user", "content": "Hi"}],
            "name": lambda: UP,
            "op": lambda: "add",
            "path": lambda: "written",
            "register.backend": lambda: "mine",
            "replay.path": lambda: data / "call-v1.safetensors",
            "prompts": lambda: ["Hi"],
            "run": lambda: self.run,
            "settings": lambda: self.model.settings,
            "SimulatedDevice.memory": lambda: "1GiB",
            "SimulatedDevice.name": lambda: "t4",
            "size": lambda: "400kB",
            "source": lambda: self.model.path,
            "Weights.__delitem__.name": self.edited_weight,
            "tensor": lambda: self.model.weights[UP],
            "theirs": self.dump,
            "verify.max_new_tokens": lambda: 0,
            "verify.prompt": lambda: None,
        }
        found = {}
        for name, parameter in inspect.signature(function).parameters.items():
            parts = [*call.split("."), name]  # the longest ending that is listed
            endings = (".".join(parts[start:]) for start in range(len(parts)))
            make = next((by_name[each] for each in endings if each in by_name), None)
            required = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
            if required and name != "self":
                assert make, f"Examples has no value for {name}, of {call}"
            if make and (required or name != "site"):
                found[name] = make()
        return found

    def edited_weight(self):
        self.model.weights[UP] *= 2
        return UP

    def transformers_model(self):
        import transformers

        return transformers.AutoModelForCausalLM.from_pretrained(self.model.path)

    def finish(self, result):
        """Some calls do their work later."""
        if type(result).__name__ in MADE_BY_USERS - {"SimulatedDevice"}:
            result.close()
        elif isinstance(result, Iterator):
            list(result)
        elif isinstance(result, AbstractContextManager):
            with result:
                self.model("Hi")
                self.module(torch.ones(1, 2))
        elif inspect.isfunction(result) and "register" in result.__qualname__:
            result(lambda a, b: a + b)


@pytest.fixture
def examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    yield (made := Examples())
    for view in made.views:
        view.close()


def parameter_names(function):
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            yield from [name] * (name != "self" and parameter.kind is not parameter.VAR_POSITIONAL)
        elif name == "sampling":
            yield from inspect.signature(Sampling).parameters
        elif name == "load_options":
            yield from ("dtype", "placement", "kernels", "revision", "misspelt")
        elif function is llmlab.LlamaCpp:
            yield from ("rope_freq_base", "type_k", "flash_attn", "n_ctx", "kv_overrides", "typo")
        else:
            yield "misspelt"


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("call", CALLS)
def test_odd_arguments_work_or_are_refused(examples, call, every):
    owner, function = CALLS[call]
    sound = examples.arguments(call, function)
    if owner is not None:
        function = getattr(examples.instance(owner), call.rpartition(".")[2])
    examples.finish(function(**sound))  # else each odd value might be refused for another reason
    failures = []
    for name in parameter_names(function):
        values = odd_values()
        for value in values if every else random.Random(call + name).sample(values, SAMPLE):
            try:
                with warnings.catch_warnings(action="ignore"):
                    examples.finish(function(**sound | {name: value}))
            except llmlab.LlmlabError:
                pass
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                last = [frame for frame in frames if "site-packages" not in frame.filename][-1]
                where = f"{Path(last.filename).name}:{last.lineno}"
                failures.append(f"{name}={value!r:.30}: {error!r:.70} at {where}")
    assert not failures, "\n".join(failures)
