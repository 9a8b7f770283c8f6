"""`headroom`, `repair` and `keep` on prompts whose attention scores do not fit in memory."""

import subprocess
import sys

import pytest
import torch

import llmlab
from llmlab import OutOfMemoryError
from llmlab.models.engine import chunking
from llmlab.models.tiny_configs import CONFIGS
from llmlab.placement import memory
from tests.support import LONGROPE, load_config, overflow_qk, random_ids, tiny

DYNAMIC = CONFIGS["llama"] | {
    "max_position_embeddings": 16,
    "rope_scaling": {"rope_type": "dynamic", "factor": 8.0},
}
LAYOUTS = {name: CONFIGS[name] for name in ("llama", "gemma2", "bloom", "gptj")}
LAYOUTS |= {"longrope": LONGROPE, "dynamic": DYNAMIC}
ROWS = [random_ids(1, n, seed=n)[0].tolist() for n in (53, 9)]


def chunk_everything(monkeypatch):
    monkeypatch.setattr(chunking, "MANY_SCORES", 0)
    monkeypatch.setattr(chunking, "_CHUNK_SCORES", 0)


@pytest.mark.parametrize("name", LAYOUTS)
def test_chunks_give_the_headroom_of_the_whole(tmp_path, monkeypatch, name):
    model = load_config(tmp_path, LAYOUTS[name], kernels="eager")
    options = {"max_new_tokens": 6}  # longrope's short row crosses its threshold
    whole = llmlab.headroom(model, ROWS, **options)
    chunk_everything(monkeypatch)
    chunked = llmlab.headroom(model, ROWS, **options)
    assert chunked.site.tolist() == whole.site.tolist()
    assert chunked.absmax.tolist() == pytest.approx(whole.absmax.tolist(), rel=1e-4)
    assert chunked.masked.absmax.tolist() == pytest.approx(whole.masked.absmax.tolist(), rel=1e-4)
    assert llmlab.repair(model, ROWS, **options).kl < 1e-9


def test_hooks_see_whole_tensors(model, monkeypatch):
    chunk_everything(monkeypatch)
    seen = {}
    sites = ["blocks.0.attn.z", "blocks.1.attn.qk"]
    with model.hook(sites, lambda x, site: seen.update({site: x.shape[2:]}) or x * 1e6):
        room = llmlab.headroom(model, ROWS[0])
    assert list(seen.values()) == [(53, 16), (53, 53)]
    assert {*sites} <= {*room[room.used > 1].site}


def test_what_cannot_fit_is_refused_before_it_runs(monkeypatch):
    model, ids, calls = tiny(kernels="eager"), random_ids(1, 2000), []
    monkeypatch.setattr(memory, "host_available", lambda: 2**27)
    words = r"scores of eager attention in block \d would take 274\.66 MiB"
    with model.hook(["embed", "*.pattern"], lambda x, site: calls.append(site)):
        for tool in (llmlab.headroom, llmlab.repair):
            with pytest.raises(OutOfMemoryError, match=words):
                tool(model, ids)
    assert calls == []


@pytest.mark.full
def test_a_repair_passes_over_eager_attention_that_cannot_fit(monkeypatch):
    model = tiny(dtype="float16", kernels="sdpa")
    model.weights["model.layers.1.mlp.down_proj.weight"] *= 1e5
    monkeypatch.setattr(memory, "host_available", lambda: 2**26)
    fix = llmlab.repair(model, random_ids(1, 1700))
    assert fix.found
    assert all(change.dtype for change in fix.changes)


@pytest.mark.parametrize("tool", [llmlab.headroom, llmlab.repair])
def test_a_failed_allocation_is_our_error(half, tool):
    overflow_qk(half.weights)
    with (
        half.hook("embed", lambda x, site: torch.empty(2**60, dtype=torch.uint8)),
        pytest.raises(OutOfMemoryError, match="Use fewer tokens"),
    ):
        tool(half, "Hello")


CAPPED = """
import resource, sys, pathlib, psutil, torch, llmlab
from tests.support import CONFIGS, load_config, random_ids

config = CONFIGS["llama"] | {"max_position_embeddings": 20_000, "num_hidden_layers": 1}
model = load_config(pathlib.Path(sys.argv[1]), config)
llmlab.repair(model, "warm up"), llmlab.headroom(model, "warm up")
limit = psutil.Process().memory_info().vms + 3 * 2**29
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
ids = random_ids(1, 20_000)
try:
    llmlab.trace(model, ids.repeat(16, 1), keep="*")
except llmlab.OutOfMemoryError as error:
    print(error)
print(llmlab.headroom(model, ids)._repr_html_()[:50])
print(llmlab.repair(model, ids[:, :5000]))  # whole, even these scores would not fit
"""


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_20_000_tokens_under_a_cap(tmp_path):
    command = [sys.executable, "-c", CAPPED, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    for words in ("keep would take", "Nothing overflows", "Nothing to repair"):
        assert words in done.stdout
