"""`llmlab.shrink`: the formats with the least KL within a size."""
