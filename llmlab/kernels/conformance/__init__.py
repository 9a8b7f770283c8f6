"""The check that any kernel must pass."""
