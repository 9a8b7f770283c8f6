"""Reading another engine's arrays: every form gives the same dump, and bad input a clear error."""

import io
import os
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import llmlab
from llmlab.errors import LlmlabError
from llmlab.inspect import archive
from llmlab.inspect.engines.arithmetic import Arithmetic
from llmlab.inspect.engines.dump import Dump
from llmlab.inspect.engines.reading import read_dump
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.outline import unit_sites
from llmlab.models.tiny_configs import CONFIGS
from tests.support import tiny

FIXTURE = Path(__file__).parents[2] / "data" / "dump-v1.safetensors"
# 4 blocks, 96 wide, with 6 query heads and 2 KV heads of 24. Its logits are capped.
SPEC, _ = families.describe(Config({**CONFIGS["gemma2"], "vocab_size": 257}, "a test"))
SITES = {
    site.name: site
    for unit in ("embed", *range(4), "head")
    for site in unit_sites(SPEC, unit, "embed", transfer=False, fused=False)
}
IDS = [3, 1, 4, 1, 5]
OUT, Q, K = "blocks.1.resid_post", "blocks.0.attn.q", "blocks.0.attn.k"
PATTERN = "blocks.0.attn.pattern"
ARITHMETIC = Arithmetic(
    dtype="float32",
    attention_dtype="float16",
    weights={Q: "Q4_K"},
    inputs={Q: "Q8_K"},
    queries="Q8_0",
    keys="Q4_0+hadamard64",
    values="float16",
    gelu_table=True,
)


def read(source, names=None):
    return read_dump(source, names, SPEC, SITES)


def counted(*shape, dtype=torch.float32):
    return (torch.arange(np.prod(shape, dtype=int)) % 251).reshape(shape).to(dtype)


def arrays():
    return {"token_ids": np.array(IDS), OUT: counted(5, 96).numpy(), Q: counted(6, 5, 24).numpy()}


def assert_same(dump, expected):
    assert list(dump) == list(expected)
    for name in dump:
        torch.testing.assert_close(dump[name], expected[name], rtol=0, atol=0)


def whole():
    """What the fixture holds. It has as many tokens as heads, and two sites that share memory."""
    stream = counted(2, 6, 96, dtype=torch.bfloat16)
    sites = {Q: counted(2, 6, 6, 24), OUT: stream, "blocks.2.resid_pre": stream}
    return Dump(
        engine="an engine",
        token_ids=counted(2, 6, dtype=torch.int64),
        sites=sites | {"logits": counted(2, 3, 257, dtype=torch.float16)},
        attention_mask=counted(2, 6, dtype=torch.bool),
        prompt_length=4,
        arithmetic=ARITHMETIC,
    )


def write(form, folder, data):
    """Saves NumPy arrays, and gives the path."""
    path = folder / f"dump.{form}"
    if form == "safetensors":
        save_file({name: torch.tensor(array) for name, array in data.items()}, path)
    elif form == "npz":
        np.savez_compressed(path, **data)
    else:
        path.mkdir()
        for name, array in data.items():
            np.save(path / f"{name}.npy", array)
    return path


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class OnlyArray:
    def __init__(self, tensor):
        self.tensor = tensor

    def __array__(self, dtype=None, copy=None):
        return self.tensor.numpy()


def read_only(tensor):
    return np.broadcast_to(tensor.numpy(), tensor.shape)


