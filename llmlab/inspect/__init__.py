"""Traces, onsets and their pictures: plain data, no widgets."""
