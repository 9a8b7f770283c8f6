"""What holds with no cluster. None of this starts Ray."""

import json
import os
import subprocess
import sys

import pytest

import llmlab
from llmlab.nodes.patience import patience
from llmlab.placement.devices import parse_device
from tests.support import tiny


def test_ray_is_never_imported_and_the_error_says_how_to_connect():
    script = """
import sys, llmlab
model = llmlab.tiny("llama", placement="cpu", kernels="eager")
llmlab.trace(model, "Hi")
for call in (llmlab.ray_devices, lambda: model.place({"1": "ray:a/cpu"})):
    try:
        call()
    except llmlab.LlmlabError as error:
        print(error)
print("ray" in sys.modules, set(model.placement.values()))
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert len(lines) == 3
    assert all("never starts one" in line and "ray.init(address=" in line for line in lines[:2])
    assert lines[2] == "False {'cpu'}"


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("ray:Big-1/cpu", "ray:Big-1/cpu"),
        (" RAY:10.0.0.7/CUDA ", "ray:10.0.0.7/cuda:0"),
        ("ray:fe80::1/cuda:03", "ray:fe80::1/cuda:3"),
    ],
)
def test_a_nodes_device_has_one_spelling(typed, name):
    assert parse_device(typed).name == name


@pytest.mark.parametrize("typed", ["ray:a", "ray:/cpu", "ray:a/disk", "disk->ray:a/cuda:0"])
def test_other_spellings_are_refused(typed):
    with pytest.raises(llmlab.LlmlabError, match="ray:NODE/cuda:N"):
        parse_device(typed)


def test_a_plan_over_nodes_needs_no_cluster_and_keeps_experts_with_their_blocks():
    model = tiny("granitemoe")
    third = sum(model._engine.held().values()) // 3
    memory = {"ray:a/cuda:0": third, "ray:b/cuda:0": third, "cpu": "1GiB"}
    plan = llmlab.plan(model.path, memory=memory, context=8)
    assert list(dict.fromkeys(plan.placement.values())) == list(memory)
    assert not plan.placement.parts
    settings = model.settings.with_placement(plan.placement)
    assert llmlab.Settings.from_json(settings.to_json()) == settings


def test_settings_that_name_a_node_have_the_version_that_can_read_them():
    settings = tiny().settings.with_placement({"1": "ray:a/cpu"})
    assert json.loads(settings.to_json())["version"] == 2


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan", "inf", ""])
def test_a_bad_timeout_is_refused(text, monkeypatch):
    monkeypatch.setenv("LLMLAB_RAY_TIMEOUT", text)
    with pytest.raises(llmlab.LlmlabError, match="LLMLAB_RAY_TIMEOUT must be"):
        patience()


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="Triton needs Linux")
def test_a_compiled_triton_kernel_is_pickled_as_its_source(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import triton\n\n@triton.jit(noinline=True)\ndef double(x):\n    return x * 2\n"
    )
    script = """
import os, pickle, sys, mine
from llmlab.nodes.code_pickling import pickled_code
data, source = pickled_code(mine.double), mine.double.src
os.remove(sys.modules.pop("mine").__file__)
copy = pickle.loads(data)
print(type(copy).__name__, copy.src == source, copy.noinline)
"""
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert output == "JITFunction True True\n"


def test_a_closed_model_holds_no_weights_and_says_so():
    device = llmlab.SimulatedDevice("t4", "1GiB")
    model = tiny(placement=device)
    stream = model.stream("Hello")
    model.close()
    model.close()
    assert device.used == 0
    for call in (lambda: model("Hi"), lambda: model.cast("float16"), lambda: next(stream)):
        with pytest.raises(llmlab.LlmlabError, match="has been closed"):
            call()
    assert "llama" in repr(model)
