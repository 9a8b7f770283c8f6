"""Checkpoints, the one decoder, its settings and generation. It knows nothing of who listens."""
