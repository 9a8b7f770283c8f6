"""Native products with packed weights.

`driver.py` walks over tokens, experts and features, and is compiled once for each dtype. It calls
a small kernel for the weight's format, which `loops.py` generates from a description of that
format: one in `floats.py` for `numba`, or in `integers.py` for `int8`. Only `layout.py` and
`words.py` may be imported without Numba.
"""
