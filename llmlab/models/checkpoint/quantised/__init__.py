"""Quantised checkpoints other than GGUF, which store a weight as codes, scales and perhaps zeros.

- `methods` reads what the configs say, and gives a `stated.Quantisation`. A plan goes by that.
- `floats`, `integers` and `bitsandbytes` read the tensors of one weight, each as a `group.Weight`.
- `file` finds those tensors, and presents each weight under its plain name and shape.
"""
