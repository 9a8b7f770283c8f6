"""The program that the child process runs: it decodes in llama.cpp, and records every graph.

It is started by its path, and imports nothing of llmlab, so that it starts without PyTorch. In the
folder that it is given it reads `job.json`, and writes:

    values.bin     float32 arrays, one after another
    passes.jsonl   a line for each forward pass: its tokens, and its graph with offsets into those
    refusal.txt    only if it stops for a reason that it can name
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

# Ops whose results are never a site. Asking for one would cost a copy.
_UNWANTED = frozenset(
    {"VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE", "SET_ROWS", "CPY", "DUP", "NORM", "RMS_NORM"}
)
_WANTED_ANYWAY = ("Vcur_normed",)  # by name: a norm that no weight follows
_TYPES = {"F32": np.float32, "I32": np.int32}  # the latter for the numbers of experts
_OVERRIDES = {int: "val_i64", float: "val_f64", bool: "val_bool", str: "val_str"}  # in tag order


class Refusal(Exception):
    """A sentence for the user."""


class GgmlTensor(ctypes.Structure):
    """The start of `struct ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int32),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),  # sizes, the innermost first
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int32),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
    )


class Ggml:
    """The functions of ggml that llama-cpp-python does not bind."""

    def __init__(self, llama: Any) -> None:
        # On Windows a library does not offer the symbols of those that it loads.
        main = llama.llama_cpp._lib
        others = Path(main._name).parent.glob("ggml*.dll")
        self._libraries = [main, *(ctypes.CDLL(str(path)) for path in others)]
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        self.name = self._bind("ggml_get_name", pointer, pointer)
        self.op = self._bind("ggml_op_desc", ctypes.c_char_p, pointer)
        self.contiguous = self._bind("ggml_is_contiguous", ctypes.c_bool, pointer)
        self.read = self._bind("ggml_backend_tensor_get", None, pointer, pointer, size, size)
        self._type = self._bind("ggml_type_name", ctypes.c_char_p, ctypes.c_int)
        self._traits = self._bind("ggml_get_type_traits_cpu", pointer, ctypes.c_int)

    def type(self, number: int) -> str:
        return str(self._type(number).decode().upper())

    def partner(self, number: int) -> str:
        """The type to which a product converts its activations, for a matrix of this type."""
        after_two_functions = self._traits(number) + 2 * ctypes.sizeof(ctypes.c_void_p)
        return self.type(ctypes.c_int.from_address(after_two_functions).value)

    def _bind(self, name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
        for library in self._libraries:
            if hasattr(library, name):
                return ctypes.CFUNCTYPE(result, *arguments)((name, library))
        raise Refusal(f"This build of llama.cpp has no {name}. Reinstall llama-cpp-python.")


class Recorder:
    """llama.cpp's evaluation callback. It is asked about each node, and shown those it wants."""

    def __init__(self, ggml: Ggml, values: BinaryIO) -> None:
        self._ggml, self._values = ggml, values
        self._nodes: list[dict[str, Any]] = []
        self._indices: dict[int, int] = {}  # by address
        self._scores: set[int] = set()  # the nodes that hold attention scores
        self._error: BaseException | None = None

    def __call__(self, address: int, ask: bool, _: object) -> bool:
        try:
            return self._error is None and (self._wants(address) if ask else self._copy(address))
        except BaseException as error:  # ctypes would print it and go on
            self._error = error
            return False

    def finish(self) -> list[dict[str, Any]]:
        """The graph of the pass that has just run."""
        if self._error is not None:
            raise self._error
        nodes, self._nodes, self._indices, self._scores = self._nodes, [], {}, set()
        return nodes

    def write(self, array: Any) -> int:
        start = self._values.tell()
        self._values.write(array.data)
        return start

    def _wants(self, address: int) -> bool:
        index = self._index(address)
        node = self._nodes[index]
        if not self._scores.isdisjoint(node["sources"]):
            if node["op"] != "MUL_MAT":  # the product with the values ends them
                self._scores.add(index)
        elif node["op"] == "MUL_MAT" and self._nodes[node["sources"][0]]["op"] != "NONE":
            self._scores.add(index)  # its matrix is the cache's keys
        if index in self._scores or node["name"] == "result_output":
            return False
        if node["op"] in _UNWANTED and not node["name"].startswith(_WANTED_ANYWAY):
            return False
        return bool(node["type"] in _TYPES and node["size"] and self._ggml.contiguous(address))

    def _copy(self, address: int) -> bool:
        node = self._nodes[self._indices[address]]
        array = np.empty(node["size"], _TYPES[node["type"]])
        self._ggml.read(address, array.ctypes.data, 0, array.nbytes)
        node["start"] = self.write(array.astype(np.float32, copy=False))
        return True

    def _index(self, address: int) -> int:
        if address in self._indices:
            return self._indices[address]
        if self._ggml.name(address) != address + GgmlTensor.name.offset:
            raise Refusal(
                "This build of llama.cpp lays out its tensors in a way that llmlab does not know. "
                "Run `pip install llama-cpp-python==0.3.38`."
            )
        tensor = GgmlTensor.from_address(address)
        sources = [self._index(source) for source in tensor.src if source]
        ne = tensor.ne
        self._nodes.append(
            {
                "op": self._ggml.op(address).decode(),
                "name": tensor.name.decode(errors="replace"),
                "type": self._ggml.type(tensor.type),
                "partner": self._ggml.partner(tensor.type),
                "width": ne[0],
                "size": ne[0] * ne[1] * ne[2] * ne[3],
                "view_offset": tensor.view_offs,
                "sources": sources,
            }
        )
        self._indices[address] = len(self._nodes) - 1
        return self._indices[address]


def load(llama: Any, job: dict[str, Any]) -> Any:
    params = llama.llama_model_default_params()
    params.n_gpu_layers = job["n_gpu_layers"]
    if params.n_gpu_layers and not llama.llama_supports_gpu_offload():
        raise Refusal(
            "n_gpu_layers asks for a GPU, and this build of llama.cpp finds none. Leave it out, or "
            "reinstall llama-cpp-python with a GPU backend."
        )
    overrides = (llama.llama_model_kv_override * (len(job["kv_overrides"]) + 1))()  # then a blank
    for entry, (key, value) in zip(overrides, job["kv_overrides"].items(), strict=False):
        entry.key, entry.tag = key.encode(), list(_OVERRIDES).index(type(value))
        setattr(
            entry.value, _OVERRIDES[type(value)], value.encode() if type(value) is str else value
        )
    params.kv_overrides = overrides
    model = llama.llama_model_load_from_file(os.fsencode(job["path"]), params)
    if not model:
        raise Refusal("llama.cpp cannot load the file.")
    return model


def open_context(llama: Any, model: Any, job: dict[str, Any], callback: Any) -> Any:
    params = llama.llama_context_default_params()
    for name, value in job["context"].items():
        setattr(params, name, value)
    params.cb_eval = callback
    context = llama.llama_init_from_model(model, params)
    if not context:
        raise Refusal("llama.cpp cannot run the file with these options.")
    return context


def decode(llama: Any, context: Any, tokens: list[int], position: int, n_vocab: int) -> Any:
    """Logits for every token. With fewer, the last block would drop the other tokens."""
    batch = llama.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for i, token in enumerate(tokens):
        batch.token[i], batch.pos[i], batch.logits[i] = token, position + i, True
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
    if status := llama.llama_decode(context, batch):
        raise Refusal(f"llama.cpp failed with status {status} at token {position}.")
    llama.llama_batch_free(batch)
    return np.ctypeslib.as_array(llama.llama_get_logits(context), (len(tokens), n_vocab))


def run(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    try:
        import llama_cpp as llama
    except ImportError as error:
        raise Refusal(
            f"Running llama.cpp takes llama-cpp-python, which cannot be imported ({error}). Run "
            "`pip install llama-cpp-python`, or install llmlab with its llamacpp extra."
        ) from None
    llama.llama_log_set(llama.llama_log_callback(), None)  # all of it, to stderr
    llama.llama_backend_init()
    model = load(llama, job)
    n_vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    with (folder / "values.bin").open("wb") as values, (folder / "passes.jsonl").open("w") as out:
        recorder = Recorder(Ggml(llama), values)
        callback = llama.ggml_backend_sched_eval_callback(recorder)
        context = open_context(llama, model, job, callback)
        step = llama.llama_n_ubatch(context)  # so that each call runs the graph once
        for row, prompt in enumerate(job["rows"]):
            llama.llama_memory_clear(llama.llama_get_memory(context), True)
            pending, position = prompt, 0
            while position < len(prompt) + job["n_decoded"]:
                tokens = pending[:step]
                logits = decode(llama, context, tokens, position, n_vocab)
                entry = {"row": row, "position": position, "tokens": tokens}
                entry |= {"nodes": recorder.finish(), "logits": recorder.write(logits)}
                out.write(json.dumps(entry | {"n_vocab": n_vocab}) + "\n")
                position += len(tokens)
                pending = pending[step:] or [int(logits[-1].argmax())]
        llama.llama_free(context)
    llama.llama_model_free(model)


if __name__ == "__main__":
    try:
        run(Path(sys.argv[1]))
    except Refusal as refusal:
        Path(sys.argv[1], "refusal.txt").write_text(str(refusal), encoding="utf-8")
        sys.exit(1)
