"""Narrow models with as many blocks, or experts, as the largest published ones."""

import shutil

from llmlab.models.tiny_configs import CONFIGS
from tests.support import editing_config, editing_tensors, load, load_config, tiny


def deep_model(folder, n_blocks=126):
    small = tiny()
    shutil.copytree(small.path, folder, dirs_exist_ok=True)
    with editing_config(folder) as config:
        have = config["num_hidden_layers"]
        config.update(num_hidden_layers=n_blocks, max_position_embeddings=4096)
    with editing_tensors(folder) as tensors:
        for name in [name for name in tensors if ".layers.0." in name]:
            for block in range(have, n_blocks):
                source = tensors[name.replace(".0.", f".{block % have}.")]
                tensors[name.replace(".0.", f".{block}.")] = source.clone()
    return load(folder)


def wide_mixture(folder):
    """A narrow model with Kimi K2's 61 blocks of 384 experts, of which a token takes 8."""
    sizes = {"hidden_size": 16, "intermediate_size": 4, "num_hidden_layers": 61}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_local_experts": 384, "num_experts_per_tok": 8}
    return load_config(folder, CONFIGS["granitemoe"] | sizes | heads | experts)
