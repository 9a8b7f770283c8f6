"""What every call that reads or writes a path has in common."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

import llmlab
from llmlab.inspect import archive
from llmlab.inspect.engines.dump import Dump
from tests.support import overflow_qk, tiny

KILLED = """
import os, signal, sys
from llmlab.inspect import archive
with archive.replacing(sys.argv[1]) as partial:
    partial.write_text("half")
    partial.with_name(".tmp-of-safetensors").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def broken():
    model = tiny(dtype="float16", kernels="eager")
    overflow_qk(model.weights)
    return model


@pytest.fixture(scope="module")
def writers(broken):
    run, result = llmlab.trace(broken, "hello", keep="*.0.ln1"), llmlab.compare(broken, "hello")
    survey = llmlab.survey([broken], prompt="hello", dtypes=["float16"])
    ids, layer = torch.tensor([[1, 2]]), torch.nn.Linear(2, 2)
    dump = Dump(engine="port", token_ids=ids, sites={"embed": ids.float()}, prompt_length=1)
    return {
        "Trace.save": run.save,
        "Trace.to_csv": run.to_csv,
        "Trace.report": run.report,
        "Onset.save": run.onset.save,
        "Fault.save": result.first.save,
        "Comparison.report": result.report,
        "Diff.report": llmlab.diff(layer, torch.nn.Linear(2, 2), torch.ones(1, 2)).report,
        "Survey.to_markdown": survey.to_markdown,
        "Survey.to_html": survey.to_html,
        "Dump.save": dump.save,
    }


@pytest.fixture(scope="module")
def readers(broken):
    dump = {"token_ids": torch.tensor([1, 2])}
    return {
        "load": llmlab.load,
        "plan": partial(llmlab.plan, memory={"cpu": "1GiB"}),
        "audit": llmlab.audit,
        "from_device_map": partial(llmlab.from_device_map, {"": "cpu"}),
        "load_trace": llmlab.load_trace,
        "replay": llmlab.replay,
        "compare": lambda path: llmlab.compare(broken, "a", reference=path),
        "verify theirs": lambda path: llmlab.verify(path, broken),
        "verify against": lambda path: llmlab.verify(dump, path),
        "LlamaCpp": llmlab.LlamaCpp,
    }


def write(path, text):
    with archive.replacing(path) as file:
        file.write_text(text)


@pytest.mark.parametrize(
    "name",
    ["a" * 300, "a" * 300 + ".gguf", "a" * 300 + "/b", "b/" * 3000, "a\0b", "a\0.npz", "\ud800"],
    ids=["long", "long gguf", "long folder", "deep", "nul", "nul npz", "surrogate"],
)
def test_a_path_that_no_file_could_have(readers, writers, tmp_path, name):
    for call in (readers | writers).values():
        for path in (f"{tmp_path}/{name}", tmp_path / name):
            with pytest.raises(llmlab.LlmlabError, match=r"too long|null byte|no file|LlamaCpp"):
                call(path)
    assert list(tmp_path.iterdir()) == []


def test_the_longest_name_can_be_written(tmp_path):
    write(path := tmp_path / ("a" * 255), "whole")
    assert path.read_text() == "whole"


def test_a_pipe_is_neither_replaced_nor_waited_for(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(llmlab.LlmlabError, match="not an ordinary file"):
        write(pipe, "text")
    assert pipe.is_fifo()
    assert not archive.is_ours(pipe)


@pytest.mark.slow
def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    write(path := tmp_path / "file", "old")
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -9
    assert (path.read_text(), len(list(tmp_path.iterdir()))) == ("old", 2)
    write(other := tmp_path / "other", "new")
    assert set(tmp_path.iterdir()) == {path, other}


def test_a_save_that_may_be_under_way_is_left_alone(tmp_path):
    elsewhere = tmp_path / ".llmlab-00000000-999999999-0123456789ab.partial"  # another machine's
    elsewhere.mkdir()
    with archive.replacing(tmp_path / "slow") as file:
        file.write_text("slow")
        write(tmp_path / "quick", "quick")
    assert ((tmp_path / "slow").read_text(), elsewhere.exists()) == ("slow", True)
    os.utime(elsewhere, (1, 1))
    write(tmp_path / "quick", "again")
    assert not elsewhere.exists()


@pytest.mark.parametrize(
    "label",
    [
        "Trace.save",
        "Onset.save",
        "Fault.save",
        "Dump.save",
        "Trace.to_csv",
        "Trace.report",
        "Comparison.report",
        "Diff.report",
        "Survey.to_html",
    ],
)
def test_saving_under_another_default_device(writers, tmp_path, label):
    with torch.device("meta"):
        writers[label](tmp_path / "file")
        assert torch.get_default_device().type == "meta"
    assert (tmp_path / "file").stat().st_size > 100
