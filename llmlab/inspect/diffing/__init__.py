"""`llmlab.diff`: any two PyTorch modules of like structure, compared submodule by submodule."""
