"""`llmlab.verify`: recomputes each site of another engine's run from its own inputs."""
