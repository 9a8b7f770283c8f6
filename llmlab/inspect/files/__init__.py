"""Saved traces and saved calls."""
