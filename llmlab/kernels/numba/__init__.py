"""Fused CPU kernels: a small machine, compiled by Numba, that runs lists of instructions."""
