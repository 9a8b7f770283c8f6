"""`llmlab.scan`: a model beside its reference, over many prompts."""
