"""The types in which an op is described. The ops themselves are in `kernels/ops`, one to a file."""
