"""Notebook views over models and traces."""
