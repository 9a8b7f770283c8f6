"""Tiny checkpoints, loaded by transformers: plain, adapted and quantised."""

import sys
from functools import cache

import pytest
import torch
import transformers

from llmlab.models.generation.prompts import Prompt
from tests.support import ALL_LAYOUTS, random_ids, tiny

with pytest.MonkeyPatch.context() as patch:  # or bitsandbytes may fetch a kernel from the hub
    patch.setitem(sys.modules, "kernels", None)
    import bitsandbytes
import peft  # it may import bitsandbytes, so it comes after

__all__ = ["bitsandbytes", "peft"]

_EAGER_ONLY = ("gemma2", "bloom", "mpt", "mpt_clipped", "gpt_oss")
ATTENTIONS = [
    (layout, attention)
    for layout in ALL_LAYOUTS
    for attention in ("eager", "sdpa")
    if attention == "eager" or layout not in _EAGER_ONLY
]
IDS = random_ids(1, 9)
ONE = Prompt(IDS.tolist())
# As many tokens as heads, so that no shape tells the two axes apart. Decoding outgrows the windows.
PADDED = Prompt([IDS[0, :6].tolist(), IDS[0, 5:].tolist()])


@cache
def ours(layout="llama"):
    return tiny(layout, kernels="eager")


def theirs(layout="llama", attention="sdpa", **options):
    return load_theirs(ours(layout).path, attention, **options)


def load_theirs(source, attention="sdpa", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        source, attn_implementation=attention, **options
    )


def adapted(module, targets=("v_proj", "down_proj"), **options):
    """With a random LoRA. PEFT's own starts at zero, which would hide every mistake."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=3, target_modules=list(targets), init_lora_weights=False, **options
    )
    return peft.get_peft_model(module, config).eval()


def quantised(format, layout="llama", *, dtype=torch.float32, **options):
    if format != "int8":
        options = {"bnb_4bit_quant_type": format.lower(), "bnb_4bit_compute_dtype": dtype} | options
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=format != "int8", load_in_8bit=format == "int8", **options
    )
    module = theirs(layout, quantization_config=config, dtype=dtype, device_map="cpu")
    for layer in module.modules():  # on some CPUs it repacks the codes, and fails at these widths
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            layer.support_avx512bf16_for_cpu = False
    return module


def offloaded(folder):
    """A Llama with its embedding and two blocks on disk."""
    places = {"model.embed_tokens": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    places |= {f"model.layers.{i}": "disk" if i % 2 else "cpu" for i in range(4)}
    return theirs(device_map=places | {"lm_head": "cpu"}, offload_folder=folder)
