"""Tells an op's own error from rounding, by a float64 replay of its call."""
