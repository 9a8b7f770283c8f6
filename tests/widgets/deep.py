"""A narrow model with as many blocks as the largest Llama."""

import shutil

from tests.support import editing_config, editing_tensors, load, tiny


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
