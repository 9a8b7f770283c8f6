"""`llmlab.repair`: the cheapest change of settings that makes a run right."""
