"""`llmlab.headroom`: how near a float32 run comes to a narrower dtype's limit."""
