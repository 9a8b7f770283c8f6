import sys

import pytest
import torch

from llmlab import UnsupportedError
from llmlab.kernels import registry
from llmlab.kernels.conformance import running
from llmlab.models.program import program
from tests.support import tiny


@pytest.mark.parametrize(
    ("backend", "module", "words"),
    [
        ("cupy", "cupy", r'only on an NVIDIA GPU, and needs cupy.*pip install "\.\[cuda'),
        ("triton", "triton", r'TRITON_INTERPRET=1.*needs triton.*pip install "\.\[triton\]'),
        ("liger", "liger_kernel", r'pip install "\.\[liger\]'),
    ],
)
def test_a_backend_that_cannot_run_says_why_and_how_to_get_it(
    model, monkeypatch, backend, module, words
):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    before = model.settings
    with pytest.raises(UnsupportedError, match=words):
        model.use_kernels(backend)
    assert model.settings == before


def test_the_table_says_why_gpu_kernels_were_passed_over():
    notes = tiny(kernels={"attention": "eager"}).kernels.notes[0]
    assert notes == "cupy needs a CUDA GPU (softmax); triton needs a CUDA GPU (softmax)"


@pytest.mark.parametrize("faulty", [False, True])
def test_auto_checks_a_gpu_kernel_once_and_falls_back_with_a_warning(monkeypatch, recwarn, faulty):
    """The binder is told that the device is a GPU, and the check then runs on the CPU."""
    calls, run_case, refusal = [], running.run_case, program.choice_refusal
    cpu, gpu = torch.device("cpu"), torch.device("cuda:0")
    monkeypatch.setattr(
        running, "run_case", lambda k, case, dtype, _: run_case(k, case, dtype, cpu)
    )
    monkeypatch.setattr(
        program,
        "choice_refusal",
        lambda k, choice, d, *rest: refusal(k, choice, gpu if k.op == "add" else d, *rest),
    )
    registry.built_in("add", "cupy")(lambda a, b: calls.append(1) or (a - b if faulty else a + b))

    model = tiny()
    checked = len(calls)
    model.place({"1": "disk"})
    assert len(calls) == checked > 0
    assert set(model.kernels["add"]) == {"", "eager" if faulty else "cupy"}
    assert ("cupy failed its check on cuda:0" in model.kernels.notes[0]) == faulty
    assert ["values are wrong" in str(warning.message) for warning in recwarn] == [True] * faulty


@pytest.mark.parametrize(("machine", "chosen"), [("arm64", "eager"), ("x86_64", "numba")])
def test_auto_checks_numba_on_processors_that_it_has_not_been_tested_on(
    monkeypatch, recwarn, machine, chosen
):
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(sys, "platform", "linux")
    registry.built_in("add", "numba")(lambda a, b: a - b)
    assert tiny().kernels.loc[0, "add"] == chosen
    assert ["numba add kernel failed" in str(each.message) for each in recwarn] == [True] * (
        chosen == "eager"
    )
