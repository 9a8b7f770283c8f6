"""`llmlab.watch`: onsets and statistics for any `torch.nn.Module`."""
