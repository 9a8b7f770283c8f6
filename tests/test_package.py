import subprocess
import sys

import llmlab


def test_importing_loads_no_heavy_library():
    code = "import sys; from llmlab import trace; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    heavy = {"transformers", "pandas", "matplotlib", "ipywidgets", "huggingface_hub"}
    assert loaded & (heavy | {"cupy", "triton", "liger_kernel", "numba"}) == set()


def test_every_public_name_exists_and_is_documented():
    for name in llmlab.__all__:
        assert getattr(llmlab, name).__doc__, name
