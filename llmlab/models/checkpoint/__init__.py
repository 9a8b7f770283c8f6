"""Finds a checkpoint's files, reads their tensors, and matches those to a model's parameters.

In the order of a load:

- `opening` turns what the user typed into a `Source`, which gives config, tensors and tokenizer.
- `folder` finds files on disk, and `hub/` downloads them.
- `shards` chooses the weights files, and `formats/` reads each. **A new file format goes there.**
- `gguf/` is the `Source` for GGUF, which holds its config and tokenizer beside its tensors.
- `quantised/` reads the other quantised checkpoints, and what their configs say of them.
- `unsupported` refuses quantisations and adapters that llmlab does not read.
- `matching` checks the tensors' names and shapes against the model's parameters.
- `copies` opens the same checkpoint on another machine, and proves that it is the same. `summary`
  is what it compares before any weights are read.
"""
