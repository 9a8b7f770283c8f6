"""Times kernels beside each other: `llmlab.kernels.bench`."""