HOLDERS = {
    "tensor": lambda x: x,
    "with a gradient": lambda x: x.requires_grad_() * 1,
    "negated view": lambda x: torch.complex(x, -x).conj().imag,
    "numpy": lambda x: x.numpy(),
    "big-endian": lambda x: x.numpy().astype(">f4"),
    "column-major": lambda x: np.asfortranarray(x.numpy()),
    "negative strides": lambda x: x.flip(0).numpy()[::-1],
    "read-only": read_only,
    "list of rows": list,
    "dlpack": OnlyDLPack,
    "__array__": OnlyArray,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("holder", HOLDERS)
def test_any_array_is_read_and_copied(holder):
    mine = counted(5, 96)
    with torch.device("meta"):
        got = read({"token_ids": IDS, OUT: _held(holder, mine)})[OUT]
    assert torch.equal(got, counted(1, 5, 96))
    assert not got.requires_grad
    assert not got.is_neg()
    got.zero_()
    assert torch.equal(mine, counted(5, 96))


def _held(holder, tensor):
    with torch.device("cpu"):
        return HOLDERS[holder](tensor)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_an_array_keeps_its_dtype(dtype):
    assert read({"token_ids": IDS, OUT: counted(5, 96, dtype=dtype)})[OUT].dtype == dtype


def test_plain_lists_and_unsigned_ids():
    dump = read({"token_ids": np.array([IDS], np.uint32), OUT: counted(5, 96).tolist()})
    assert_same(dump, {"token_ids": torch.tensor([IDS]), OUT: counted(1, 5, 96).double()})


@pytest.mark.parametrize("form", ["safetensors", "npz", "folder"])
def test_files(form, tmp_path):
    data = arrays() | {"prompt_length": np.array(3), "attention_mask": np.array([0, 1, 1, 1, 1])}
    dump = read(str(write(form, tmp_path, data)))
    assert_same(dump, read(data))
    assert list(dump.sites) == [Q, OUT]
    assert (dump.prompt_length, dump.engine) == (3, f"dump.{form}")


@pytest.mark.parametrize("batch", [None, 1, 3, 5, 6])
@pytest.mark.parametrize("tokens", [1, 3, 5, 24])
def test_head_layouts(batch, tokens):
    ours = counted(batch or 1, 6, tokens, 24)
    ids = np.ones((batch, tokens) if batch else tokens, int)
    for theirs in (ours, ours.transpose(1, 2), ours.transpose(1, 2).flatten(2)):
        assert torch.equal(read({"token_ids": ids, Q: theirs if batch else theirs[0]})[Q], ours)


def test_as_many_tokens_as_heads():
    ours = counted(1, 2, 2, 24)
    for theirs in (ours, ours[0]):
        with pytest.raises(LlmlabError, match=r"fits two layouts.*\[tokens, heads × d\]"):
            read({"token_ids": [1, 2], K: theirs})
    dump = read({"token_ids": [1, 2], K: ours[0].transpose(0, 1).flatten(1)})
    assert torch.equal(dump[K], ours)
    assert read({"token_ids": [1] * 6, PATTERN: counted(6, 6, 6)})[PATTERN].shape == (1, 6, 6, 6)


@pytest.mark.parametrize(
    ("batch", "shape", "prompt_length", "expected"),
    [
        (1, (257,), None, (1, 1, 257)),
        (1, (1, 257), 2, (1, 1, 257)),
        (1, (5, 385), None, (1, 5, 385)),
        (1, (4, 250), 2, (1, 4, 250)),
        (5, (5, 257), None, (5, 1, 257)),
        (2, (2, 3, 257), 3, (2, 3, 257)),
    ],
)
def test_logits(batch, shape, prompt_length, expected):
    length = {"prompt_length": prompt_length} if prompt_length else {}
    dump = read({"token_ids": [IDS] * batch, "logits": counted(*shape), **length})
    assert torch.equal(dump["logits"], counted(*expected))


def test_names():
    stream = counted(5, 96)
    theirs = {"ids": IDS, "h01.out": stream, "h3.out": stream, "h2.out": object(), "x(0)": None}
    theirs |= {"hook_embed": stream, "blocks.0.ln1.hook_normalized": stream}
    names = {"ids": "token_ids", "h{block}.out": "blocks.{block}.hook_resid_post"}
    dump = read(theirs, names | {"h2.out": None, "x({block})": None, "absent": "logits"})
    assert list(dump.sites) == ["embed", "blocks.0.ln1", OUT, "blocks.3.resid_post"]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a"], "must be a mapping"),
        ({"a": 3}, "must be a string"),
        ({"h{layer}": "blocks.{layer}.ln1"}, "only placeholder"),
        ({"h{block}.{block}": None}, "only once"),
        ({"h": "blocks.{block}.ln1"}, "to take the number from"),
        ({Q: OUT}, f"two arrays for {OUT}"),
        ({Q: "blocks.0.q"}, f"Did you mean '{Q}'.*calls it '{Q}'"),
        ({Q: None, OUT: None}, "no site to judge"),
        ({"token_ids": None}, 'no "token_ids"'),
    ],
)
def test_bad_names(names, words):
    with pytest.raises(LlmlabError, match=words):
        read(arrays(), names)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"blocks.1.resid_pots": 0}, f"Did you mean '{OUT}'"),
        ({"blocks.4.resid_post": 0}, "blocks are 0 to 3"),
        ({"logits_raw": 0}, "Unknown site 'logits_raw'"),
        ({3: 0}, "the key 3"),
        ({"blocks.1.hook_resid_post": 0}, "two arrays"),
        ({OUT: counted(96, 5)}, r"\[96, 5\], which fits no layout.*\[1, 5, 96\]"),
        ({OUT: counted(1, 96)}, "fits no layout"),
        ({OUT: 1.0}, "fits no layout"),
        ({PATTERN: counted(6, 5, 256)}, "fits no layout"),
        ({"token_ids": [IDS, IDS]}, "fits no layout"),
        ({"logits": 1.0}, "fits no layout"),
        ({"logits": counted(5, 386)}, "fits no layout"),
        ({"logits": counted(3, 257)}, "3 positions.*with prompt_length"),
        ({"logits": counted(2, 257), "prompt_length": 3}, "2 positions.*the 3 from the prompt's"),
        ({"logits": counted(257), "attention_mask": [1, 1, 1, 1, 0]}, "ends in padding"),
        ({OUT: np.ones((5, 96), np.uint16)}, "is uint16"),
        ({OUT: counted(5, 96, dtype=torch.complex64)}, "is complex64"),
        ({OUT: counted(5, 96, dtype=torch.float8_e4m3fn)}, "is float8"),
        ({OUT: np.zeros((5, 96), "V2")}, "bfloat16"),
        ({OUT: counted(5, 96).to_sparse()}, "dense tensor"),
        ({OUT: counted(5, 96).to("meta")}, "meta tensor"),
        ({OUT: [[1.0], [1.0, 2.0]]}, "Cannot read"),
        ({OUT: None}, "NoneType"),
        ({"token_ids": "hello"}, "it is a str"),
        ({"token_ids": []}, "at least one token"),
        ({"token_ids": [[IDS]]}, r"\[1, 1, 5\]"),
        ({"token_ids": [1.0] * 5}, "as integers"),
        ({"token_ids": [1, 2, 3, 4, 257]}, "the id 257"),
        ({"token_ids": [1, 2, 3, 4, -1]}, "the id -1"),
        ({"token_ids": [1] * 2049}, "context is 2,048"),
        ({"attention_mask": [1, 1]}, "one value for each token"),
        ({"attention_mask": [-np.inf, 0, 0, 0, 0]}, "1 at real tokens"),
        ({"attention_mask": [0] * 5}, "a real token in each"),
        ({"prompt_length": 6}, "from 1 to 5"),
        ({"prompt_length": 2.5}, "whole number"),
        ({"prompt_length": [2, 3]}, "whole number"),
    ],
)
def test_bad_arrays(change, words):
    with pytest.raises(LlmlabError, match=words):
        read(arrays() | change)


