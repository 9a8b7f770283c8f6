"""Devices, which unit goes on which, and what fits. It is handed byte counts, not models."""
