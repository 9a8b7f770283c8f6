"""Small random checkpoints in each family's published layout."""

import atexit
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
from safetensors.torch import save_file

from llmlab.errors import one_of, unknown, whole_number
from llmlab.models.architecture import families
from llmlab.models.architecture.config import Config
from llmlab.models.architecture.layout import parameters
from llmlab.models.architecture.outline import outline_of
from llmlab.models.load import load
from llmlab.models.model import Model, internals_of
from llmlab.models.tiny_configs import ALIASES, CONFIGS, unread_tensors

_EOS = 256  # after the 256 bytes
_SHARED = {"vocab_size": _EOS + 1, "bos_token_id": _EOS, "eos_token_id": _EOS, "dtype": "float32"}
# The mean and spread of a vector that is no gain, by its op. A state then lasts for some tokens.
_VECTORS = {"top_k": (0, 0.1), "attention": (0, 1), "time_step": (-1, 0.5), "decay": (-1.5, 1)}


def tiny(family: str, *, seed: int = 0, **load_options: Any) -> Model:
    """A random model of four blocks with a byte tokenizer. It needs no download.

        model = llmlab.tiny("falcon_40b", dtype="float16")

    Its checkpoint is in `model.path`, a temporary folder that is removed when Python exits.
    """
    name = layout_name(family)
    if name not in CONFIGS:
        raise unknown("family", family, CONFIGS)
    seed = whole_number("seed", seed, 0)
    for option in load_options:
        one_of("option", option, ["seed", *(load.__kwdefaults__ or ())])
    folder = Path(tempfile.mkdtemp(prefix=f"llmlab-{name}-"))
    atexit.register(_remove, folder, os.getpid())
    with torch.device("cpu"):
        write_checkpoint(folder, CONFIGS[name], seed)
    model = load(folder, **load_options)
    model.name = f"tiny {name}"
    internals_of(model).made_from.update(tiny=name, seed=str(seed))
    return model


def _remove(folder: Path, owner: int) -> None:
    """A forked child inherits its parent's exit handlers, and must leave the parent's files."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def layout_name(family: object) -> str:
    """The key in `CONFIGS` that a family's name stands for, if it stands for one."""
    name = str(family).lower().replace("-", "_")
    return ALIASES.get(name, name)


def write_checkpoint(folder: Path, config: dict[str, Any], seed: int) -> None:
    config = _SHARED | config
    spec, layout = families.describe(Config(config, "the tiny config"))
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for unit, params in parameters(spec, layout).items():
        nodes = outline_of(spec, unit).nodes.values()
        readers = {role: node for node in nodes for role in node.weights.values()}
        for role, param in params.items():
            for name in (name for name in param.names if name not in tensors):
                noise = torch.randn(param.stored_shape, generator=generator, dtype=torch.float32)
                node = readers[role]
                if role.endswith(".bias"):
                    tensors[name] = 0.1 * noise
                elif len(param.shape) == 1:
                    mean, spread = _VECTORS.get(node.op.name, (1.0, 0.2))
                    tensors[name] = mean - node.options.get("offset", 0.0) + spread * noise
                else:
                    tensors[name] = noise * param.shape[-1] ** -0.5
    for name, shape in unread_tensors(config).items():
        tensors[name] = 0.1 * torch.randn(shape, generator=generator, dtype=torch.float32)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _byte_tokenizer().save(str(folder / "tokenizer.json"))


def _byte_tokenizer() -> tokenizers.Tokenizer:
    """A token's id is its byte."""
    # The byte-level alphabet spells a printable byte as itself, and the others from U+0100 on.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(b) if chr(b) in alphabet else next(stand_ins): b for b in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer
