"""Numba's cache only saves time, so a damaged one must not stop a run."""

import errno
import os
import subprocess
import sys
import warnings

import numba
import pytest
import torch
from numba.core import caching

from llmlab.kernels.numba import vectors, worker


@pytest.fixture
def compile_worker(tmp_path, monkeypatch):
    """With a cache of its own, and a worker that stores 7 and so compiles in a moment."""

    @numba.extending.register_jitable
    def execute(address):
        numba.carray(vectors.at(address), 1, numba.int64)[0] = 7

    monkeypatch.setattr(worker, "_execute", execute)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def compile_and_run():
        compiled, out = worker.compile_worker(), torch.zeros(1, dtype=torch.int64)
        compiled.ctypes(out.data_ptr())
        assert out.item() == 7
        return compiled

    return compile_and_run


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_file_is_passed_over_and_then_replaced(compile_worker, tmp_path, suffix, kept):
    compile_worker()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    os.truncate(file, int(file.stat().st_size * kept))
    with pytest.warns(UserWarning, match="compiled without it"):
        compile_worker()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [compile_worker().cache_hits for _ in range(2)] == [0, 1]


def failing_with(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_full_disk(compile_worker, monkeypatch):
    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", failing_with(errno.ENOSPC))
    with pytest.warns(UserWarning, match="No space left.*NUMBA_CACHE_DIR"):
        compile_worker()


def test_no_folder_is_writable(compile_worker, monkeypatch):
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", failing_with(errno.EROFS))
    with pytest.warns(UserWarning, match="no locator available.*NUMBA_CACHE_DIR"):
        compile_worker()


def test_an_error_in_the_code_is_not_blamed_on_the_cache(compile_worker, monkeypatch, recwarn):
    monkeypatch.setattr(worker, "_execute", object())
    with pytest.raises(numba.TypingError):
        compile_worker()
    assert not recwarn


@pytest.mark.full
def test_a_model_runs_on_a_truncated_cache(tmp_path):
    code = "import llmlab; print(llmlab.tiny('llama', placement='cpu').generate('hi').token_ids)"
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}

    def run():
        command = [sys.executable, "-c", code]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    healthy = run()
    for file in tmp_path.rglob("*.nbc"):
        os.truncate(file, 100)
    damaged = run()
    assert damaged.stdout == healthy.stdout
    assert "compiled without it" in damaged.stderr
