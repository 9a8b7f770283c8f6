"""`llmlab.survey`: what works, by source, dtype, backend and placement."""
