"""Runs a live transformers model and records its sites. transformers itself is never imported."""
