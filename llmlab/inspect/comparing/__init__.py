"""`llmlab.compare`: a model beside a reference, on the same tokens."""
