import json
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

import llmlab
from llmlab.models.tiny import write_checkpoint
from llmlab.models.tiny_configs import CONFIGS

ALL_LAYOUTS = list(CONFIGS)  # parity, the survey and the campaign run them all
# Those whose every block is ordinary attention and one MLP.
DENSE_LAYOUTS = ALL_LAYOUTS[: ALL_LAYOUTS.index("granitemoe")]
# The dense ones that most per-layout tests run on.
LAYOUTS = [
    *("llama", "gemma2", "gemma3_text", "phi3", "granite", "smollm3", "olmo3"),
    *("gpt2", "gpt_bigcode", "gptj", "gpt_neox", "falcon_rw", "bloom", "mpt_clipped"),
]
# Mixtures, hybrids, latent attention and Gemma 4.
MIXED_LAYOUTS = [
    *("granitemoe", "gpt_oss", "qwen3_5_moe", "lfm2_moe", "nemotron_h"),
    *("gemma4", "gemma4_moe", "deepseek_v3"),
]
# With three that have a small feature of their own. test_layouts.py checks that none is left.
EVERY_FEATURE = [*LAYOUTS, *MIXED_LAYOUTS, "qwen3_next", "olmoe", "ministral3"]
CAPPED_LAYOUTS = ("gemma2",)  # sdpa has no cap on the scores, and so is refused for them
LONGROPE = {  # its positions change when a row gets its 13th token
    **CONFIGS["phi3"],
    "original_max_position_embeddings": 12,
    "rope_scaling": {"type": "longrope", "short_factor": [1.2] * 6, "long_factor": [3, 5, 8] * 2},
}
UP, DOWN = "model.layers.1.mlp.up_proj.weight", "model.layers.1.mlp.down_proj.weight"
DTYPES = ["float32", "float16", "bfloat16"]
BANANA = "This is a description of what a banana is:"
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PYTHIA = "EleutherAI/pythia-160m"


def fused_backend(layout):
    return "numba" if layout in CAPPED_LAYOUTS else "sdpa"


def layouts_with(*backends):
    """Each layout with each of the backends that can run it."""
    pairs = [(layout, backend) for layout in LAYOUTS for backend in backends]
    return [pair for pair in pairs if pair[0] not in CAPPED_LAYOUTS or pair[1] != "sdpa"]


def tiny(family="llama", **options):
    """On the CPU even where there is a GPU."""
    return llmlab.tiny(family, **{"placement": "cpu", **options})


def load(source, **options):
    return llmlab.load(source, **{"placement": "cpu", **options})


def load_config(folder, config, **options):
    """A tiny model of a config that `llmlab.tiny` does not have."""
    write_checkpoint(folder, config, seed=0)
    return load(folder, **options)


def random_ids(batch, tokens, vocab=256, seed=0):
    return torch.randint(vocab, (batch, tokens), generator=torch.Generator().manual_seed(seed))


def assert_logits_match(actual, expected):
    assert actual.shape == expected.shape
    tolerance = max(1e-4, 1e-5 * expected.abs().max().item())
    assert (actual - expected).abs().max().item() <= tolerance


def edit_weight(model, name, index, value):
    weight = model.weights[name]
    weight[index] = value
    model.weights[name] = weight


def overflow_qk(weights, block=2, factor=100):
    """Scales a tiny llama's q and k. By default their product then overflows float16."""
    for x in "qk":
        weights[f"model.layers.{block}.self_attn.{x}_proj.weight"] *= factor


def use(model, op, fn, blocks):
    """Runs `fn` as the backend "bad"."""
    llmlab.kernels.register(op, "bad")(fn)
    model.use_kernels("bad", op=op, blocks=blocks)


def plant(index, value):
    """A hook that returns its tensor with one place changed."""

    def hook(x, site):
        x = x.clone()
        x[index] = value
        return x

    return hook


@contextmanager
def editing_config(folder):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    yield config
    path.write_text(json.dumps(config))


@contextmanager
def editing_tensors(folder):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path)
