"""Finds where NaN and infinities begin, and why."""
