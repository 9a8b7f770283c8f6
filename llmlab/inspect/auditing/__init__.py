"""`llmlab.audit`: problems in the weights of any model or checkpoint."""
