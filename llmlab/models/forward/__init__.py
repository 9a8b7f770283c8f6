"""Runs the decoder on real tensors: kernel calls, the KV cache and the fused path."""
