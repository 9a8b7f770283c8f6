"""`llmlab.trace`: a run with statistics at every site, and its tables, plots, report and file."""
