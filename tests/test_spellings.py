"""Dtypes, sizes and devices as people type them."""

import pytest
import torch

import llmlab
from llmlab import LlmlabError
from llmlab.dtypes import parse_dtype
from llmlab.placement.devices import parse_device
from llmlab.sizes import format_size, parse_size


def test_dtypes():
    for dtype, names in {
        torch.float16: ["fp16", "FP16", "half", " Half ", "F16", "torch.float16", "float 16"],
        torch.bfloat16: ["BF16", "bf-16", "bfloat", "BFloat16", torch.bfloat16],
        torch.float32: ["fp32", "float", "torch.float", "F32"],
    }.items():
        assert {parse_dtype(name) for name in names} == {dtype}
    for name in ("fp8", "int8", "16", "", None, torch.float64):
        with pytest.raises(LlmlabError, match="float32, float16, bfloat16"):
            parse_dtype(name)


def test_sizes():
    for n_bytes, texts in {
        16 * 10**9: ["16GB", "16 gb", "16\xa0GB", "16000MB", "16000000000 bytes"],
        2 * 10**9: ["2e9", "2,000,000,000", "2_000_000_000", "2,000.0 MB", 2e9],
        16 * 2**30: ["16 GiB", "16gib", "16Gi", "16384MiB"],
        1000 * 2**20: [format_size(1000 * 2**20)],
    }.items():
        assert {parse_size(text) for text in texts} == {n_bytes}
    for text in ("16G", "1,500 GB", "1,5GB", "GB", "-1GB", "9" * 400, 10**400, float("nan"), -1):
        with pytest.raises(LlmlabError, match="not a size"):
            parse_size(text)


def test_devices():
    for name, spellings in {
        "cuda:0": ["CUDA:0", "cuda", " Cuda ", "cuda: 0", torch.device("cuda")],
        "cpu": ["CPU", "cpu:0", torch.device("cpu")],
        "disk->cuda:1": ["Disk -> CUDA:1"],
    }.items():
        assert {parse_device(spelling).name for spelling in spellings} == {name}
    for spelling in ("gpu", "cuda0", "cuda:", "cuda:-1", "cuda:0,1"):
        with pytest.raises(LlmlabError, match="Unknown device"):
            parse_device(spelling)


def test_the_calls_take_them(model):
    plan = llmlab.plan(model.path, memory={"CUDA": "16 GiB", "CPU": "16GB"}, dtype="BF16")
    assert (plan.dtype, plan.usage.budget["cuda:0"]) == ("bfloat16", 16 * 2**30)
    again = llmlab.load(model.path, dtype="half", placement="DISK")
    assert (again.settings.dtypes[0], again.placement[0]) == ("float16", "disk")


def test_auto_is_taken_in_any_case(model):
    plan = llmlab.plan(model.path, memory={"cpu": "1GB"}, dtype="BF16")
    assert llmlab.load(model.path, dtype=" Auto", placement=plan).settings.dtypes[0] == "bfloat16"
    assert llmlab.plan(model.path, memory={"cpu": "1GB"}, dtype="AUTO").dtype == "float32"
    assert llmlab.load(model.path, dtype="AUTO", placement="AUTO").settings.dtypes[0] == "float32"
    assert llmlab.audit(model, dtype="AUTO").problems == ()