def test_what_is_no_dump(tmp_path):
    llmlab.trace(tiny(kernels="eager"), "a").save(tmp_path / "trace")
    (tmp_path / "empty").mkdir()
    for source, words in [
        (5, "not a dump"),
        (np.ones(3), "not a dump"),
        ("", "not a path"),
        ("x" * 300, "too long"),
        ("a\0b", "null"),
        (tmp_path / "absent.npz", "does not exist"),
        (tmp_path / "empty", "no .npy files"),
        (tmp_path / "trace", "llmlab.load_trace"),
    ]:
        with pytest.raises(LlmlabError, match=words):
            read(source)


def test_nothing_is_executed(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = arrays() | {"logits": np.array([Marker()])}
    torch.save(data, tmp_path / "dump.pt")
    paths = [write("npz", tmp_path, data), write("folder", tmp_path, data)]
    for path in (*paths, tmp_path / "dump.pt"):
        with pytest.raises(LlmlabError, match="never opened"):
            read(path)
    for path in paths:
        assert_same(read(path, {"logits": None}), read(arrays()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", ["safetensors", "npz", "folder"])
def test_a_truncated_file(form, tmp_path):
    path = write(form, tmp_path, arrays())
    file = path / f"{OUT}.npy" if form == "folder" else path
    data = file.read_bytes()
    for length in (0, 5, 40, len(data) // 2, len(data) - 1):
        file.write_bytes(data[:length])
        with pytest.raises(LlmlabError, match=f"{file.name}: it is truncated, damaged"):
            read(path)


@pytest.mark.parametrize("form", ["npz", "saved"])
def test_a_changed_byte_is_refused_or_harmless(form, tmp_path):
    """These two forms have checksums."""
    buffer, rng, path = io.BytesIO(), random.Random(0), tmp_path / f"dump.{form}"
    np.savez(buffer, **arrays())
    data = buffer.getvalue() if form == "npz" else FIXTURE.read_bytes()
    expected = read(arrays()) if form == "npz" else whole()
    for _ in range(100):
        changed = bytearray(data)
        changed[rng.randrange(rng.choice([1000, len(data)]))] ^= 1 << rng.randrange(8)
        path.write_bytes(changed)
        try:
            dump = read(path)
        except LlmlabError:
            continue
        assert_same(dump, expected)


def test_saving(tmp_path):
    whole().save(tmp_path / "run")
    for source in (whole(), tmp_path / "run", FIXTURE):
        dump = read(source)
        assert_same(dump, whole())
        assert (dump.engine, dump.prompt_length, dump.arithmetic) == ("an engine", 4, ARITHMETIC)
    assert_same(read(load_file(tmp_path / "run"), {Q: None}), read(whole(), {Q: None}))
    with pytest.raises(LlmlabError, match=r"llmlab\.verify"):
        llmlab.load_trace(tmp_path / "run")
    with pytest.raises(LlmlabError, match="folder does not exist"):
        whole().save(tmp_path / "absent" / "run")


def test_a_dump_of_another_model():
    with pytest.raises(LlmlabError, match="fits no layout"):
        read(replace(whole(), sites={Q: counted(2, 6, 144)}))
    with pytest.raises(LlmlabError, match="another model"):
        read(replace(whole(), arithmetic=Arithmetic(weights={"blocks.9.attn.q": "Q4_K"})))


@pytest.mark.parametrize(
    "arithmetic",
    [
        {"dtype": "int3"},
        {"attention_dtype": 16},
        {"weights": {Q: "Q9"}},
        {"weights": [Q]},
        {"inputs": {Q: "Q9"}},
        {"keys": ""},
        {"gelu_table": "no"},
        {"stochastic": True},
    ],
)
def test_a_saved_arithmetic_is_checked(arithmetic, tmp_path):
    document = {"engine": "x", "arithmetic": arithmetic}
    archive.write(tmp_path / "run", "dump", document, dict(read(arrays())))
    with pytest.raises(LlmlabError, match="damaged"):
        read(tmp_path / "run")


def test_a_newer_format(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(archive._VERSIONS, "dump", 2)
        whole().save(tmp_path / "run")
    with pytest.raises(LlmlabError, match="newer llmlab"):
        read(tmp_path / "run")
