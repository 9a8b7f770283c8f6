"""Finds a checkpoint's files, reads their tensors, and matches those to a model's parameters."""
