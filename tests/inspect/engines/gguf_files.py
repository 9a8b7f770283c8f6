"""GGUF files that llama.cpp runs, made from checkpoints. Only `quantise` needs llama.cpp."""

import os

from llmlab.models.checkpoint.source import Source
from tests.models.checkpoint.gguf.converting import checkpoint, convert
from tests.models.checkpoint.gguf.converting_parts import mlp_widths

# Options that make these tiny models what llama.cpp takes them for. It has one attention scale for
# each size of Gemma, and gives Phi-3 no window.
AS_LLAMA_CPP_RUNS = {
    "gemma2": {"query_pre_attn_scalar": 24},
    "gemma3_text": {
        "query_pre_attn_scalar": 24,
        "sliding_window_pattern": 6,
        "num_hidden_layers": 6,
    },
    "phi3": {"sliding_window": None},
}


def spec_of(folder):
    return Source("", folder).describe()[0]


def runnable(folder, kind=None):
    """A draft without a vocabulary, and with the sizes that llama.cpp checks its tensors by."""
    spec, draft = spec_of(folder), convert(folder, vocabulary=False, kind=kind)
    return draft.set(vocab_size=spec.vocab_size, feed_forward_length=mlp_widths(spec))


def tiny_file(parent, family="llama", kind="F32", **changes):
    """A GGUF file, which lies in the folder of the checkpoint that it was made from."""
    folder = checkpoint(parent, family, **AS_LLAMA_CPP_RUNS.get(family, {}) | changes)
    return runnable(folder).quantise(kind).write(folder / "tiny.gguf")


def quantise(source, target, kind):
    """With llama.cpp's own quantiser, which picks a type for each tensor."""
    import llama_cpp

    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), params) == 0
